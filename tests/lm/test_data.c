/* Reading records from JSON Lines and from memory. */
#include "base/text.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>

static pli_tokenizer *tokenizer;

/* Describes each record as "ids of the prompt|ids of the completion;", and frees the data. */
static pli_status read_all(pli_data *data, text_buffer *out) {
    assert_made(data);
    const pli_record *record;
    pli_status status;
    for (int index = 0; (status = pli_data_next(data, tokenizer, &record)) == PLI_OK && record;) {
        assert_int_equal(record->index, index++);
        for (size_t i = 0; i < record->count; i++)
            text_printf(out, "%s%d",
                        i == record->prompt_count ? "|"
                        : i                       ? ","
                                                  : "",
                        record->ids[i]);
        text_add(out, ";");
    }
    pli_data_free(data);
    return status;
}

static pli_data *open_text(const char *text) {
    return pli_data_open(testing_write(testing_folder(), "rows.jsonl", text, strlen(text)), NULL);
}

static void assert_reads(pli_data *data, const char *wanted) {
    text_buffer out = {0};
    assert_ok(read_all(data, &out));
    assert_string_equal(text_string(&out), wanted);
    text_free(&out);
}

TEST(each_kind_of_record_gives_ids) {
    assert_reads(open_text("{\"text\": \"ab c\", \"id\": 100000000000000000000}\n"
                           "{\"ids\": [7, 8.0], \"text\": null}\n"
                           "{\"prompt\": \"a\", \"completion\": \"bc\"}\n"
                           "{\"prompt\": \"z\"}\n"
                           "{\"ids\": []}\n"),
                 "0,1,29,2;7,8;0|1,2;25;;");
    assert_reads(open_text(""), "");

    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_text(data, "abc", 2));
    assert_ok(pli_data_add_ids(data, NULL, 0));
    assert_ok(pli_data_add_ids(data, (int32_t[]){9}, 1));
    assert_reads(data, "0,1;;9;");
}

TEST(marks_line_ends_and_blank_lines_do_not_matter) {
    assert_reads(open_text("\xEF\xBB\xBF{\"ids\":[1]}\r\n\r\n \t\n{\"ids\":[2]}\r{\"ids\":[3]}\n"
                           "\xEF\xBB\xBF\n\xEF\xBB\xBF{\"ids\":[4]}"),
                 "1;2;3;4;");
}

TEST(a_long_line_is_one_record) {
    text_buffer line = {0}, wanted = {0};
    text_add(&line, "{\"ids\": [0");
    text_add(&wanted, "0");
    for (int id = 1; id < 5000; id++) {
        text_printf(&line, ", %d", id);
        text_printf(&wanted, ",%d", id);
    }
    text_add(&line, "]}");
    text_add(&wanted, ";");
    assert_reads(open_text(line.bytes), wanted.bytes);
    text_free(&line);
    text_free(&wanted);
}

TEST(errors_name_the_file_and_line) {
    static const char *const cases[][2] = {
        {"{\"text\": \"a", "not a line of JSON"},
        {"{\"text\": \"caf\xE9\"}", "0xe9"},
        {"\xFF\xFE{", "UTF-16"},
        {"{\"text\": \"a\", \"text\": \"b\"}", "duplicate"},
        {"[{\"text\": \"a\"}]", "must be an object"},
        {"{\"body\": \"a\"}", "no \"text\", \"ids\" or \"prompt\""},
        {"{\"text\": 5}", "\"text\" must be a string, not 5"},
        {"{\"text\": \"a\", \"ids\": [1]}", "both \"text\" and \"ids\""},
        {"{\"text\": \"a\", \"completion\": \"b\"}", "\"completion\" goes with \"prompt\""},
        {"{\"ids\": \"1,2\"}", "must be a list"},
        {"{\"ids\": [1.5]}", "has 1.5"},
        {"{\"ids\": [-100]}", "has -100"},
        {"{\"ids\": [4294967297]}", "has 4294967297"},
        {"{\"messages\": []}", "not implemented"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        text_buffer file = {0}, out = {0};
        text_printf(&file, "{\"ids\": [1]}\r\n\r\n%s\r\n", cases[i][0]);
        assert_int_not_equal(read_all(open_text(file.bytes), &out), PLI_OK);
        assert_error_has("rows.jsonl:3: ", cases[i][1]);
        assert_string_equal(text_string(&out), "1;");
        text_free(&file);
        text_free(&out);
    }
}

TEST(unreadable_files_are_named) {
    assert_null(pli_data_open("no-such-file.jsonl", NULL));
    assert_error_has("no-such-file.jsonl", "No such file");
    const char *folder = testing_folder();
    text_buffer out = {0};
    assert_int_equal(read_all(pli_data_open(folder, NULL), &out), PLI_ERROR_IO);
    assert_error_has(folder, "Is a directory");
}

static int load_tokenizer(void **state) {
    (void)state;
    tokenizer = pli_tokenizer_load(tiny_model_write((tiny_model){0}));
    assert_made(tokenizer);
    return 0;
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_kind_of_record_gives_ids),
        cmocka_unit_test(marks_line_ends_and_blank_lines_do_not_matter),
        cmocka_unit_test(a_long_line_is_one_record),
        cmocka_unit_test(errors_name_the_file_and_line),
        cmocka_unit_test(unreadable_files_are_named),
    };
    int failed = cmocka_run_group_tests(tests, load_tokenizer, NULL);
    pli_tokenizer_free(tokenizer);
    return failed;
}
