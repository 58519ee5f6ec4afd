/* Which tokens of an encoded text lie before a byte offset. */
#ifndef PLIANT_LM_TEXT_CHAT_TOKEN_OFFSETS_H
#define PLIANT_LM_TEXT_CHAT_TOKEN_OFFSETS_H

#include "lm/common/span.h"
#include "pliant_lm.h"

/* Set the first three members, and zero the rest. */
typedef struct {
    const pli_tokenizer *tokenizer;
    span text;
    const pli_tokens *all; /* the text's tokens, with no post-processing */

    /* The window begins at `start`. Its token at `local` is the whole text's token at `global`. */
    size_t start, local, global;
    size_t offset, matched; /* the latest query and its result */
    pli_tokens window, next_window;
    size_t encoded_bytes;
} token_offsets;

/* How many tokens end at or before `offset`. One that straddles it counts if `inclusive`. Asking in
 * order of offset takes time linear in the text. */
pli_status tokens_before(token_offsets *self, size_t offset, bool inclusive, size_t *count);
void token_offsets_free(token_offsets *self);

#endif
