/* Pooling, one axis at a time. Going from the last axis to the first finds the extreme that is
 * first in row-major order. */
#include "graph/window.h"

typedef struct {
    int first; /* the first axis that has windows */
    window_axis axes[PLI_MAX_RANK];
} pooling;

static bool plan_pooling(const pli_value *x, int count, pli_value *const *sizes,
                         const pli_window_options *options, pooling *p) {
    pli_graph *g = x->graph;
    pli_window_options o;
    const sym *widths[PLI_MAX_RANK];
    p->first = x->rank;
    if (!read_window_options(g, options, &o) || !sizes_of(g, count, sizes, widths)) return false;
    if (count > x->rank) return graph_reject(g, "%d sizes were given for rank %d", count, x->rank);
    if (o.groups > 1 || o.batch_groups > 1)
        return graph_reject(g, "groups and batch_groups are only for a convolution");
    for (int i = count - 1; i >= 0; i--) {
        if (!graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, widths[i], NULL))
            return graph_reject(g, "a window's size must be 1 or more");
        p->first--;
        if (!lay_windows(g, &o, i, x->shape[p->first], widths[i], &p->axes[p->first])) return false;
    }
    return true;
}

static bool is_unrolled(const window_axis *w) {
    return sym_is_constant(w->size) && w->size->constant <= MAX_UNROLLED_WINDOW;
}

/* ---- Sums ---- */

static pli_value *sum_along(pli_value *x, int axis, const window_axis *w) {
    pli_value *zero = pli_int(pli_graph_of(x), 0);
    if (!is_unrolled(w)) return pli_sum(gather_windows(x, axis, w, zero), -1);
    pli_value *padded = pad_for_windows(x, axis, w, zero),
              *sum = window_elements(padded, axis, w, 0);
    for (int64_t j = 1; j < w->size->constant; j++)
        sum = pli_add(sum, window_elements(padded, axis, w, j));
    return sum;
}

pli_value *pli_sum_pool(pli_value *x, int count, pli_value *const *sizes,
                        const pli_window_options *options) {
    OPERATION(g, "sum_pool", x);
    pooling p;
    if (!plan_pooling(x, count, sizes, options, &p)) return NULL;
    const pli_dtype dtype = dtype_is_real(x->dtype) ? x->dtype : PLI_I64;
    pli_value *sum = widened(pli_cast(x, dtype));
    for (int axis = x->rank - 1; axis >= p.first; axis--) sum = sum_along(sum, axis, &p.axes[axis]);
    return pli_cast(sum, dtype);
}

/* ---- Extremes ---- */

/* The values that compete, and where each came from, if that is wanted. */
typedef struct {
    pli_value *values, *places;
} candidates;

typedef struct {
    bool greatest;
    pli_value *worst, *nowhere; /* the fills of values and places */
} contest;

static pli_value *is_nan(pli_value *x) { return pli_ne(x, x); }

/* All true, and of length 1 on every other axis. Padded with false, it tells x from its padding. */
static pli_value *presence(const pli_value *x, int axis) {
    pli_value *places = iota_along(x->graph, x->rank, axis, x->shape[axis]);
    return pli_ge(places, pli_int(x->graph, 0));
}

static candidates best_of_few(const contest *c, candidates in, int axis, const window_axis *w) {
    pli_value *values = pad_for_windows(in.values, axis, w, c->worst),
              *places = pad_for_windows(in.places, axis, w, c->nowhere),
              *present = w->reads_padding ? pad_for_windows(presence(in.values, axis), axis, w,
                                                            pli_int(in.values->graph, 0))
                                          : NULL;
    candidates best = {window_elements(values, axis, w, 0), window_elements(places, axis, w, 0)};
    pli_value *found = window_elements(present, axis, w, 0);
    for (int64_t j = 1; j < w->size->constant; j++) {
        pli_value *next = window_elements(values, axis, w, j),
                  *wins = pli_or((c->greatest ? pli_gt : pli_lt)(next, best.values),
                                 pli_and(is_nan(next), pli_not(is_nan(best.values))));
        /* An element beats the padding before it, even if it is the worst value there is. */
        if (found) {
            wins = pli_or(wins, pli_not(found));
            found = pli_or(found, window_elements(present, axis, w, j));
        }
        best.values = pli_where(wins, next, best.values);
        if (places) best.places = pli_where(wins, window_elements(places, axis, w, j), best.places);
    }
    return best;
}

/* The best along the last axis, of those that are present. If none is, the last is a fill. */
static candidates best_in_last_axis(const contest *c, candidates in, pli_value *present) {
    if (!in.values) return in;
    pli_graph *g = in.values->graph;
    pli_value *zero = pli_int(g, 0), *size = pli_dim(in.values, -1),
              *order = pli_arange(zero, size),
              *extreme = pli_unsqueeze((c->greatest ? pli_amax : pli_amin)(in.values, -1), -1),
              *wins = pli_and(pli_or(pli_eq(in.values, extreme), is_nan(in.values)), present),
              *first = pli_amin(pli_where(wins, order, pli_sub(size, pli_int(g, 1))), -1),
              *chosen = pli_eq(order, pli_unsqueeze(first, -1));
    return (candidates){pli_cast(pli_sum(pli_where(chosen, in.values, zero), -1), in.values->dtype),
                        in.places ? pli_sum(pli_where(chosen, in.places, zero), -1) : NULL};
}

static candidates best_of_many(const contest *c, candidates in, int axis, const window_axis *w) {
    const candidates windows = {gather_windows(in.values, axis, w, c->worst),
                                gather_windows(in.places, axis, w, c->nowhere)};
    return best_in_last_axis(
        c, windows,
        gather_windows(presence(in.values, axis), axis, w, pli_int(in.values->graph, 0)));
}

/* Each element's row-major position within the last `count` axes. */
static pli_value *places_in(const pli_value *x, int count) {
    const sym *const *plane = x->shape + x->rank - count;
    pli_value *places = iota_of(x->graph, sym_product(syms_of(x), count, plane));
    return broadcast_to(reshape_to(places, count, plane), x->rank, x->shape);
}

static pli_value *worst_value(pli_graph *g, pli_dtype dtype, bool greatest) {
    const scalar worst = reduction_identity(greatest ? OP_amax : OP_amin, dtype);
    return dtype_is_real(dtype) ? pli_float(g, worst.real) : pli_int(g, worst.integer);
}

static pli_value *extreme_pool(const char *name, bool greatest, bool gives_places, pli_value *x,
                               int count, pli_value *const *sizes,
                               const pli_window_options *options) {
    OPERATION(g, name, x);
    pooling p;
    if (!plan_pooling(x, count, sizes, options, &p)) return NULL;
    const contest c = {greatest, worst_value(g, x->dtype, greatest), pli_int(g, -1)};
    candidates best = {widened(x), gives_places ? places_in(x, count) : NULL};
    for (int axis = x->rank - 1; axis >= p.first && !graph_failed(g); axis--)
        best = (is_unrolled(&p.axes[axis]) ? best_of_few : best_of_many)(&c, best, axis,
                                                                         &p.axes[axis]);
    return gives_places ? best.places : pli_cast(best.values, x->dtype);
}

pli_value *pli_max_pool(pli_value *x, int count, pli_value *const *sizes,
                        const pli_window_options *options) {
    return extreme_pool("max_pool", true, false, x, count, sizes, options);
}

pli_value *pli_min_pool(pli_value *x, int count, pli_value *const *sizes,
                        const pli_window_options *options) {
    return extreme_pool("min_pool", false, false, x, count, sizes, options);
}

pli_value *pli_argmax_pool(pli_value *x, int count, pli_value *const *sizes,
                           const pli_window_options *options) {
    return extreme_pool("argmax_pool", true, true, x, count, sizes, options);
}

pli_value *pli_argmin_pool(pli_value *x, int count, pli_value *const *sizes,
                           const pli_window_options *options) {
    return extreme_pool("argmin_pool", false, true, x, count, sizes, options);
}

/* ---- Adaptive pooling ---- */

typedef struct {
    pli_value *indices; /* [windows, longest]; a shorter window repeats its last entry */
    pli_value *present; /* false for those repeats; it broadcasts to the gathered windows */
} adaptive_axis;

static bool check_adaptive(const pli_value *x, int count, pli_value *const *counts) {
    pli_graph *g = x->graph;
    const sym *sizes[PLI_MAX_RANK];
    if (!sizes_of(g, count, counts, sizes) || !require_sizes(g, count, sizes)) return false;
    if (count > x->rank) return graph_reject(g, "%d counts were given for rank %d", count, x->rank);
    for (int i = 0; i < count; i++)
        if (!graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, x->shape[x->rank - count + i],
                           sizes[i]))
            return graph_reject(g, "an axis is empty");
    return true;
}

static adaptive_axis lay_adaptive(pli_value *x, int axis, pli_value *count) {
    pli_graph *g = count->graph;
    pli_value *zero = pli_int(g, 0), *one = pli_int(g, 1), *length = pli_dim(x, axis),
              *divisor = pli_max(count, one), *last = pli_sub(length, one),
              *scaled = pli_mul(pli_unsqueeze(pli_arange(zero, count), 1), length),
              *longest = pli_min(pli_add(pli_floor_div(last, divisor), pli_int(g, 2)), length),
              *entries = pli_add(pli_floor_div(scaled, divisor), pli_arange(zero, longest)),
              *lasts = pli_floor_div(pli_add(scaled, last), divisor);
    adaptive_axis a = {pli_max(pli_min(pli_min(entries, lasts), last), zero),
                       pli_le(entries, lasts)};
    for (int i = axis + 1; i < pli_rank(x); i++) a.present = pli_unsqueeze(a.present, 1);
    return a;
}

static pli_value *adaptive_windows(pli_value *x, int axis, const adaptive_axis *a) {
    return move_axis(pli_gather(x, axis, a->indices), axis + 1, -1);
}

pli_value *pli_adaptive_mean_pool(pli_value *x, int count, pli_value *const *counts) {
    OPERATION(g, "adaptive_mean_pool", x);
    if (!check_adaptive(x, count, counts)) return NULL;
    const pli_dtype dtype = dtype_is_real(x->dtype) ? x->dtype : PLI_F32;
    pli_value *mean = widened(pli_cast(x, dtype));
    for (int axis = x->rank - 1; count-- > 0; axis--) {
        const adaptive_axis a = lay_adaptive(mean, axis, counts[count]);
        pli_value *terms = pli_where(a.present, adaptive_windows(mean, axis, &a), pli_int(g, 0));
        mean = pli_div(pli_sum(terms, -1), pli_sum(a.present, -1));
    }
    return pli_cast(mean, dtype);
}

pli_value *pli_adaptive_argmax_pool(pli_value *x, int count, pli_value *const *counts) {
    OPERATION(g, "adaptive_argmax_pool", x);
    if (!check_adaptive(x, count, counts)) return NULL;
    candidates best = {widened(x), places_in(x, count)};
    for (int axis = x->rank - 1; count-- > 0; axis--) {
        const adaptive_axis a = lay_adaptive(best.values, axis, counts[count]);
        const candidates windows = {adaptive_windows(best.values, axis, &a),
                                    adaptive_windows(best.places, axis, &a)};
        best = best_in_last_axis(&(contest){.greatest = true}, windows, a.present);
    }
    return best.places;
}
