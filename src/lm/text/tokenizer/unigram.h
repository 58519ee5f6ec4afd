/* The Unigram model: a word is cut into the tokens whose scores have the highest sum. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_UNIGRAM_H
#define PLIANT_LM_TEXT_TOKENIZER_UNIGRAM_H

#include "lm/text/tokenizer/trie.h"
#include "pliant_lm.h"

typedef struct {
    const token_vocab *vocab;
    token_trie trie;
    double *scores; /* by id */
    double unknown_score;
    int32_t unknown_id; /* may be NO_TOKEN, which matters only once it is needed */
    byte_tokens bytes;
} unigram_model;

pli_status unigram_load(unigram_model *model, const token_vocab *vocab,
                        const tokenizer_document *document, arena *memory);

/* Working memory that one thread reuses from word to word. Starts as {0}. */
typedef struct {
    struct unigram_path *paths;
    size_t capacity;
} unigram_scratch;

void unigram_scratch_free(unigram_scratch *scratch);

/* Appends the word's ids. */
pli_status unigram_encode(const unigram_model *model, span word, unigram_scratch *scratch,
                          pli_tokens *tokens);

#endif
