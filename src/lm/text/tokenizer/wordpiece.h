/* The WordPiece model: a word is cut greedily into the longest tokens that match. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_WORDPIECE_H
#define PLIANT_LM_TEXT_TOKENIZER_WORDPIECE_H

#include "lm/text/tokenizer/trie.h"
#include "pliant_lm.h"

typedef struct {
    token_trie trie;
    int32_t continuation; /* the node of the prefix "##", or NO_NODE */
    size_t max_characters;
    span unknown_text; /* may be outside the vocabulary, which matters only once it is needed */
    int32_t unknown_id;
} wordpiece_model;

pli_status wordpiece_load(wordpiece_model *model, const token_vocab *vocab, const json_t *spec,
                          arena *memory);

/* Appends the word's ids. */
pli_status wordpiece_encode(const wordpiece_model *model, span word, pli_tokens *tokens);

#endif
