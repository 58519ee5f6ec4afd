/* Choosing between the tokenizer's EOS and the configuration's. */
#include "lm/text/chat/eos.h"

#include "lm/common/json_text.h"
#include "lm/text/template/chat_template.h"
#include "lm/text/tokenizer/special_tokens.h"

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
