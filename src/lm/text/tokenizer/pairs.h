/* Making an encoder's input from the ids of one text or two: truncation, then the template. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_PAIRS_H
#define PLIANT_LM_TEXT_TOKENIZER_PAIRS_H

#include "lm/text/tokenizer/postprocessor.h"

typedef struct {
    const token_template *items;
    size_t max_length; /* 0 for no limit */
    bool omits_special, truncates_left, hides_types;
} pair_layout;

/* Appends to both lists or to neither. `types` and `full_length` may be NULL. */
pli_status pair_append(const pair_layout *layout, const pli_tokens texts[2], pli_tokens *ids,
                       pli_tokens *types, size_t *full_length);

/* pli_tokenizer_encode_pair, for a first text that many pairs have and that is encoded once. */
pli_status tokenizer_encode_first(const pli_tokenizer *tokenizer, span text, bool lowercase,
                                  pli_tokens *first);
pli_status tokenizer_complete_pair(const pli_tokenizer *tokenizer, const pli_tokens *first,
                                   const span *second, const pli_pair_options *options,
                                   pli_tokens *ids, pli_tokens *types, size_t *full_length);

#endif
