/* The settings beside a tokenizer.json. tests/peers compares many more with AutoTokenizer. */
#include "lm/load/model_text.h"
#include "lm/text/tokenizer/special_tokens.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <unistd.h>

static void put(const char *folder, const char *name, const char *text) {
    if (text) testing_write(folder, name, text, strlen(text));
}

/* Its tokens: <unk> 0, <s> 1, the marker 6, "ab" 9, the marker with "ab" 10, and 13 in all. */
static const char *folder_with(const char *settings, const char *tokens_map, const char *added) {
    const char *folder = testing_folder();
    assert_int_equal(
        symlink(TEST_DATA "/tokenizers/byte_fallback.json", tiny_path(folder, "tokenizer.json")),
        0);
    put(folder, "tokenizer_config.json", settings);
    put(folder, "special_tokens_map.json", tokens_map);
    put(folder, "added_tokens.json", added);
    return folder;
}

/* `wanted` is each id and a space, and then the text that they decode to. */
static void assert_round_trip(const pli_tokenizer *tokenizer, const char *text,
                              const char *wanted) {
    assert_made(tokenizer);
    pli_tokens tokens = {0};
    text_buffer found = {0};
    assert_ok(pli_tokenizer_encode(tokenizer, text, strlen(text), true, &tokens));
    for (size_t i = 0; i < tokens.count; i++) text_printf(&found, "%d ", tokens.ids[i]);
    pli_detokenizer *detokenizer = pli_detokenizer_new(tokenizer);
    for (size_t i = 0, length; i < tokens.count; i++) {
        assert_ok(pli_detokenizer_push(detokenizer, tokens.ids[i], &text, &length));
        text_append(&found, text, length);
    }
    assert_string_equal(text_string(&found), wanted);
    pli_detokenizer_free(detokenizer);
    pli_tokens_free(&tokens);
    text_free(&found);
}

#define LLAMA "{\"tokenizer_class\": \"LlamaTokenizerFast\", "

TEST(each_setting_changes_ids_and_text) {
    static const struct {
        const char *settings, *tokens_map, *added, *text, *wanted;
    } cases[] = {
        {"{\"legacy\": false}", .text = "ab<s>ab", "1 10 1 10 ab ab"},
        {LLAMA "\"legacy\": true}", .text = "ab<s>ab", "1 10 1 10 ab ab"},
        {LLAMA "\"legacy\": false}", .text = "ab<s>ab", "1 10 1 9 abab"},
        {LLAMA "\"add_prefix_space\": false}", .text = "ab", "1 9 ab"},
        {LLAMA "\"add_prefix_space\": false}", .text = " ab", "1 10  ab"},
        {LLAMA "\"add_bos_token\": false}", .text = "ab</s>", "1 10 13 ab"},
        {"{\"added_tokens_decoder\": {\"13\": {\"content\": \"<n>\", \"normalized\": false}}}",
         "{\"pad_token\": \"ab\"}", NULL, "ab<n>", "1 10 13 ab<n>"},
        {"{\"pad_token\": \"<p>\", \"eos_token\": \"<e>\"}", .text = "<p><e>", "1 14 13 "},
        {"{\"pad_token\": \"ab\"}", .text = "ab", "1 9 "},
        {"{\"pad_token\": \"ab\", \"split_special_tokens\": true}", .text = "ab", "1 10 ab"},
        {NULL, "{\"pad_token\": \"<p>\"}", "{\"<p>\": 14, \"<n>\": 13}", "<n><p>", "1 13 14 <n>"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        pli_tokenizer *tokenizer =
            pli_tokenizer_load(folder_with(cases[i].settings, cases[i].tokens_map, cases[i].added));
        assert_round_trip(tokenizer, cases[i].text, cases[i].wanted);
        pli_tokenizer_free(tokenizer);
    }
}

TEST(wrong_settings_are_refused_with_their_file) {
    static const char *const cases[][4] = {
        {"{", NULL, NULL, "tokenizer_config.json: line 1"},
        {"{\"added_tokens_decoder\": []}", NULL, NULL, "added_tokens_decoder must be an object"},
        {"{\"added_tokens_decoder\": {\"x\": {}}}", NULL, NULL, "\"x\" needs an id"},
        {"{\"added_tokens_decoder\": {\"3\": 4}}", NULL, NULL, "has 4, which is not a token"},
        {"{\"additional_special_tokens\": [true]}", NULL, NULL, "which is not a token"},
        {LLAMA "\"legacy\": \"no\"}", NULL, NULL, "legacy must be true or false"},
        {"{\"auto_map\": [\"a.B\", null]}", NULL, NULL, "tokenizer_config.json: auto_map"},
        {NULL, "[]", NULL, "special_tokens_map.json: expected a JSON object"},
        {NULL, "{\"additional_special_tokens\": [3]}", NULL, "special_tokens_map.json: the list"},
        {"{}", "{\"pad_token\": {\"content\": \"<p>\", \"lstrip\": 1}}", NULL,
         "special_tokens_map.json: lstrip"},
        {NULL, NULL, "{\"<n>\": -1}", "added_tokens.json: the added token \"<n>\""},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_null(pli_tokenizer_load(folder_with(cases[i][0], cases[i][1], cases[i][2])));
        assert_error_has(cases[i][3]);
    }

    pli_tokenizer *tokenizer = pli_tokenizer_load(
        folder_with("{\"tokenizer_class\": \"CodeLlamaTokenizer\"}", NULL, NULL));
    pli_tokens tokens = {0};
    assert_int_equal(pli_tokenizer_encode(tokenizer, "a<FILL_ME>", 10, true, &tokens),
                     PLI_ERROR_UNSUPPORTED);
    assert_error_has("fill_token");
    pli_tokenizer_free(tokenizer);
}

TEST(a_model_has_the_settings_but_a_version_1_run_does_not) {
    const char *folder = tiny_model_write((tiny_model){0});
    put(folder, "tokenizer_config.json", "{\"split_special_tokens\": true, \"pad_token\": \"zz\"}");
    pli_model *model = tiny_model_open(folder);
    assert_int_equal(tokenizer_added_id(pli_model_tokenizer(model), span_of("zz")),
                     TINY_VOCABULARY);
    pli_tokenizer *first;
    assert_ok(model_text_first_tokenizer(model, &first));
    assert_int_equal(tokenizer_added_id(first, span_of("zz")), NO_TOKEN);
    assert_round_trip(first, "a<eos>", "0 31 a");
    pli_tokenizer_free(first);
    pli_model_free(model);

    put(folder, "tokenizer_config.json", "{\"sanitize_control_tokens\": true}");
    model = tiny_model_open(folder);
    assert_null(pli_model_tokenizer(model));
    assert_error_has("sanitize_control_tokens");
    pli_model_free(model);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_setting_changes_ids_and_text),
        cmocka_unit_test(wrong_settings_are_refused_with_their_file),
        cmocka_unit_test(a_model_has_the_settings_but_a_version_1_run_does_not),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
