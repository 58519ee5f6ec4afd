/* Following the axes of a tensor through views. See factors.h. */
#include "passes/factors.h"

#include <string.h>

/* A formula is followed as a tree, so its size needs a limit. */
enum { MOST_FORMULA_OPS = 200 };

factor_set factors_of(const placement *p) {
    factor_set set = 0;
    for (int i = 0; i < p->count; i++) set |= factor_bit(p->order[i]);
    return set;
}

factor_set factors_on_axis(const placement *p, int axis) {
    factor_set set = 0;
    for (int i = 0; i < p->count; i++)
        if (p->axis[p->order[i]] == axis) set |= factor_bit(p->order[i]);
    return set;
}

bool same_placement(const placement *a, const placement *b) {
    bool same = a->node == b->node && a->count == b->count;
    for (int i = 0; same && i < a->count; i++) {
        const int f = a->order[i];
        same = f == b->order[i] && a->axis[f] == b->axis[f] && a->start[f] == b->start[f];
    }
    return same;
}

static void drop_axis(placement *p, int axis) {
    int kept = 0;
    for (int i = 0; i < p->count; i++)
        if (p->axis[p->order[i]] != axis) p->order[kept++] = p->order[i];
    p->count = kept;
}

/* The sort is stable, since factors that share an axis keep their order. */
static void sort_by_axis(placement *p) {
    for (int i = 1; i < p->count; i++)
        for (int j = i; j > 0 && p->axis[p->order[j - 1]] > p->axis[p->order[j]]; j--) {
            const int earlier = p->order[j];
            p->order[j] = p->order[j - 1];
            p->order[j - 1] = earlier;
        }
}

void place_on_axis(placement *p, int axis, int factor, const sym *size) {
    drop_axis(p, axis);
    if (sym_is(size, 1)) return;
    p->order[p->count++] = factor;
    p->axis[factor] = axis;
    p->size[factor] = p->extent[factor] = size;
    p->start[factor] = sym_constant(syms_of(p->node), 0);
    sort_by_axis(p);
}

bool place_own_axes(pli_value *node, placement *p) {
    *p = (placement){.node = node};
    for (int axis = 0; axis < node->rank; axis++) {
        if (sym_is(node->shape[axis], 0)) return false;
        place_on_axis(p, axis, p->count, node->shape[axis]);
    }
    p->rank = p->count;
    return true;
}

/* ---- Views ---- */

bool regroup(placement *p, pli_value *node) {
    sym_pool *syms = syms_of(node);
    placement moved = *p;
    int used = 0;
    for (int axis = 0; axis < node->rank; axis++)
        for (const sym *size = sym_constant(syms, 1); size != node->shape[axis]; used++) {
            if (used == p->count) return false;
            size = sym_mul(syms, size, p->extent[p->order[used]]);
            moved.axis[p->order[used]] = axis;
        }
    moved.node = node;
    if (used == p->count) *p = moved;
    return used == p->count;
}

static bool descend_slice(placement *p) {
    const pli_value *slice = p->node;
    const int axis = (int)slice->attrs[SLICE_AXIS]->constant;
    const sym *extent = slice->args[0]->shape[axis];
    const factor_set sliced = factors_on_axis(p, axis);
    if (__builtin_popcount(sliced) != 1 || !sym_is(slice->attrs[SLICE_STEP], 1) ||
        sym_is(extent, 0) || sym_is(extent, 1))
        return false;
    const int f = __builtin_ctz(sliced);
    p->extent[f] = extent;
    p->start[f] = sym_abbreviate(syms_of(slice),
                                 sym_add(syms_of(slice), p->start[f], slice->attrs[SLICE_START]));
    return true;
}

bool descend_view(placement *p) {
    const pli_value *view = p->node;
    switch (view->op) {
    case OP_reshape: return regroup(p, view->args[0]);
    case OP_permute:
        for (int i = 0; i < p->count; i++)
            p->axis[p->order[i]] = (int)view->attrs[p->axis[p->order[i]]]->constant;
        sort_by_axis(p);
        break;
    case OP_expand:
        for (int axis = 0; axis < view->rank; axis++)
            if (sym_is(view->args[0]->shape[axis], 1)) drop_axis(p, axis);
        break;
    default:
        if (view->op != OP_slice || !descend_slice(p)) return false;
    }
    p->node = view->args[0];
    return true;
}

bool ascend_view(placement *p, pli_value *view) {
    if (view->op != OP_permute) return view->op == OP_reshape && regroup(p, view);
    int moved_to[PLI_MAX_RANK];
    for (int axis = 0; axis < view->rank; axis++) moved_to[view->attrs[axis]->constant] = axis;
    for (int i = 0; i < p->count; i++) p->axis[p->order[i]] = moved_to[p->axis[p->order[i]]];
    sort_by_axis(p);
    p->node = view;
    return true;
}

/* ---- Spread values ---- */

/* The placement's order, followed by the factors that it lacks. */
static void whole_order(const placement *p, int *order) {
    memcpy(order, p->order, sizeof p->order);
    for (int f = 0, count = p->count; f < p->rank; f++)
        if (!(factors_of(p) & factor_bit(f))) order[count++] = f;
}

pli_value *spread_view(placement p) {
    while (descend_view(&p)) continue;
    if (p.count == 0) return reshape_to(p.node, 0, NULL);
    sym_pool *syms = syms_of(p.node);
    const sym *one = sym_constant(syms, 1), *shape[PLI_MAX_RANK];
    int order[PLI_MAX_RANK], places[PLI_MAX_RANK];
    whole_order(&p, order);
    for (int i = 0; i < p.rank; i++) {
        shape[i] = i < p.count ? p.extent[order[i]] : one;
        places[order[i]] = i;
    }
    pli_value *x = pli_permute(reshape_to(p.node, p.rank, shape), p.rank, places);
    for (int i = 0; i < p.count; i++) {
        const int f = p.order[i];
        if (p.size[f] != p.extent[f] || !sym_is(p.start[f], 0))
            x = node_of(OP_slice, PLI_VALUES(x),
                        ATTRS(sym_constant(syms, f), p.start[f], one, p.size[f]));
    }
    return x;
}

pli_value *map_spread(const pli_value *node, pli_value *const *args) {
    int rank;
    const sym *shape[PLI_MAX_RANK];
    pli_value *stretched[3];
    if (!broadcast_shape(node->arg_count, args, &rank, shape)) return NULL;
    for (int i = 0; i < node->arg_count; i++)
        stretched[i] = args[i]->rank ? broadcast_to(args[i], rank, shape) : args[i];
    return node_with_args(node, stretched);
}

static pli_value *spread_within(placement p, int *ops_left) {
    while (descend_view(&p)) continue;
    const pli_value *node = p.node;
    if (node->op == OP_iota && p.count == 1) {
        const int f = p.order[0];
        pli_value *places = iota_along(node->graph, p.rank, f, p.size[f]);
        return sym_is(p.start[f], 0) ? places
                                     : pli_add(places, size_value(node->graph, p.start[f]));
    }
    if (def_of(node)->kind != CLASS_MAP || p.count == 0 || --*ops_left < 0) return spread_view(p);
    pli_value *args[3];
    for (int i = 0; i < node->arg_count; i++) {
        p.node = node->args[i];
        args[i] = p.node->rank ? spread_within(p, ops_left) : p.node;
    }
    return map_spread(node, args);
}

pli_value *spread_formula(placement p) {
    return p.node->rank ? spread_within(p, &(int){MOST_FORMULA_OPS}) : p.node;
}

pli_value *gathered_as(pli_value *x, const placement *p) {
    int order[PLI_MAX_RANK];
    whole_order(p, order);
    return reshape_to(pli_permute(x, p->rank, order), p->node->rank, p->node->shape);
}

factor_set varying_factors(const pli_value *spread) {
    factor_set set = 0;
    for (int f = 0; f < pli_rank(spread); f++)
        if (!sym_is(spread->shape[f], 1)) set |= factor_bit(f);
    return set;
}
