/* Convolution in plain ops (im2col). The patches are one gather with affine indices, whose axes are
 * ordered so that it copies along memory. */
#include "graph/patches.h"

int stored_axis(const pli_value *x, int axis) {
    for (; x->op == OP_permute || x->op == OP_cast || x->op == OP_barrier; x = x->args[0])
        if (x->op == OP_permute) axis = (int)x->attrs[axis]->constant;
    return axis;
}

pli_value *split_groups(pli_value *x, int axis, int64_t groups) {
    pli_value *count = pli_int(pli_graph_of(x), groups);
    return pli_unflatten(x, axis, PLI_VALUES(count, pli_floor_div(pli_dim(x, axis), count)));
}

pli_value *reversed_kernel(const convolution *c, pli_value *kernel) {
    for (int i = 0; i < c->spatial; i++) kernel = pli_slice(kernel, i, NULL, NULL, -1);
    return pli_flatten(pli_transpose(split_groups(kernel, -1, c->groups), -3, -1), -2, -1);
}

/* ---- Patches ---- */

/* Where each axis lies in a tensor. The spatial axes are neighbours, as are the kernel's. */
typedef struct {
    int batch, space, channels, taps;
} axis_places;

static axis_places input_places(const convolution *c) {
    if (c->order == CHANNELS_INNERMOST) return (axis_places){0, 1, c->spatial + 1, 0};
    if (c->order == SPACE_INNERMOST) return (axis_places){0, 2, 1, 0};
    return (axis_places){c->spatial + 1, 1, 0, 0};
}

static axis_places patch_places(const convolution *c) {
    const int n = c->spatial;
    if (c->order == CHANNELS_INNERMOST) return (axis_places){0, 1, 2 * n + 1, n + 1};
    if (c->order == SPACE_INNERMOST) return (axis_places){n + 1, n + 2, 0, 1};
    return (axis_places){2 * n + 1, n + 1, 0, 1};
}

/* Permutes [batch, spatial..., channels] to the order that it has in memory. */
static pli_value *in_memory_order(const convolution *c, pli_value *x) {
    if (c->order == CHANNELS_INNERMOST) return x;
    return c->order == SPACE_INNERMOST ? move_axis(x, -1, 1) : pli_transpose(x, 0, -1);
}

/* [batch, windows..., taps, groups, channels of a group] */
static pli_value *patches_of(const convolution *c, pli_value *x) {
    pli_graph *g = x->graph;
    const axis_places in = input_places(c), out = patch_places(c);
    const int n = c->spatial, rank = 2 * n + 2;
    pli_value *indices[PLI_MAX_RANK], *padded = in_memory_order(c, x);
    int axes[PLI_MAX_RANK] = {out.batch};
    axes[rank - 1] = out.channels;
    indices[in.batch] = iota_along(g, rank, out.batch, x->shape[0]);
    indices[in.channels] = iota_along(g, rank, out.channels, x->shape[n + 1]);
    for (int i = 0; i < n; i++) {
        padded = pad_for_gather(padded, in.space + i, &c->axes[i], pli_int(g, 0));
        indices[in.space + i] = window_indices(g, &c->axes[i], rank, out.space + i, out.taps + i);
        axes[1 + i] = out.space + i;
        axes[1 + n + i] = out.taps + i;
    }
    pli_value *patches =
        pli_flatten(pli_permute(pli_gather_nd(padded, n + 2, indices), rank, axes), n + 1, 2 * n);
    return c->groups_batch ? move_axis(split_groups(patches, 0, c->groups), 0, -2)
                           : split_groups(patches, -1, c->groups);
}

/* Turns the last three axes, [taps, groups, channels], into [depth, groups]. */
static pli_value *with_depth(const convolution *c, pli_value *x) {
    return pli_flatten(move_axis(x, -1, c->order == CHANNELS_INNERMOST ? -2 : -3), -3, -2);
}

/* ---- Products. Patches are [batch, windows..., depth, groups], and weights [outputs of a group,
 * depth, groups]. The result is [batch, windows..., groups, outputs of a group]. ---- */

/* Matrices of one column would leave the matmul kernels idle. Where space is innermost, the weights
 * are broadcast an axis at a time, so that their gradient is summed along memory. */
static pli_value *multiply_and_sum(const convolution *c, pli_value *patches, pli_value *weights) {
    pli_value *factor = widened(move_axis(weights, 0, -1));
    for (int i = 0; factor && c->order == SPACE_INNERMOST && i <= c->spatial; i++) {
        const sym *shape[PLI_MAX_RANK];
        for (int axis = 0; axis <= factor->rank; axis++)
            shape[axis] = axis <= i ? patches->shape[axis] : factor->shape[axis - 1];
        factor = broadcast_to(pli_unsqueeze(factor, i), factor->rank + 1, shape);
    }
    return pli_sum(pli_mul(pli_unsqueeze(widened(patches), -1), factor), -3);
}

/* The product of [groups, m, k] and [groups, k, n], in f32 if they are 16-bit floats. */
static pli_value *multiply_groups(const convolution *c, pli_value *a, pli_value *b) {
    if (c->groups == 1) {
        a = pli_squeeze(a, 0);
        b = pli_squeeze(b, 0);
    }
    pli_value *product = pli_dtype_of(a) == PLI_BF16 && pli_dtype_of(b) == PLI_BF16
                             ? pli_matmul_bf16(a, b)
                             : pli_matmul(widened(a), widened(b));
    return c->groups == 1 ? pli_unsqueeze(product, 0) : product;
}

static pli_value *multiply_matrices(const convolution *c, pli_value *patches, pli_value *weights) {
    if (c->order == BATCH_INNERMOST) patches = move_axis(patches, 0, c->spatial);
    pli_value *left =
                  move_axis(pli_flatten(patches, 0, c->spatial), -1, 0), /* [groups, rows, depth] */
        *right = pli_transpose(weights, 0, 2), *sizes[PLI_MAX_RANK];
    pli_value *product =
        c->order == SPACE_INNERMOST
            ? pli_transpose(
                  multiply_groups(c, pli_transpose(right, 1, 2), pli_transpose(left, 1, 2)), 1, 2)
            : multiply_groups(c, left, right);
    for (int i = 0; i <= c->spatial; i++) sizes[i] = pli_dim(patches, i);
    product = pli_unflatten(pli_transpose(product, 0, 1), 0, c->spatial + 1, sizes);
    return c->order == BATCH_INNERMOST ? move_axis(product, c->spatial, 0) : product;
}

pli_value *convolve_in_plain_ops(const convolution *c, pli_value *x, pli_value *kernel) {
    if (!x || !kernel) return NULL;
    pli_value *patches = with_depth(c, patches_of(c, x)),
              *grouped = split_groups(pli_flatten(kernel, 0, c->spatial - 1), -1, c->groups),
              *weights = with_depth(c, pli_permute(grouped, PLI_AXES(3, 0, 2, 1)));
    if (graph_failed(x->graph)) return NULL;
    return pli_flatten(is_depthwise(c, kernel) ? multiply_and_sum(c, patches, weights)
                                               : multiply_matrices(c, patches, weights),
                       -2, -1);
}

pli_value *patch_outer_in_plain_ops(const convolution *c, pli_value *x, pli_value *cotangent) {
    pli_value *patches = pli_flatten(with_depth(c, patches_of(c, x)), 0, c->spatial),
              *rows = split_groups(pli_flatten(cotangent, 0, 1), -1, c->groups);
    return multiply_groups(c, move_axis(rows, 0, -1), move_axis(patches, -1, 0));
}
