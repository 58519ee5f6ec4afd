/* A vocabulary as a trie over bytes, to find the tokens that a text starts with. */
#ifndef PLIANT_LM_TEXT_TOKENIZER_TRIE_H
#define PLIANT_LM_TEXT_TOKENIZER_TRIE_H

#include "lm/text/tokenizer/vocab.h"

enum { TRIE_ROOT = 0, NO_NODE = -1 };

/* Nodes are in breadth-first order, so a node's children end where those of the next one start. */
typedef struct {
    int32_t first_child;
    int32_t id; /* of the token that ends here, or NO_TOKEN */
} trie_node;

typedef struct {
    trie_node *nodes;
    char *labels; /* the byte that leads to each node */
} token_trie;

pli_status trie_build(token_trie *trie, const token_vocab *vocab, arena *memory);

/* The node that `byte` leads to, or NO_NODE. */
static inline int32_t trie_step(const token_trie *trie, int32_t node, char byte) {
    int32_t first = trie->nodes[node].first_child, end = trie->nodes[node + 1].first_child;
    const char *label = memchr(trie->labels + first, byte, (size_t)(end - first));
    return label ? (int32_t)(label - trie->labels) : NO_NODE;
}

#endif
