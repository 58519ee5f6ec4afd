/* --weights, --compute and pliant convert from outside. */
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <stdlib.h>

static const char *model;

TEST(wrong_usage_is_status_2) {
    assert_fails(PLIANT("convert", model, "--weights=int4"), 2, "--out DIR is missing");
    assert_fails(PLIANT("convert", model, "--out=x", "--weights=Q4_K"), 2,
                 "f32|bf16|f16|int8|int4,");
    assert_fails(PLIANT("score", model, "--ids=1", "--compute=int8"), 2, "auto|f32|bf16");
    assert_fails(PLIANT("convert", model, "--out", model), 1, "give a new or empty folder");
}

static void assert_summary_says(const char *compute) {
    char wanted[64];
    snprintf(wanted, sizeof wanted, "\"isa\":\"%s\",\"compute\":\"%s\"", pli_isa(), compute);
    assert_text_has(text_string(&out), wanted);
    take_summary("tokens");
}

TEST(a_converted_model_scores_as_its_source_and_takes_an_adapter) {
    const char *small = testing_folder(), *adapter = testing_folder();
    assert_prints(PLIANT("convert", model, "--weights=int4", "--out", small), "");
    assert_int_equal(PLIANT("score", model, "--text=abcd", "--json", "--weights=int4"), 0);
    assert_summary_says("int8");
    char *wanted = strdup(out.bytes);
    assert_int_equal(PLIANT("score", small, "--text=abcd", "--json"), 0);
    assert_summary_says("int8");
    assert_string_equal(out.bytes, wanted);
    assert_int_equal(PLIANT("score", small, "--text=abcd", "--json", "--compute=f32"), 0);
    assert_summary_says("f32");
    assert_string_not_equal(out.bytes, wanted);
    free(wanted);

    next_input = "abcd\n";
    assert_int_equal(
        PLIANT("train", small, "--data=-", "--format=text", "--lora=2", "--json", "--out", adapter),
        0);
    assert_summary_says("int8");
    assert_null(strstr(text_string(&err), "warning"));
}

TEST(train_takes_compute) {
    next_input = "abcd\n";
    assert_int_equal(
        PLIANT("train", model, "--data=-", "--compute=bf16", "--json", "--out", testing_folder()),
        0);
    assert_summary_says("bf16");
}

TEST(a_gguf_file_is_not_taken_for_a_graph) {
    const char *names[] = {"model.gguf", "blob"};
    for (int i = 0; i < 2; i++) {
        const char *path = testing_write(testing_folder(), names[i], "GGUF\3\0\0\0", 8);
        assert_fails(PLIANT("explain", path, "--weights=int4"), 1, names[i]);
        assert_null(strstr(err.bytes, "is for a model"));
    }
    const char *graph = testing_write(testing_folder(), "graph.txt", "", 0);
    assert_fails(PLIANT("explain", graph, "--compute=f32"), 1, "--compute is for a model");
}

int main(void) {
    model = tiny_model_write((tiny_model){0});
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_usage_is_status_2),
        cmocka_unit_test(a_converted_model_scores_as_its_source_and_takes_an_adapter),
        cmocka_unit_test(train_takes_compute),
        cmocka_unit_test(a_gguf_file_is_not_taken_for_a_graph),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
