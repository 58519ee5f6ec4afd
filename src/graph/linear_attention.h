/* Shared by linear_attention.c and linear_attention_definition.c. */
#ifndef PLIANT_GRAPH_LINEAR_ATTENTION_H
#define PLIANT_GRAPH_LINEAR_ATTENTION_H

#include "graph/ragged.h"

/* The row that writes each of these slots, or -1 if none does or the slot is -1. */
pli_value *writers_of(pli_value *const *args, pli_value *slots);

pli_value *define_linear_attention(pli_value *tuple, int which);

#endif
