/* Choosing among the places where a model's folder names its EOS. */
#include "lm/train/end_token.h"

#include "lm/json_text.h"

/* Leaves *id alone unless the file names one whole token. */
static pli_status ask_tokenizer(const pli_model *model, int32_t *id) {
    pli_status status = PLI_OK;
    const json_t *token = json_object_get(model->tokenizer_file.root, "eos_token");
    if (json_is_object(token)) token = json_object_get(token, "content");
    pli_tokens tokens = {0};
    if (json_is_string(token))
        status = pli_tokenizer_encode(model->tokenizer, json_string_value(token),
                                      json_string_length(token), false, &tokens);
    if (tokens.count == 1) *id = tokens.ids[0];
    pli_tokens_free(&tokens);
    return status;
}

static int32_t first_listed(const settings_file *file) {
    const json_t *value = json_object_get(file->root, "eos_token_id");
    int32_t id;
    return json_text_int32(json_is_array(value) ? json_array_get(value, 0) : value, &id) ? id : -1;
}

pli_status end_token_find(const pli_model *model, int32_t *id) {
    *id = -1;
    TRY(ask_tokenizer(model, id));
    if (*id < 0) *id = first_listed(&model->config_file);
    if (*id < 0) *id = first_listed(&model->generation_file);
    if (*id < 0 && model->config.family->absent.eos) *id = model->config.family->absent.eos;
    if (*id >= 0 && *id < model->config.vocabulary) return PLI_OK;
    return FAIL(
        PLI_ERROR_FORMAT,
        "a text needs an EOS to end it, but %s has no eos_token_id within its vocabulary of %d",
        model->config_file.path, model->config.vocabulary);
}
