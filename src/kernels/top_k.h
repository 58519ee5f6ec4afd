/* The selection that top_k and sampling share. */
#ifndef PLIANT_KERNELS_TOP_K_H
#define PLIANT_KERNELS_TOP_K_H

#include "kernels/sort_key.h"

/* An entry comes later if its key is greater, or if the keys are equal and its index is. */
typedef struct {
    uint64_t *keys;
    int64_t *indices;
} top_k_heap;

/* Fills the heap with the first k entries of a row's stable order, for k from 1 to its length. The
 * last of them is at place 0. */
void top_k_select(const strided *x, int64_t row, int64_t k, bool descending, top_k_heap heap);

#endif
