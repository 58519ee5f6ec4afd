/* Messages quote users' files, and must not carry their control characters to a terminal. */
#include "base/error.h"
#include "support/testing.h"

#include <stdio.h>
#include <string.h>

TEST(errors_escape_control_characters) {
    pli_fail(PLI_ERROR_FORMAT, "no column \"%s\"", "\x1b[2J\r\a\x7f\xc2\x9b\xc2\xa3\tend");
    const char *wanted = "no column \"\\x1b[2J\\x0d\\x07\\x7f\\x9b\xc2\xa3\tend\"";
    assert_string_equal(pli_last_error(), wanted);
    pli_fail(PLI_ERROR_FORMAT, "%s", pli_last_error());
    assert_string_equal(pli_last_error(), wanted);
}

TEST(a_long_run_of_escapes_is_cut_short) {
    char escapes[2 * ERROR_MESSAGE_BYTES] = {0};
    memset(escapes, 0x1b, sizeof escapes - 1);
    pli_fail(PLI_ERROR_FORMAT, "%s", escapes);
    assert_in_range(strlen(pli_last_error()), ERROR_MESSAGE_BYTES - 8, ERROR_MESSAGE_BYTES - 1);
    assert_null(strchr(pli_last_error(), 0x1b));
}

static void keep(void *context, pli_log_level level, const char *message) {
    (void)level;
    snprintf(context, 64, "%s", message);
}

TEST(warnings_escape_them_too) {
    char logged[64] = "";
    pli_set_log_callback(keep, logged);
    pli_report(PLI_LOG_WARNING, "%s", "\x1b]0;title\a");
    pli_set_log_callback(NULL, NULL);
    assert_string_equal(logged, "\\x1b]0;title\\x07");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_escape_control_characters),
        cmocka_unit_test(a_long_run_of_escapes_is_cut_short),
        cmocka_unit_test(warnings_escape_them_too),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
