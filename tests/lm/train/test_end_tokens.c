/* A model stops at the token that training taught it to end with, in memory and once saved. */
#include "base/file.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <string.h>

#define CHAT                                                                                \
    "{\"messages\": [{\"role\": \"user\", \"content\": \"hi\"}, {\"role\": \"assistant\", " \
    "\"content\": \"yes\"}]}"
#define QUESTION "{\"messages\": [{\"role\": \"user\", \"content\": \"hi\"}]}"

/* Its EOS is "z", but turns end with "<eos>", as a base model's do in ChatML. */
#define TEMPLATE                                                                            \
    "{\"eos_token\": \"z\", \"chat_template\": \"{% for m in messages %}{{ m.role[0] }}{{ " \
    "m.content }}<eos>"                                                                     \
    "{% endfor %}{% if add_generation_prompt %}a{% endif %}\"}"

static const char *base_model(const char *generation_config, const char *tokenizer_config) {
    const char *folder =
        tiny_model_write((tiny_model){.head = TINY_HEAD_OWN,
                                      .config = "{\"eos_token_id\": 25, \"max_new_tokens\": 9}",
                                      .generation_config = generation_config});
    testing_write(folder, "tokenizer_config.json", tokenizer_config, strlen(tokenizer_config));
    return folder;
}

static pli_data *record(const char *json) {
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_json(data, json, strlen(json)));
    return data;
}

static pli_status check_answer(void *answers, const pli_generation *result) {
    assert_string_equal(result->text, "yes");
    assert_true(result->stop == PLI_STOP_EOS && result->count == 4);
    ++*(int *)answers;
    return PLI_OK;
}

/* Frees the model. */
static void assert_answers_and_stops(pli_model *model, const char *question) {
    int answers = 0;
    pli_data *data = record(question);
    pli_generate_options options = {
        .size = sizeof options, .on_result = check_answer, .callback_context = &answers};
    assert_ok(pli_generate(model, data, &options, NULL));
    assert_int_equal(answers, 1);
    pli_data_free(data);
    pli_model_free(model);
}

static pli_model *tuned(const char *base, const char *json, pli_train_options options) {
    pli_model *model = tiny_model_open(base);
    options.steps = (pli_optional_int)PLI_SET(25);
    options.learning_rate = (pli_optional_real)PLI_SET(0.03);
    assert_ok(tiny_train(model, record(json), options, 0).status);
    return model;
}

#define assert_saved_has(folder, ...)                                                    \
    do {                                                                                 \
        text_buffer text = {0};                                                          \
        assert_ok(file_read(tiny_path(folder, "generation_config.json"), &text));        \
        assert_text_has(text.bytes, "[\n    25,\n    31\n  ]", __VA_ARGS__);             \
        assert_true(!strstr(text.bytes, "_from_model") && !strstr(text.bytes, "vocab")); \
        text_free(&text);                                                                \
    } while (0)

TEST(a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn) {
    const char *base = base_model(NULL, TEMPLATE);
    pli_adapter_options adapter = {.size = sizeof adapter, .targets = "all-linear,lm_head"};
    enum { WHOLE, ADAPTER, MERGED };
    for (int kind = WHOLE; kind <= MERGED; kind++) {
        const char *folder = testing_folder();
        pli_train_options options = {
            .folder = folder, .adapter = kind == WHOLE ? NULL : &adapter, .merge = kind == MERGED};
        assert_answers_and_stops(tuned(base, CHAT, options), QUESTION);
        assert_answers_and_stops(tiny_model_open(folder), QUESTION);
        assert_saved_has(folder, "\"max_new_tokens\": 9\n"); /* which config.json had */
        if (kind != ADAPTER) continue;

        const char *merged = testing_folder();
        pli_model *model = tiny_model_open(base);
        assert_ok(pli_model_load_adapter(model, folder));
        assert_ok(pli_model_merge_adapter(model));
        assert_ok(pli_model_save(model, merged));
        assert_answers_and_stops(model, QUESTION);
        assert_answers_and_stops(tiny_model_open(merged), QUESTION);
    }
}

TEST(so_does_one_whose_tokenizer_has_another_eos_than_its_settings) {
    const char *base =
        base_model("{\"eos_token_id\": [25], \"top_k\": 3, \"_from_model_config\": true}",
                   "{\"eos_token\": \"<eos>\"}");
    const char *folder = testing_folder();
    pli_model *model =
        tuned(base, "{\"prompt\": \"hi\", \"completion\": \"yes\"}", TINY_OPTIONS(0));
    assert_ok(pli_model_save(model, folder));
    assert_answers_and_stops(model, "{\"prompt\": \"hi\"}");
    assert_answers_and_stops(tiny_model_open(folder), "{\"prompt\": \"hi\"}");
    assert_saved_has(folder, "\"top_k\": 3");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_base_model_tuned_on_chats_stops_at_the_end_of_its_turn),
        cmocka_unit_test(so_does_one_whose_tokenizer_has_another_eos_than_its_settings),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
