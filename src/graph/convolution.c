/* Convolution: its checks, its layout, and the transposed form. */
#include "graph/patches.h"

static layout layout_of(const pli_value *x) {
    const int last = x->rank - 1;
    return stored_axis(x, last) == last ? CHANNELS_INNERMOST
           : stored_axis(x, 0) == last  ? BATCH_INNERMOST
                                        : SPACE_INNERMOST;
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
    }
    pli_value *zero = pli_cast(pli_int(g, 0), x->dtype == PLI_F64 ? PLI_F64 : PLI_F32),
              *result = pli_distinct(broadcast_to(zero, x->rank, shape)),
              *image = convolve_in_plain_ops(&forward, result, reversed_kernel(c, kernel)),
              *gradient = NULL;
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
