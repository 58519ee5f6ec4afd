/* Reading records from files of each format and from memory. */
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
        {"{\"text\": \"a", "no closing quote"},
        {"{\"text\": \"a\"\n{\"text\": \"b\"}", "not valid JSON"},
        {"{\"text\": \"caf\xE9\"}", "0xe9"},
        {"{\"text\": \"a\", \"text\": \"b\"}", "duplicate"},
        {"[{\"text\": \"a\"}]", "must be an object"},
        {"{\"body\": \"a\"}", "but has \"body\""},
        {"{\"text\": 5}", "\"text\" must be a string, not 5"},
        {"{\"text\": \"a\", \"ids\": [1]}", "both \"text\" and \"ids\""},
        {"{\"text\": \"a\", \"completion\": \"b\"}", "\"completion\" goes with \"prompt\""},
        {"{\"ids\": \"1,2\"}", "must be a list"},
        {"{\"ids\": [1.5]}", "has 1.5"},
        {"{\"ids\": [-100]}", "has -100"},
        {"{\"ids\": [4294967297]}", "has 4294967297"},
        {"{\"messages\": []}", "has no chat template"},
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

static text_buffer warnings;

static void note_warning(void *context, pli_log_level level, const char *message) {
    (void)context, (void)level;
    text_printf(&warnings, "%s\n", message);
}

static pli_data *open_named(const char *name, const char *text, const char *columns) {
    text_truncate(&warnings, 0);
    pli_data_options options = {.size = sizeof options, .columns = columns};
    return pli_data_open(testing_write(testing_folder(), name, text, strlen(text)), &options);
}

TEST(every_form_of_a_file_gives_the_same_records) {
    static const char *const cases[][4] = {
        {"a.json",
         "[{\"text\": \"ab\"},\n {\n\"Text\": \"c d\", \"x\": [NaN, -Infinity, Infinity, \"]\"]}]"},
        {"a.json", "[\"ab\", \"c d\"]"},
        {"a.json", "[{\"text\":\"ab\"}]\n[{\"text\":\"c d\"}]"},
        {"a.jsonl", "{\"body\": \"ab\", \"text\": 1}{\"body\": \"c d\"}", "body"},
        {"a.txt", "\xEF\xBB\xBF"
                  "ab\r\n\r\nc d"},
        {
            "a.txt",
            "id\tTEXT\n1\tab\n2\tc d\n",
        },
        {"a", "ab\nc d\n"},
        {"a", " {\"text\":\"ab\"}\n{\"text\":\"c d\"}"},
        {"a.csv", "text\nab\n\"c d\"\n"},
        {"a.CSV", "sep=;\nText\n;;\n\"n\no\"; Text ;\n1,5;ab;\n;;\n\"2;\"\"\n\";c d\n", NULL,
         "2 lines above the header"},
        {"a.csv", "id, text\n1, ab\n2,  \"c d\" \n"},
        {"a.csv", "id,text\n1,ab\n2,\n3,c d\n", NULL, "skipped 1 row with no text"},
        {"a.csv", "id,text\n1,ab\nid,text\n3,c d\n", NULL, "1 row repeating the header"},
        {"a.tsv", "\xC3\x89t\xC3\xA9\ttext\nab\tz\nc d\tz\n", "\xC3\xA9T\xC3\x89"},
        {"a.csv", "ids\n\"[0, 1]\"\n2 29 3\n"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        assert_reads(open_named(cases[i][0], cases[i][1], cases[i][2]), "0,1;2,29,3;");
        if (cases[i][3])
            assert_text_has(text_string(&warnings), cases[i][3]);
        else
            assert_string_equal(text_string(&warnings), "");
    }
    assert_reads(open_named("a.csv", "a,q\n b,c\n", "q,a"), "2|29,1;");
    assert_reads(open_named("a.csv", "a,q\nb,c\n", "completion=q,prompt=a"), "1|2;");
}

TEST(broken_and_ambiguous_files_are_refused) {
    static const char *const cases[][3] = {
        {"a.csv", "id,text\n\"1\n\",a\n2,b,c\n", "a.csv:4: the row has 3 fields and the header 2"},
        {"a.csv", "text,id\na\nb,1\n", "a.csv:2: the row has 1 field and"},
        {"a.csv", "id,text\n1,\"a\n2,b\n", "a.csv:2: a quoted field is never closed"},
        {"a.csv", "id,text\n1,\"a\" b\n", "a.csv:2: text follows"},
        {"a.csv", "\nq,a\nb,c\n", "a.csv:2: the header needs \"text\" or"},
        {"a.csv", "text,Text\n", "a.csv:1: the header has two columns"},
        {"a.csv", "id,text\n1,a\n2,caf\xE9\n", "a.csv:3: the byte 0xe9"},
        {"a.txt", "a\nb\xE9\nc\n", "a.txt:2: the byte 0xe9"},
        {"a.txt",
         "\xFF\xFE"
         "a",
         "a last character"},
        {"a.txt",
         "\xFF\xFE\x01\xD8"
         "aa",
         "not valid UTF-16"},
        {"a.json", "[{\"text\": \"a\"},\n", "a.json:1: the file ends before its list"},
        {"a.json", "[\n{\"text\": \"a\",\n\"b\" 1}]", "a.json:3: not valid JSON"},
        {"a.jsonl", "\x1F\x8B\x08", "gzip"},
    };
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        text_buffer out = {0};
        assert_int_equal(read_all(open_named(cases[i][0], cases[i][1], NULL), &out),
                         PLI_ERROR_FORMAT);
        assert_error_has(cases[i][2]);
        text_free(&out);
    }
    assert_null(open_named("a.csv", "", "a,b,c"));
    assert_error_has("PROMPT,COMPLETION");
}

TEST(unreadable_files_are_named) {
    assert_null(pli_data_open("no-such-file.jsonl", NULL));
    assert_error_has("no-such-file.jsonl", "No such file");
    const char *folder = testing_folder();
    assert_null(pli_data_open(folder, NULL));
    assert_error_has(folder, "has no .jsonl");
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
        cmocka_unit_test(every_form_of_a_file_gives_the_same_records),
        cmocka_unit_test(broken_and_ambiguous_files_are_refused),
        cmocka_unit_test(unreadable_files_are_named),
    };
    pli_set_log_callback(note_warning, NULL);
    int failed = cmocka_run_group_tests(tests, load_tokenizer, NULL);
    pli_tokenizer_free(tokenizer);
    text_free(&warnings);
    return failed;
}
