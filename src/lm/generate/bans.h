/* Tokens that may not come next, whatever their logits. */
#ifndef PLIANT_LM_GENERATE_BANS_H
#define PLIANT_LM_GENERATE_BANS_H

#include "pliant_lm.h"

/* Bad words must be in the vocabulary. In the other lists, ids outside it are ignored. */
typedef struct {
    pli_tokens always, at_first;
    const pli_tokens *bad_words; /* a word's last token is banned after the rest of the word */
    size_t bad_word_count;
    size_t ngram;         /* no run of this many tokens may occur twice; 0 for none */
    pli_tokens too_early; /* banned until there are min_tokens */
    size_t min_tokens;
    bool min_includes_prompt; /* the file's min_length, in place of a count of new tokens */
} token_bans;

/* Sets to -infinity the logits of what may not follow `row`, which starts with a prompt of `given`
 * tokens. It takes time linear in the row and in the lists. */
void token_bans_apply(const token_bans *bans, float *logits, int vocabulary, const pli_tokens *row,
                      size_t given);

/* The error for a row in which every token is banned. */
pli_status token_bans_fail(size_t tokens);

#endif
