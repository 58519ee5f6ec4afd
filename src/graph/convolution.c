/* Convolution, as a matmul of the input's patches (im2col). The patches are one gather with affine
 * indices, whose axes are ordered so that it copies along memory. */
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

static layout layout_of(const pli_value *x) {
    const int last = x->rank - 1;
    int axis = last;
    for (; axis >= 0; axis--) {
        int source = axis;
        for (const pli_value *view = x;
             view->op == OP_permute || view->op == OP_cast || view->op == OP_barrier;
             view = view->args[0])
            if (view->op == OP_permute) source = (int)view->attrs[source]->constant;
        if (source == last) break;
    }
    return axis == last ? CHANNELS_INNERMOST : axis == 0 ? BATCH_INNERMOST : SPACE_INNERMOST;
}

static pli_value *split_groups(pli_value *x, int axis, int64_t groups) {
    pli_value *count = pli_int(pli_graph_of(x), groups);
    return pli_unflatten(x, axis, PLI_VALUES(count, pli_floor_div(pli_dim(x, axis), count)));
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

/* Matrices of one column would leave the matmul kernels idle. */
static pli_value *multiply_and_sum(pli_value *patches, pli_value *weights) {
    return pli_sum(pli_mul(pli_unsqueeze(widened(patches), -1), widened(move_axis(weights, 0, -1))),
                   -3);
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

static pli_value *convolve(const convolution *c, pli_value *x, pli_value *kernel) {
    if (!x || !kernel) return NULL;
    pli_value *patches = with_depth(c, patches_of(c, x)),
              *grouped = split_groups(pli_flatten(kernel, 0, c->spatial - 1), -1, c->groups),
              *weights = with_depth(c, pli_permute(grouped, PLI_AXES(3, 0, 2, 1)));
    if (graph_failed(x->graph)) return NULL;
    const bool is_depthwise = c->groups > 1 && sym_is(weights->shape[0], 1);
    return pli_flatten(is_depthwise ? multiply_and_sum(patches, weights)
                                    : multiply_matrices(c, patches, weights),
                       -2, -1);
}

/* ---- Transposed convolution ---- */

/* Whether to multiply only the real entries of a dilated input. That costs a product for each entry
 * and tap, which is too many for a weight's gradient, whose kernel is as long as its input. */
static bool skips_gaps(const convolution *c, const pli_value *x, const pli_value *kernel) {
    sym_pool *syms = syms_of(x);
    const sym *windows = sym_constant(syms, 1);
    bool has_gaps = false;
    for (int i = 0; i < c->spatial; i++) {
        if (c->axes[i].stride > 1 || !sym_is_constant(kernel->shape[i])) return false;
        has_gaps |= c->axes[i].input_dilation > 1;
        windows = sym_mul(syms, windows, c->axes[i].count);
    }
    return has_gaps && !c->groups_batch && dtype_is_real(x->dtype) &&
           sym_prove_le(syms, windows, sym_product(syms, c->spatial, x->shape + 1)) != PLI_YES;
}

/* It is the gradient of a strided convolution from the result to x, with the kernel flipped. */
static pli_value *convolve_transposed(const convolution *c, pli_value *x, pli_value *kernel) {
    pli_graph *g = x->graph;
    sym_pool *syms = &g->syms;
    convolution forward = *c;
    const sym *shape[PLI_MAX_RANK] = {x->shape[0]};
    shape[x->rank - 1] = kernel->shape[x->rank - 1];
    for (int i = 0; i < c->spatial; i++) {
        const window_axis *w = &c->axes[i];
        const sym *last_tap = sym_times(syms, sym_plus(syms, w->size, -1), w->dilation);
        forward.axes[i] = (window_axis){x->shape[1 + i],
                                        w->size,
                                        w->input_dilation,
                                        w->dilation,
                                        1,
                                        sym_sub(syms, last_tap, w->before),
                                        true};
        shape[1 + i] = w->count;
        kernel = pli_slice(kernel, i, NULL, NULL, -1);
    }
    kernel = pli_flatten(pli_transpose(split_groups(kernel, -1, c->groups), -3, -1), -2, -1);
    pli_value *zero = pli_cast(pli_int(g, 0), x->dtype == PLI_F64 ? PLI_F64 : PLI_F32),
              *result = pli_distinct(broadcast_to(zero, x->rank, shape)),
              *image = convolve(&forward, result, kernel), *gradient = NULL;
    if (image) pli_vjp(1, &image, &x, 1, &result, &gradient);
    return gradient;
}

/* ---- The constructor ---- */

static bool check_groups(pli_graph *g, const sym *size, int64_t groups, const char *what) {
    return graph_require(g, size, RELATION_MULTIPLE, sym_constant(&g->syms, groups), NULL) ||
           graph_reject(g, "%s %s do not divide into %lld groups", graph_show(g, size), what,
                        (long long)groups);
}

static bool plan_convolution(const pli_value *x, const pli_value *kernel,
                             const pli_window_options *options, convolution *c) {
    pli_graph *g = x->graph;
    pli_window_options o;
    if (!read_window_options(g, options, &o)) return false;
    *c = (convolution){x->rank - 2, .groups = o.groups * o.batch_groups,
                       .groups_batch = o.batch_groups > 1};
    if (c->spatial < 1 || c->spatial > PLI_MAX_SPATIAL_AXES || kernel->rank != x->rank)
        return graph_reject(g,
                            "x must be [batch, spatial..., channels] and the kernel [spatial..., "
                            "channels, outputs], with 1 to %d spatial axes",
                            PLI_MAX_SPATIAL_AXES);
    if (o.groups > 1 && o.batch_groups > 1)
        return graph_reject(g, "only one of groups and batch_groups may be above 1");
    c->order = layout_of(x);
    for (int i = 0; i < c->spatial; i++)
        if (!lay_windows(g, &o, i, x->shape[1 + i], kernel->shape[i], &c->axes[i])) return false;
    return graph_unify(g, x->shape[x->rank - 1],
                       sym_times(&g->syms, kernel->shape[c->spatial], o.groups),
                       "the channels of x and of the kernel") &&
           check_groups(g, kernel->shape[x->rank - 1], c->groups, "outputs") &&
           check_groups(g, x->shape[0], o.batch_groups, "rows");
}

pli_value *pli_convolution(pli_value *x, pli_value *kernel, pli_value *bias,
                           const pli_window_options *options) {
    OPERATION(g, "convolution", x, kernel, bias ? bias : x);
    convolution c;
    if (!plan_convolution(x, kernel, options, &c)) return NULL;
    if (bias && bias->rank != 1) return pli_graph_fail(g, "the bias must be [outputs]");
    const pli_dtype dtype = promote_values(PLI_VALUES(x, kernel, bias ? bias : x));
    x = pli_cast(x, dtype);
    kernel = pli_cast(kernel, dtype);
    if (graph_failed(g)) return NULL;
    pli_value *sums = (skips_gaps(&c, x, kernel) ? convolve_transposed : convolve)(&c, x, kernel);
    if (!bias) return pli_cast(sums, dtype);
    /* The sum is stored in the order of x, which the next layer's patches will follow too. */
    const bool moves = c.order == SPACE_INNERMOST;
    for (int i = 0; moves && i < c.spatial; i++) bias = pli_unsqueeze(bias, -1);
    pli_value *result = pli_cast(pli_add(moves ? move_axis(sums, -1, 1) : sums, bias), dtype);
    return moves ? move_axis(result, 1, -1) : result;
}
