/* Gives check.sh a model to export. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

TEST(an_installation_serves_programs_outside_the_checkout) {
    const char *words[] = {(TEST_DATA "/../install/check.sh"), BUILD_DIR,
                           tiny_model_write((tiny_model){.counting = true}), testing_folder(),
                           NULL};
    if (finish(start(words)) != 0) fail_msg("%s%s", text_string(&out), text_string(&err));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_installation_serves_programs_outside_the_checkout)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
