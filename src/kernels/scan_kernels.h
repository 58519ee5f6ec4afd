/* The microkernels of linear attention. The columns of a head's state S [dk, dv] are independent,
 * so each call takes a block of them. A column's sums run over dk in order, whatever the block. */
#ifndef PLIANT_KERNELS_SCAN_KERNELS_H
#define PLIANT_KERNELS_SCAN_KERNELS_H

#include "kernels/isa.h"

typedef struct {
    const float *data;
    int64_t stride;
} scan_vector;

/* A block [depth, columns] of a state, whose rows are contiguous. */
typedef struct {
    float *data;
    int64_t stride;
} state_block;

/* One token, in one pass over the block, which `to` may overwrite:
 *   to = decay * from + outer(key, update);  output = query to;  projection = next_key to */
typedef struct {
    int64_t depth;
    state_block from, to;
    float decay;
    scan_vector key, query, next_key;
    const float *update;
    float *output, *projection; /* either may be NULL */
    state_block prefetch; /* its data may be NULL, and it is ignored if there is a projection */
    /* Whether `to` is written past the caches. It must then be aligned to them, and there must be
     * no projection. */
    bool streams;
} scan_step;

/* One token of the backward pass. `gradient` is that of the state after the token, and becomes that
 * of the state before it. Both blocks are packed. */
typedef struct {
    int64_t depth;
    const float *state; /* before the token */
    float *gradient;
    float decay;
    scan_vector key, query, previous_key;
    const float *update, *cotangent;
    const float *recalled_gradient;       /* of decay * key state, which the delta rule subtracts */
    float *query_gradient, *key_gradient; /* [depth]; they are added to */
    float *projection;                    /* = previous_key gradient */
} scan_backward_step;

struct scan_kernels {
    int columns; /* in a block */
    void (*project)(float *projection, scan_vector key, state_block state, int64_t depth);
    void (*step)(const scan_step *step);
    float (*step_back)(const scan_backward_step *step); /* returns the decay's gradient */
};

#endif
