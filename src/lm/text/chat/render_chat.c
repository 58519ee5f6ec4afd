/* The text of a chat that a caller gives as JSON. */
#include "lm/text/chat/render_chat.h"

#include "lm/common/json_text.h"
#include "lm/text/chat/messages.h"
#include "lm/text/tokenizer/special_tokens.h"

pli_status chat_render_given(const pli_tokenizer *tokenizer, json_t *given, bool generation_prompt,
                             const chat_source **source, rendering *out) {
    TRY(chat_choose(tokenizer_chat_template(tokenizer), given, true, source));
    json_t *messages = json_array();
    pli_status status = messages_read(messages, json_object_get(given, "messages"));
    if (json_object_set_new(given, "messages", messages) != 0) return mem_fail(1);
    TRY(status);
    TRY(messages_fit_template(*source, given, generation_prompt));
    return chat_render(*source, given, generation_prompt, out);
}

char *pli_tokenizer_render_chat(const pli_tokenizer *tokenizer, const char *json,
                                bool generation_prompt, size_t *length) {
    if (!tokenizer || !json) {
        pli_fail(PLI_ERROR_ARGUMENT, "pli_tokenizer_render_chat: an argument is NULL");
        return NULL;
    }
    json_error_t error;
    json_t *given = json_text_parse_record(json, strlen(json), &error);
    if (!given && json_had_memory(&error) != PLI_OK) return NULL;
    rendering result = {0};
    text_buffer text = {0};
    const chat_source *source;
    pli_status status =
        given ? chat_render_given(tokenizer, given, generation_prompt, &source, &result)
              : FAIL(PLI_ERROR_FORMAT, "the chat is not valid JSON: %s", error.text);
    span_append(&text, result.text);
    if (length) *length = text.length;
    arena_free(&result.memory);
    json_decref(given);
    if (status == PLI_OK) return text_take(&text);
    text_free(&text);
    return NULL;
}
