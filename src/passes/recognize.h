/* Patterns of several ops, which a local rewrite cannot replace, since that pays only if nothing
 * else reads their inner nodes. */
#ifndef PLIANT_PASSES_RECOGNIZE_H
#define PLIANT_PASSES_RECOGNIZE_H

#include "graph/graph.h"

typedef struct {
    op_id last; /* the op that ends it, which differs for each pattern */

    /* `uses` has, by id, how often each node of its graph is an operand or a result. */
    bool (*ends_at)(pli_value *node, const int *uses);

    /* Gets the node's copy in the next graph, and returns its replacement or the copy itself. */
    pli_value *(*replace)(pli_value *node);
} pattern;

extern const pattern spelled_out_attention, transposed_product;

#endif
