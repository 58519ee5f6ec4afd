/* Convolution, as a matmul of the input's patches. */
#ifndef PLIANT_GRAPH_PATCHES_H
#define PLIANT_GRAPH_PATCHES_H

#include "graph/window.h"

/* The axis of [batch, spatial..., channels] along which x is contiguous. */
typedef enum { CHANNELS_INNERMOST, SPACE_INNERMOST, BATCH_INNERMOST } layout;

typedef struct {
    int spatial;
    window_axis axes[PLI_MAX_SPATIAL_AXES];
    int64_t groups;
    bool groups_batch; /* the groups split the batch, and not the channels */
    layout order;
} convolution;

/* The place of one of x's axes in the tensor that x is a permutation of. */
int stored_axis(const pli_value *x, int axis);

/* Whether each of several groups has one output. */
static inline bool is_depthwise(const convolution *c, const pli_value *kernel) {
    return c->groups > 1 && sym_is(kernel->shape[c->spatial + 1], c->groups);
}

/* Splits an axis into [groups, its size / groups]. */
pli_value *split_groups(pli_value *x, int axis, int64_t groups);

/* The kernel of the convolution that goes the other way: flipped, with each group's channels and
 * outputs exchanged. */
pli_value *reversed_kernel(const convolution *c, pli_value *kernel);

/* The sums of a convolution, in f32 if its operands are 16-bit floats. The first uses patch_matmul
 * where that suits, and the second only plain ops, which store all the patches. */
pli_value *convolve(const convolution *c, pli_value *x, pli_value *kernel);
pli_value *convolve_in_plain_ops(const convolution *c, pli_value *x, pli_value *kernel);

/* patch_outer in plain ops, as [groups, outputs of a group, depth]. */
pli_value *patch_outer_in_plain_ops(const convolution *c, pli_value *x, pli_value *cotangent);

#endif
