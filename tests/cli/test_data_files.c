/* Naming data on the command line, and the places that results name. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

static const char *model;

static const char *put(const char *folder, const char *name, const char *text) {
    return testing_write(folder, name, text, strlen(text));
}

/* The places in the output, as "FILE:LINE " with the file's base name. */
static void assert_places(int status, const char *wanted) {
    if (status != 0) fail_msg("exit status %d: %s", status, text_string(&err));
    take_summary("records");
    text_buffer places = {0};
    for (char *rest = out.bytes, *line; *(line = strsep(&rest, "\n"));) {
        json_t *result = json_loads(line, 0, NULL);
        const char *file = json_string_value(json_object_get(result, "file"));
        text_printf(&places, "%s:%d ", file ? basename(file) : "",
                    (int)json_integer_value(json_object_get(result, "line")));
        json_decref(result);
    }
    assert_string_equal(text_string(&places), wanted);
    text_free(&places);
}

TEST(each_result_names_its_line) {
    const char *table = put(testing_folder(), "a.csv", "n,text\n1,\"a\nb\"\n\n,\n2,\n3,c\n");
    assert_places(PLIANT("tokenize", model, "--json", "--data", table), ":2 :7 ");
    assert_text_has(err.bytes, "skipped 1 row with no text or prompt, on line 6");
    assert_places(PLIANT("score", model, "--json", "--data", table), ":2 :7 ");
    assert_places(PLIANT("generate", model, "--json", "--max-tokens=1", "--temperature=1",
                         "--num-return-sequences=2", "--data", table),
                  ":2 :2 :7 :7 ");
    next_input = "\nab\n";
    assert_places(PLIANT("tokenize", model, "--json", "--data", "-"), ":2 ");
}

TEST(several_files_or_a_folder) {
    const char *folder = testing_folder(), *a = put(folder, "a.txt", "a"),
               *b = put(folder, "b.txt", "\nb");
    assert_places(PLIANT("score", model, "--json", "--data", folder), "a.txt:1 b.txt:2 ");
    assert_places(PLIANT("tokenize", model, "--data", b, a, "--json"), "b.txt:2 a.txt:1 ");
    assert_places(PLIANT("tokenize", "--json", "--data", a, "--data", b, model),
                  "a.txt:1 b.txt:2 ");
    assert_fails(PLIANT("tokenize", "--data", a, b, model), 2, "unexpected argument");
    assert_fails(PLIANT("tokenize", model, "--data", a, "--json", b), 2, "unexpected argument");

    const char *train = put(folder, "train.txt", "a"), *test = put(folder, "test.txt", "b");
    assert_fails(PLIANT("tokenize", model, "--data", test, train), 1, "several splits");
    assert_prints(PLIANT("tokenize", model, "--data", test, "--data", train), "1\n0\n");
}

TEST(an_encoding_is_named) {
    const char *path = put(testing_folder(), "a.txt", "a\x80");
    assert_fails(PLIANT("tokenize", model, "--data", path), 1, "--encoding");
    assert_prints(PLIANT("tokenize", model, "--data", path, "--encoding", "windows-1252"),
                  "0,26,27,28\n");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_result_names_its_line),
        cmocka_unit_test(several_files_or_a_folder),
        cmocka_unit_test(an_encoding_is_named),
    };
    model = tiny_model_write((tiny_model){0});
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    text_free(&out);
    text_free(&err);
    return failed;
}
