/* pliant merge, and the options of new adapters, from outside. */
#include "base/file.h"
#include "cli/command_runner.h"
#include "support/tiny_model.h"

#include <unistd.h>

static const char *model, *adapter;

static void assert_file_has(const char *folder, const char *name, const char *wanted) {
    text_buffer text = {0};
    assert_ok(file_read(tiny_path(folder, name), &text));
    assert_text_has(text_string(&text), wanted);
    text_free(&text);
}

static void put(const char *folder, const char *name, const char *text) {
    testing_write(folder, name, text, strlen(text));
}

TEST(a_merged_model_is_f32_unless_asked_and_has_the_adapters_files) {
    put(adapter, "chat_template.jinja", "{{ messages[0].content }}z");
    put(adapter, "generation_config.json", "{\"eos_token_id\": 7}");
    const char *first = testing_folder(), *second = testing_folder(), *third = testing_folder();
    assert_prints(PLIANT("merge", adapter, "--out", first), "");
    assert_prints(PLIANT("merge", model, "--adapter", adapter, "--weights=bf16", "--out", second),
                  "");
    assert_file_has(first, "config.json", "\"dtype\": \"float32\"");
    assert_file_has(second, "config.json", "\"dtype\": \"bfloat16\"");
    for (int i = 0; i < 2; i++) {
        const char *merged = i ? second : first;
        assert_file_has(merged, "config.json", "\"tie_word_embeddings\": false");
        assert_file_has(merged, "chat_template.jinja", "}}z");
        assert_file_has(merged, "generation_config.json", "7");
        assert_file_has(merged, "tokenizer.json", "<eos>");
        assert_int_not_equal(access(tiny_path(merged, "adapter_config.json"), F_OK), 0);
    }

    assert_prints(PLIANT("merge", adapter, "--weights=int8", "--out", third), "");
    pli_model *packed = tiny_model_open(third);
    pli_model_info info = {.size = sizeof info};
    assert_ok(pli_model_get_info(packed, &info));
    assert_int_equal(info.quantization, PLI_QUANTIZATION_INT8);
    pli_model_free(packed);
}

TEST(merging_overwrites_nothing) {
    assert_fails(PLIANT("merge", adapter), 2, "--out DIR is missing");
    assert_fails(PLIANT("merge", adapter, "--out", model), 1, "give a new or empty folder");
    assert_fails(PLIANT("merge", adapter, "--out", adapter), 1, "give a new or empty folder");
    const char *empty = testing_folder();
    assert_fails(PLIANT("merge", model, "--out", empty), 1, "is a model with no adapter");
    assert_int_equal(rmdir(empty), 0);
}

TEST(the_options_of_a_new_adapter_are_saved_or_refused) {
    assert_file_has(adapter, "adapter_config.json", "\"lora_dropout\": 0.25");
    assert_file_has(adapter, "adapter_config.json", "\"modules_to_save\": [\n    \"lm_head\"");
    assert_fails(PLIANT("train", model, "--data=-", "--out=x", "--modules-to-save=norm"), 2,
                 "need --lora");
    assert_fails(PLIANT("train", model, "--data=-", "--out=x", "--lora=2", "--lora-dropout=0.1",
                        "--dropout=0"),
                 2, "turns all dropout off");
}

static int write_adapter(void **state) {
    (void)state;
    model = tiny_model_write((tiny_model){.dtype = PLI_BF16});
    adapter = testing_folder();
    next_input = "abcd\n";
    return PLIANT("train", model, "--data=-", "--format=text", "--steps=0", "--lora=2",
                  "--lora-dropout=0.25", "--modules-to-save=lm_head", "--out", adapter);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_merged_model_is_f32_unless_asked_and_has_the_adapters_files),
        cmocka_unit_test(merging_overwrites_nothing),
        cmocka_unit_test(the_options_of_a_new_adapter_are_saved_or_refused),
    };
    return cmocka_run_group_tests(tests, write_adapter, NULL);
}
