/* pliant tokenize --targets. */
#include "cli/command_runner.h"

#define SHOW(...) PLIANT("tokenize", (TEST_DATA "/records"), "--targets", __VA_ARGS__)

TEST(targets_are_shown_as_text_and_as_json) {
    next_input = "{\"prompt\": \"a\\n\", \"completion\": \"\\\"b\\\"\"}";
    assert_prints(SHOW("--data", "-"), "standard input:1: tokens 8  targets 4\n"
                                       "  context \"<s> a\\n\"\n"
                                       "  target  \"\\\"b\\\"</s>\"\n");
    assert_int_equal(SHOW("--text", "a", "--json"), 0);
    assert_text_has(text_string(&out), "\"ids\":[1,4,70,2],\"targets\":[false,true,true,true]");
}

TEST(a_template_that_loses_a_target_needs_the_option) {
    static const char record[] = "{\"instruction\": \"q\", \"output\": \"<think>T</think>A\"}";
    next_input = record;
    assert_fails(SHOW("--data", "-"), 1, "--template-as-is");
    next_input = record;
    assert_int_equal(SHOW("--data", "-", "--template-as-is"), 0);
    assert_text_has(text_string(&out), "target  \"A<end>\\n\"");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(targets_are_shown_as_text_and_as_json),
        cmocka_unit_test(a_template_that_loses_a_target_needs_the_option),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    text_free(&out);
    text_free(&err);
    return failed;
}
