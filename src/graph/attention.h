/* Shared by attention's rules (attention.c) and its definition (attention_definition.c). */
#ifndef PLIANT_GRAPH_ATTENTION_H
#define PLIANT_GRAPH_ATTENTION_H

#include "graph/graph.h"

pli_value *row_lengths(pli_value *offsets);

/* The size of the last axis of a mask or a bias. */
const sym *key_places(pli_value *const *args);

pli_value *define_attention(pli_value *tuple, int which);

#endif
