/* Shared by attention.c and attention_definition.c. */
#ifndef PLIANT_GRAPH_ATTENTION_H
#define PLIANT_GRAPH_ATTENTION_H

#include "graph/graph.h"

pli_value *row_lengths(pli_value *offsets);

/* The most keys that a row can have, which is the size of the last axis of a mask or a bias. */
const sym *key_capacity(pli_value *const *args);

pli_value *define_attention(pli_value *tuple, int which);

static inline bool has_scales(pli_value *const *args) {
    return args[ATTENTION_KEY_SCALES] || args[ATTENTION_VALUE_SCALES];
}

/* Replaces keys and values of i8 with their products with their scales, and removes those. */
void apply_scales(pli_value **args);

#endif
