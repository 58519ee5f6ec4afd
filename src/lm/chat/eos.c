/* Choosing among the places where a model's folder names its EOS. */
#include "lm/chat/eos.h"

#include "lm/chat/chat_template.h"
#include "lm/family.h"
#include "lm/json_text.h"
#include "lm/tokenizer/special_tokens.h"

static int32_t first_listed(const json_t *root) {
    const json_t *value = json_object_get(root, "eos_token_id");
    int32_t id;
    return json_text_int32(json_is_array(value) ? json_array_get(value, 0) : value, &id) ? id : -1;
}

int32_t eos_configured(const json_t *config, const json_t *generation) {
    int32_t id = first_listed(config);
    if (id < 0) id = first_listed(generation);
    const char *type = json_string_value(json_object_get(config, "model_type"));
    const model_family *family = type ? family_find(type) : NULL;
    return id >= 0 ? id : family && family->absent.eos ? family->absent.eos : -1;
}

pli_status eos_find(const pli_tokenizer *tokenizer, int32_t configured, int32_t *id) {
    const json_t *token =
        json_object_get(tokenizer_chat_template(tokenizer)->special_tokens, "eos_token");
    *id = token ? tokenizer_added_id(tokenizer, span_of_json(token)) : NO_TOKEN;
    if (*id != NO_TOKEN) return PLI_OK;
    pli_tokens tokens = {0};
    pli_status status = pli_tokenizer_encode(tokenizer, json_string_value(token),
                                             json_string_length(token), false, &tokens);
    *id = tokens.count == 1 ? tokens.ids[0] : configured;
    pli_tokens_free(&tokens);
    return status;
}
