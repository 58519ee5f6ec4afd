/* The tokens that follow a prompt, one by one: their text, and whether they have come to an end. */
#ifndef PLIANT_LM_GENERATE_CONTINUATION_H
#define PLIANT_LM_GENERATE_CONTINUATION_H

#include "lm/generate/generation_rules.h"

typedef struct {
    const generation_rules *rules;
    size_t given, count;          /* tokens of the prompt, and after it */
    pli_detokenizer *detokenizer; /* NULL with no tokenizer */
    text_buffer text;
    size_t clear; /* bytes of the text that cannot be part of a stop string */
    bool ended;
    pli_stop_reason stop;
} continuation;

/* The continuation may end at once, if it has no room. Free it even after a failure. `tokenizer`
 * may be NULL. */
pli_status continuation_start(continuation *self, const generation_rules *rules,
                              const pli_tokenizer *tokenizer, const int32_t *prompt, size_t given);
pli_status continuation_extend(continuation *self, const int32_t *ids, size_t count);
void continuation_free(continuation *self);

#endif
