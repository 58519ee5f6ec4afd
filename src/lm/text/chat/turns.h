/* The tokens of a chat, and which of them the assistant wrote. */
#ifndef PLIANT_LM_TEXT_CHAT_TURNS_H
#define PLIANT_LM_TEXT_CHAT_TURNS_H

#include "lm/text/template/chat_template.h"

/* Starts as {0}. */
typedef struct {
    bool *at; /* one for each token */
    size_t capacity;
} token_flags;

pli_status token_flags_fill(token_flags *flags, size_t count, bool value);

typedef struct {
    const pli_tokenizer *tokenizer;
    json_t *variables; /* as for chat_render; the messages may be replaced */
    bool generation_prompt;
    bool version1_rules; /* see data_set_rules */
    int64_t date;        /* see data_set_date */

    /* For targets. */
    size_t prompt_messages; /* how many leading messages are never learned */
    int32_t eos;
    bool as_is; /* Accept a template that leaves out part of a turn, or does not end it. */
} chat_job;

/* Fills `tokens`, which must be empty. Unless `targets` is NULL it fills those too, and sets
 * *end_token to the token that ends the last learned turn, or to -1. */
pli_status chat_encode(const chat_job *job, pli_tokens *tokens, token_flags *targets,
                       int32_t *end_token);

#endif
