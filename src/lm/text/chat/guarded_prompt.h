/* The prompt of a chat whose text is not trusted. */
#ifndef PLIANT_LM_TEXT_CHAT_GUARDED_PROMPT_H
#define PLIANT_LM_TEXT_CHAT_GUARDED_PROMPT_H

#include "lm/text/chat/render_chat.h"

/* Appends the tokens and the text of a chat that opens a turn of the assistant. Only the template
 * writes special tokens: one that is spelled anywhere in `given` stays ordinary text. `given` is as
 * for chat_render_given. */
pli_status guarded_prompt_encode(const pli_tokenizer *tokenizer, json_t *given, pli_tokens *tokens,
                                 text_buffer *text);

#endif
