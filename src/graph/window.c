/* Sliding windows and the padding that they read. See window.h. */
#include "graph/window.h"

#include "base/options.h"

#include <string.h>

pli_value *move_axis(pli_value *x, int from, int to) {
    if (!x) return NULL;
    int axes[PLI_MAX_RANK];
    from = (from + x->rank) % x->rank;
    to = (to + x->rank) % x->rank;
    for (int i = 0, next = 0; i < x->rank; i++) {
        next += next == from;
        axes[i] = i == to ? from : next++;
    }
    return pli_permute(x, x->rank, axes);
}

/* ---- Padding ---- */

static const sym *at_least_zero(sym_pool *syms, const sym *x) {
    return sym_max(syms, x, sym_constant(syms, 0));
}

/* From the first of `count` entries that are `step` apart to the end of the last. */
static const sym *dilated_length(sym_pool *syms, const sym *count, int64_t step) {
    return at_least_zero(syms, sym_plus(syms, sym_times(syms, sym_plus(syms, count, -1), step), 1));
}

static pli_value *filled(pli_value *x, int axis, const sym *length, pli_value *fill) {
    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[axis] = length;
    return broadcast_to(pli_cast(fill, x->dtype), x->rank, shape);
}

/* Puts `step` - 1 entries of `fill` after each entry. */
static pli_value *dilated(pli_value *x, int axis, int64_t step, pli_value *fill) {
    if (step == 1) return x;
    pli_value *column = pli_unsqueeze(x, axis + 1);
    if (!column) return NULL;
    pli_value *gaps = filled(column, axis + 1, sym_constant(syms_of(x), step - 1), fill);
    return pli_flatten(pli_concat(axis + 1, PLI_VALUES(column, gaps)), axis, axis + 1);
}

/* Exactly `length` entries, of which entry i is entry i - before of x, or else `fill`. */
static pli_value *shifted(pli_value *x, int axis, const sym *before, const sym *length,
                          pli_value *fill) {
    if (!x) return NULL;
    pli_graph *g = x->graph;
    sym_pool *syms = &g->syms;
    const sym *front = sym_min(syms, at_least_zero(syms, before), length),
              *cropped = at_least_zero(syms, sym_times(syms, before, -1)),
              *kept = sym_min(syms, at_least_zero(syms, sym_sub(syms, x->shape[axis], cropped)),
                              sym_sub(syms, length, front)),
              *back = sym_sub(syms, sym_sub(syms, length, front), kept);
    pli_value *parts[3];
    int count = 0;
    if (!sym_is(front, 0)) parts[count++] = filled(x, axis, front, fill);
    parts[count++] = pli_narrow(x, axis, size_value(g, cropped), size_value(g, kept));
    if (!sym_is(back, 0)) parts[count++] = filled(x, axis, back, fill);
    if (graph_failed(g)) return NULL;
    /* pli_concat might abbreviate the length, which would hide it from later proofs. */
    return count == 1 ? parts[0]
                      : node_of(OP_concat, count, parts, ATTRS(sym_constant(syms, axis)));
}

static bool check_step(pli_graph *g, int64_t step, const char *name) {
    return (step >= 1 && step < INT32_MAX) || graph_reject(g, "%s must be from 1 to %d, not %lld",
                                                           name, INT32_MAX - 1, (long long)step);
}

pli_value *pli_pad_dilated(pli_value *x, int axis, pli_value *before, pli_value *after,
                           int64_t dilation, pli_value *fill) {
    OPERATION(g, "pad_dilated", x, before, after, fill);
    sym_pool *syms = &g->syms;
    const sym *front = size_of(g, before, "a margin"), *back = size_of(g, after, "a margin");
    if (!front || !back || !resolve_axis(g, x->rank, &axis) ||
        !check_step(g, dilation, "the dilation"))
        return NULL;
    if (fill->rank) return pli_graph_fail(g, "the fill must be a scalar");
    const sym *length =
        sym_abbreviate(syms, sym_add(syms, sym_add(syms, front, back),
                                     dilated_length(syms, x->shape[axis], dilation)));
    return require_sizes(g, 1, &length)
               ? shifted(dilated(x, axis, dilation, fill), axis, front, length, fill)
               : NULL;
}

/* ---- Windows ---- */

bool read_window_options(pli_graph *g, const pli_window_options *given, pli_window_options *o) {
    if (options_read(o, sizeof *o, given, "pli_window_options") != PLI_OK)
        return graph_reject(g, "%s", pli_last_error());
    if (o->groups == 0) o->groups = 1;
    if (o->batch_groups == 0) o->batch_groups = 1;
    return check_step(g, o->groups, "groups") && check_step(g, o->batch_groups, "batch_groups");
}

static const sym *margin(pli_graph *g, pli_value *const *margins, int index) {
    return margins ? size_of(g, margins[index], "padding") : sym_constant(&g->syms, 0);
}

bool lay_windows(pli_graph *g, const pli_window_options *o, int index, const sym *length,
                 const sym *size, window_axis *w) {
    sym_pool *syms = &g->syms;
    *w = (window_axis){.size = size,
                       .stride = o->strides ? o->strides[index] : 1,
                       .dilation = o->dilations ? o->dilations[index] : 1,
                       .input_dilation = o->input_dilations ? o->input_dilations[index] : 1,
                       .before = margin(g, o->padding_before, index)};
    const sym *after = margin(g, o->padding_after, index);
    if (!w->before || !after || !check_step(g, w->stride, "a stride") ||
        !check_step(g, w->dilation, "a dilation") ||
        !check_step(g, w->input_dilation, "an input dilation"))
        return false;
    w->reads_padding = w->input_dilation > 1 || !sym_is(w->before, 0) || after->max > 0;
    const sym *padded = sym_add(syms, sym_add(syms, w->before, after),
                                dilated_length(syms, length, w->input_dilation)),
              *room = sym_sub(syms, padded, dilated_length(syms, size, w->dilation)),
              *last = sym_floor_div(syms, room, sym_constant(syms, w->stride));
    w->count = sym_abbreviate(syms, at_least_zero(syms, sym_plus(syms, last, 1)));
    return !graph_failed(g);
}

/* One more than the greatest of window_indices. */
static const sym *reach_of(sym_pool *syms, const window_axis *w) {
    const sym *last = sym_add(syms, sym_times(syms, sym_plus(syms, w->count, -1), w->stride),
                              sym_times(syms, sym_plus(syms, w->size, -1), w->dilation));
    return at_least_zero(syms, sym_plus(syms, last, 1));
}

pli_value *pad_for_gather(pli_value *x, int axis, const window_axis *w, pli_value *fill) {
    if (!x) return NULL;
    const sym *reach = reach_of(syms_of(x), w);
    if (!w->reads_padding && sym_prove_le(syms_of(x), reach, x->shape[axis]) == PLI_YES)
        return pli_narrow(x, axis, pli_int(x->graph, 0), size_value(x->graph, reach));
    return shifted(dilated(x, axis, w->input_dilation, fill), axis, w->before, reach, fill);
}

pli_value *pad_for_windows(pli_value *x, int axis, const window_axis *w, pli_value *fill) {
    return w->reads_padding ? pad_for_gather(x, axis, w, fill) : x;
}

pli_value *window_elements(pli_value *padded, int axis, const window_axis *w, int64_t j) {
    if (!padded) return NULL;
    sym_pool *syms = syms_of(padded);
    return node_of(OP_slice, PLI_VALUES(padded),
                   ATTRS(sym_constant(syms, axis), sym_constant(syms, j * w->dilation),
                         sym_constant(syms, w->stride), w->count));
}

pli_value *window_indices(pli_graph *g, const window_axis *w, int rank, int count_axis,
                          int size_axis) {
    return pli_add(pli_mul(iota_along(g, rank, count_axis, w->count), pli_int(g, w->stride)),
                   pli_mul(iota_along(g, rank, size_axis, w->size), pli_int(g, w->dilation)));
}

pli_value *gather_windows(pli_value *x, int axis, const window_axis *w, pli_value *fill) {
    x = pad_for_gather(x, axis, w, fill);
    if (!x) return NULL;
    pli_graph *g = x->graph;
    if (x->rank == PLI_MAX_RANK)
        return pli_graph_fail(g, "rank %d is above the limit of %d", x->rank + 1, PLI_MAX_RANK);
    pli_value *indices[PLI_MAX_RANK];
    for (int i = 0; i < x->rank; i++)
        indices[i] = i == axis ? window_indices(g, w, x->rank + 1, axis, x->rank)
                               : iota_along(g, x->rank + 1, i, x->shape[i]);
    return pli_gather_nd(x, x->rank, indices);
}

pli_value *pli_windows(pli_value *x, int axis, pli_value *size, int64_t stride, int64_t dilation) {
    OPERATION(g, "windows", x, size);
    const pli_window_options o = {.strides = &stride, .dilations = &dilation};
    const sym *width = size_of(g, size, "the size");
    window_axis w;
    return width && require_sizes(g, 1, &width) && resolve_axis(g, x->rank, &axis) &&
                   lay_windows(g, &o, 0, x->shape[axis], width, &w)
               ? gather_windows(x, axis, &w, pli_int(g, 0))
               : NULL;
}
