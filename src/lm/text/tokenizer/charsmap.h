/* SentencePiece's precompiled normalizer: a double-array trie from characters to their
 * replacements. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_CHARSMAP_H
#define PLIANT_LM_TEXT_TOKENIZER_CHARSMAP_H

#include "lm/text/tokenizer/spec.h"

typedef struct {
    const uint8_t *units; /* the trie, as little-endian words of 32 bits */
    uint32_t unit_count;
    span replacements; /* each ends with a NUL */
    bool keeps_ascii[128];
} charsmap;

/* Decodes and checks the Base64 text of a "precompiled_charsmap". */
pli_status charsmap_load(charsmap *result, span base64, arena *memory);

/* Appends the normalized text, and reports running out of memory in `out`. */
void charsmap_apply(const charsmap *rules, span text, text_buffer *out);

#endif
