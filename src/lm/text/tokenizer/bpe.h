/* The byte-pair model: a vocabulary, and ranked merges that turn a word into its tokens. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_BPE_H
#define PLIANT_LM_TEXT_TOKENIZER_BPE_H

#include "lm/common/unicode.h"
#include "lm/text/tokenizer/merge_queue.h"
#include "lm/text/tokenizer/vocab.h"
#include "pliant_lm.h"

/* A slot of a hash table keyed by the pair. Ranks start at 1, and a free slot has rank 0. */
typedef struct {
    int32_t left, right, merged;
    uint32_t rank;
} bpe_merge;

typedef struct {
    const token_vocab *vocab;
    bpe_merge *merges;
    int merge_bits;
    uint32_t rank_count;
    /* Bit b of row a: some merge joins a token that ends in byte a to one that starts with b. */
    uint8_t joinable[256][256 / 8];
    int32_t letter_ids[BYTE_ALPHABET_END]; /* saves a hash lookup for the commonest characters */
    byte_tokens bytes;
    span unknown_text; /* may be outside the vocabulary, which matters only once it is needed */
    int32_t unknown_id;
    bool fuse_unknown, ignore_merges;
} bpe_model;

pli_status bpe_load(bpe_model *model, const token_vocab *vocab, const tokenizer_document *document,
                    arena *memory);

/* The pair's slot, or the free one where it belongs. */
static inline bpe_merge *bpe_merge_slot(const bpe_model *model, int32_t left, int32_t right) {
    uint64_t hash = ((uint64_t)left << 32 | (uint64_t)right) * 0x9e3779b97f4a7c15U;
    size_t mask = ((size_t)1 << model->merge_bits) - 1;
    for (size_t i = hash >> (64 - model->merge_bits);; i = (i + 1) & mask) {
        bpe_merge *slot = &model->merges[i];
        if (!slot->rank || (slot->left == left && slot->right == right)) return slot;
    }
}

/* Working memory that one thread reuses from word to word. Starts as {0}. */
typedef struct {
    struct bpe_symbol *symbols;
    size_t symbol_capacity;
    merge_queue queue;
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the word's ids. */
pli_status bpe_encode(const bpe_model *model, span word, bpe_scratch *scratch, pli_tokens *tokens);

#endif
