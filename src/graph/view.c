/* Views that rearrange or broadcast their operand's elements: reshape, permute and expand. */
#include "graph/graph.h"

#include <string.h>

static bool take_shape_from_attrs(pli_value *node) {
    node->dtype = node->args[0]->dtype;
    node->rank = node->attr_count;
    for (int axis = 0; axis < node->rank; axis++) node->shape[axis] = node->attrs[axis];
    return require_sizes(node->graph, node->rank, node->shape);
}

static bool has_shape(const pli_value *x, int rank, const sym *const *shape) {
    return x->rank == rank &&
           (rank == 0 || memcmp(x->shape, shape, (size_t)rank * sizeof(sym *)) == 0);
}

static bool check_rank(pli_graph *graph, int rank) {
    if (rank <= PLI_MAX_RANK) return true;
    graph_reject(graph, "rank %d is above the limit of %d", rank, PLI_MAX_RANK);
    return false;
}

/* ---- reshape(x; sizes...) ---- */

static bool infer_reshape(pli_value *node) {
    return take_shape_from_attrs(node) && graph_unify(node->graph, count_of(node->args[0]),
                                                      count_of(node), "the numbers of elements");
}

static scalar reshape_element(const op_call *call, const int64_t *index) {
    return scalar_load(call->args[0].data, call->node->dtype, flat_index(call->result, index));
}

/* The axes are split into groups whose sizes have equal products on both sides, and each group is
 * unflattened separately, from the last. That keeps symbolic sizes out of most divisions. */
static void reshape_source(const pli_value *node, const sym *const *index, const sym **source) {
    sym_pool *syms = syms_of(node);
    const pli_value *x = node->args[0];
    const sym *one = sym_constant(syms, 1);
    for (int ours = node->rank, theirs = x->rank; theirs > 0;) {
        int end = theirs--;
        const sym *flat = sym_constant(syms, 0), *our_count = one, *their_count = x->shape[theirs];
        while ((our_count != their_count || sym_is(our_count, 0)) && ours + theirs > 0) {
            if (ours > 0 && (theirs == 0 || sym_exact_quotient(syms, their_count, our_count))) {
                flat = sym_add(syms, flat, sym_mul(syms, index[--ours], our_count));
                our_count = sym_mul(syms, our_count, node->shape[ours]);
            } else {
                their_count = sym_mul(syms, their_count, x->shape[--theirs]);
            }
        }
        flat = sym_recombine(syms, flat);
        for (int axis = end - 1; axis > theirs; axis--) {
            source[axis] = sym_mod(syms, flat, x->shape[axis]);
            flat = sym_floor_div(syms, flat, x->shape[axis]);
        }
        source[theirs] = flat;
    }
}

static pli_value *reshape_gradient(gradient_request *request) {
    const pli_value *x = request->node->args[0];
    return reshape_to(request->cotangent, x->rank, x->shape);
}

const op_def op_reshape = {"reshape",
                           CLASS_VIEW,
                           1,
                           ANY_COUNT,
                           .infer = infer_reshape,
                           .element = reshape_element,
                           .source_index = reshape_source,
                           .gradient = reshape_gradient};

pli_value *reshape_to(pli_value *x, int rank, const sym *const *shape) {
    return x && has_shape(x, rank, shape) ? x : node_of(OP_reshape, PLI_VALUES(x), rank, shape);
}

/* Replaces a -1 among `sizes` by what is left of `count`. */
static bool fill_in_size(pli_graph *g, const sym *count, int rank, const sym **sizes) {
    sym_pool *syms = &g->syms;
    int open = -1;
    const sym *others = sym_constant(syms, 1);
    for (int axis = 0; axis < rank; axis++) {
        if (!sym_is(sizes[axis], -1))
            others = sym_mul(syms, others, sizes[axis]);
        else if (open >= 0)
            return graph_reject(g, "only one size may be -1");
        else
            open = axis;
    }
    if (open < 0) return true;
    sizes[open] = sym_exact_quotient(syms, count, others);
    if (sizes[open]) return true;
    if (!graph_require(g, count, RELATION_MULTIPLE, others, NULL))
        return graph_reject(g, "%s does not divide by %s", graph_show(g, count),
                            graph_show(g, others));
    sizes[open] = sym_floor_div(syms, count, others);
    return true;
}

/* Replaces the axes from `first` up to `end` by `count` others. */
static pli_value *replace_axes(pli_value *x, int first, int end, int count, const sym **sizes) {
    pli_graph *g = x->graph;
    const sym *shape[PLI_MAX_RANK];
    int rank = x->rank - (end - first) + count;
    if (!check_rank(g, rank) ||
        !fill_in_size(g, sym_product(&g->syms, end - first, x->shape + first), count, sizes))
        return NULL;
    for (int axis = 0; axis < rank; axis++)
        shape[axis] = axis < first           ? x->shape[axis]
                      : axis < first + count ? sizes[axis - first]
                                             : x->shape[axis - first - count + end];
    return reshape_to(x, rank, shape);
}

pli_value *pli_reshape(pli_value *x, int rank, pli_value *const *sizes) {
    OPERATION(g, "reshape", x);
    const sym *shape[PLI_MAX_RANK];
    return sizes_of(g, rank, sizes, shape) ? replace_axes(x, 0, x->rank, rank, shape) : NULL;
}

pli_value *pli_unflatten(pli_value *x, int axis, int count, pli_value *const *sizes) {
    OPERATION(g, "unflatten", x);
    const sym *shape[PLI_MAX_RANK];
    return resolve_axis(g, x->rank, &axis) && sizes_of(g, count, sizes, shape)
               ? replace_axes(x, axis, axis + 1, count, shape)
               : NULL;
}

pli_value *pli_flatten(pli_value *x, int first, int last) {
    OPERATION(g, "flatten", x);
    if (!resolve_axis(g, x->rank, &first) || !resolve_axis(g, x->rank, &last)) return NULL;
    if (first > last) return pli_graph_fail(g, "axis %d comes after axis %d", first, last);
    return replace_axes(x, first, last + 1, ATTRS(sym_constant(&g->syms, -1)));
}

pli_value *pli_unsqueeze(pli_value *x, int axis) {
    OPERATION(g, "unsqueeze", x);
    return resolve_axis(g, x->rank + 1, &axis)
               ? replace_axes(x, axis, axis, ATTRS(sym_constant(&g->syms, 1)))
               : NULL;
}

pli_value *pli_squeeze(pli_value *x, int axis) {
    OPERATION(g, "squeeze", x);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    if (!graph_require(g, x->shape[axis], RELATION_EQ, sym_constant(&g->syms, 1), NULL))
        return pli_graph_fail(g, "axis %d does not have size 1", axis);
    return replace_axes(x, axis, axis + 1, 0, NULL);
}

/* ---- permute(x; axes...) ---- */

static bool infer_permute(pli_value *node) {
    const pli_value *x = node->args[0];
    node_copy_type(node, x);
    if (node->attr_count != x->rank)
        return graph_reject(node->graph, "%d axes were given for rank %d", node->attr_count,
                            x->rank);
    for (int i = 0, used = 0; i < x->rank; i++) {
        int axis = axis_attr(node, i, x->rank);
        if (axis < 0) return false;
        if (used >> axis & 1) return graph_reject(node->graph, "axis %d is given twice", axis);
        used |= 1 << axis;
        node->shape[i] = x->shape[axis];
    }
    return true;
}

static scalar permute_element(const op_call *call, const int64_t *index) {
    int64_t source[PLI_MAX_RANK];
    for (int i = 0; i < call->node->rank; i++) source[call->attrs[i]] = index[i];
    return element_of(&call->args[0], source);
}

static void permute_source(const pli_value *node, const sym *const *index, const sym **source) {
    for (int i = 0; i < node->rank; i++) source[node->attrs[i]->constant] = index[i];
}

static pli_value *permute_gradient(gradient_request *request) {
    int axes[PLI_MAX_RANK];
    for (int i = 0; i < request->node->rank; i++) axes[request->node->attrs[i]->constant] = i;
    return pli_permute(request->cotangent, request->node->rank, axes);
}

const op_def op_permute = {"permute",
                           CLASS_VIEW,
                           1,
                           ANY_COUNT,
                           .infer = infer_permute,
                           .element = permute_element,
                           .source_index = permute_source,
                           .gradient = permute_gradient};

pli_value *pli_permute(pli_value *x, int rank, const int *axes) {
    OPERATION(g, "permute", x);
    if (rank != x->rank || (rank && !axes))
        return pli_graph_fail(g, "%d axes were given for rank %d", axes ? rank : 0, x->rank);
    const sym *attrs[PLI_MAX_RANK];
    bool moves = false;
    for (int i = 0; i < rank; i++) {
        int axis = axes[i];
        if (!resolve_axis(g, rank, &axis)) return NULL;
        attrs[i] = sym_constant(&g->syms, axis);
        moves |= axis != i;
    }
    return moves ? node_of(OP_permute, PLI_VALUES(x), rank, attrs) : x;
}

pli_value *pli_transpose(pli_value *x, int axis, int other_axis) {
    OPERATION(g, "transpose", x);
    if (!resolve_axis(g, x->rank, &axis) || !resolve_axis(g, x->rank, &other_axis)) return NULL;
    int axes[PLI_MAX_RANK];
    for (int i = 0; i < x->rank; i++) axes[i] = i == axis ? other_axis : i == other_axis ? axis : i;
    return pli_permute(x, x->rank, axes);
}

/* ---- expand(x; sizes...), of the same rank ---- */

static bool infer_expand(pli_value *node) {
    const pli_value *x = node->args[0];
    if (node->attr_count != x->rank)
        return graph_reject(node->graph, "%d sizes were given for rank %d", node->attr_count,
                            x->rank);
    for (int axis = 0; axis < x->rank; axis++)
        if (!sym_is(x->shape[axis], 1) &&
            !graph_unify(node->graph, x->shape[axis], node->attrs[axis], "sizes"))
            return false;
    return take_shape_from_attrs(node);
}

static scalar expand_element(const op_call *call, const int64_t *index) {
    int64_t source[PLI_MAX_RANK];
    for (int i = 0; i < call->node->rank; i++)
        source[i] = call->args[0].shape[i] == 1 ? 0 : index[i];
    return element_of(&call->args[0], source);
}

static void expand_source(const pli_value *node, const sym *const *index, const sym **source) {
    for (int i = 0; i < node->rank; i++)
        source[i] = sym_is(node->args[0]->shape[i], 1) ? sym_constant(syms_of(node), 0) : index[i];
}

/* Neighbouring broadcast axes are summed as one, which leaves one reduction to fuse. */
static pli_value *expand_gradient(gradient_request *request) {
    const pli_value *x = request->node->args[0];
    pli_value *sum = request->cotangent;
    for (int last = x->rank - 1; last >= 0; last--) {
        if (!sym_is(x->shape[last], 1) || sym_is(request->node->shape[last], 1)) continue;
        int first = last;
        while (first > 0 && sym_is(x->shape[first - 1], 1)) first--;
        sum = pli_sum(pli_flatten(sum, first, last), first);
        last = first;
    }
    /* Sizes may be equal only by an entry check, and a reshape between those costs divisions. */
    const sym *kept[PLI_MAX_RANK];
    for (int axis = 0; axis < x->rank; axis++)
        kept[axis] = (sym_is(x->shape[axis], 1) ? x : request->cotangent)->shape[axis];
    return broadcast_to(reshape_to(sum, x->rank, kept), x->rank, x->shape);
}

const op_def op_expand = {"expand",
                          CLASS_VIEW,
                          1,
                          ANY_COUNT,
                          .infer = infer_expand,
                          .element = expand_element,
                          .source_index = expand_source,
                          .gradient = expand_gradient};

pli_value *broadcast_to(pli_value *x, int rank, const sym *const *shape) {
    if (x && x->rank > rank)
        return pli_graph_fail(x->graph, "rank %d does not broadcast to rank %d", x->rank, rank);
    if (!x) return NULL;
    const sym *padded[PLI_MAX_RANK];
    for (int axis = 0, added = rank - x->rank; axis < rank; axis++)
        padded[axis] = axis < added ? sym_constant(syms_of(x), 1) : x->shape[axis - added];
    x = reshape_to(x, rank, padded);
    return x && has_shape(x, rank, shape) ? x : node_of(OP_expand, PLI_VALUES(x), rank, shape);
}

bool broadcast_shapes(pli_graph *graph, int *rank, const sym **shape, int other_rank,
                      const sym *const *other) {
    for (; *rank < other_rank; ++*rank) {
        memmove(shape + 1, shape, (size_t)*rank * sizeof(sym *));
        shape[0] = sym_constant(&graph->syms, 1);
    }
    for (int i = 0; i < other_rank; i++) {
        const sym **size = &shape[*rank - other_rank + i];
        if (sym_is(other[i], 1)) continue;
        *size = sym_is(*size, 1) ? other[i] : graph_unify(graph, *size, other[i], "sizes");
        if (!*size) return false;
    }
    return true;
}

bool broadcast_shape(int count, pli_value *const *values, int *rank, const sym **shape) {
    *rank = 0;
    for (int i = 0; i < count; i++)
        if (!values[i] ||
            !broadcast_shapes(values[i]->graph, rank, shape, values[i]->rank, values[i]->shape))
            return false;
    return true;
}

pli_value *pli_expand(pli_value *x, int rank, pli_value *const *sizes) {
    OPERATION(g, "expand", x);
    const sym *shape[PLI_MAX_RANK];
    return sizes_of(g, rank, sizes, shape) ? broadcast_to(x, rank, shape) : NULL;
}
