/* The tokens of a chat, and which of them the assistant wrote. */
#ifndef PLIANT_LM_CHAT_TURNS_H
#define PLIANT_LM_CHAT_TURNS_H

#include "lm/chat/chat_template.h"

typedef struct {
    bool *at; /* one for each token */
    size_t capacity;
} token_flags;

/* Fills empty `tokens`, and the flags unless they are NULL. `given` is as for chat_render. */
pli_status chat_encode(const pli_tokenizer *tokenizer, json_t *given, bool generation_prompt,
                       pli_tokens *tokens, token_flags *by_assistant);

#endif
