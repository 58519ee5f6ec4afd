/* The view slice(x; axis, start, step, length), and Python's rules for the bounds of a slice. */
#include "graph/graph.h"

#include <string.h>

static bool infer_slice(pli_value *node) {
    pli_graph *g = node->graph;
    sym_pool *syms = &g->syms;
    node_copy_type(node, node->args[0]);
    int axis = axis_attr(node, SLICE_AXIS, node->rank);
    const sym *start = node->attrs[SLICE_START], *step = node->attrs[SLICE_STEP],
              *length = node->attrs[SLICE_LENGTH];
    if (axis < 0 || !require_sizes(g, 1, &length)) return false;
    if (!sym_is_constant(step) || step->constant == 0)
        return graph_reject(g, "the step must be a constant other than 0");
    const sym *size = node->shape[axis],
              *last = sym_add(syms, start, sym_mul(syms, step, sym_plus(syms, length, -1)));
    const sym *low = step->constant > 0 ? start : last,
              *end = sym_plus(syms, step->constant > 0 ? last : start, 1);
    node->shape[axis] = length;
    return (graph_require(g, sym_constant(syms, 0), RELATION_LE, low, length) &&
            graph_require(g, end, RELATION_LE, size, length)) ||
           graph_reject(g, "[%s, %s) is outside an axis of size %s", graph_show(g, low),
                        graph_show(g, end), graph_show(g, size));
}

static scalar slice_element(const op_call *call, const int64_t *index) {
    int64_t source[PLI_MAX_RANK], axis = call->attrs[SLICE_AXIS];
    memcpy(source, index, sizeof source);
    source[axis] = call->attrs[SLICE_START] + call->attrs[SLICE_STEP] * index[axis];
    return element_of(&call->args[0], source);
}

static void slice_source(const pli_value *node, const sym *const *index, const sym **source) {
    int64_t axis = node->attrs[SLICE_AXIS]->constant;
    memcpy(source, index, (size_t)node->rank * sizeof(sym *));
    source[axis] = sym_add(syms_of(node), node->attrs[SLICE_START],
                           sym_mul(syms_of(node), node->attrs[SLICE_STEP], index[axis]));
}

static pli_value *slice_gradient(gradient_request *request) {
    const pli_value *node = request->node;
    pli_value *x = node->args[0], *sum = request->sum;
    pli_graph *g = x->graph;
    int axis = (int)node->attrs[SLICE_AXIS]->constant;
    if (sym_is(node->attrs[SLICE_STEP], -1) && node->shape[axis] == x->shape[axis])
        return pli_slice(request->cotangent, axis, NULL, NULL, -1);
    pli_value *positions = iota_of(g, node->shape[axis]);
    if (!sym_is(node->attrs[SLICE_STEP], 1))
        positions = pli_mul(positions, size_value(g, node->attrs[SLICE_STEP]));
    request->sum = NULL;
    return pli_index_add(sum ? sum : zeros_like(x), axis,
                         pli_add(positions, size_value(g, node->attrs[SLICE_START])),
                         request->cotangent);
}

const op_def op_slice = {"slice",
                         CLASS_VIEW,
                         1,
                         SLICE_ATTRS,
                         .infer = infer_slice,
                         .element = slice_element,
                         .source_index = slice_source,
                         .gradient = slice_gradient};

static pli_value *slice_of(pli_value *x, int axis, const sym *start, int64_t step,
                           const sym *length) {
    if (step == 1 && sym_is(start, 0) && length == x->shape[axis]) return x;
    return node_of(
        OP_slice, PLI_VALUES(x),
        ATTRS(sym_constant(syms_of(x), axis), start, sym_constant(syms_of(x), step), length));
}

pli_value *pli_narrow(pli_value *x, int axis, pli_value *start, pli_value *length) {
    OPERATION(g, "narrow", x, start, length);
    const sym *first = size_of(g, start, "start"), *count = size_of(g, length, "length");
    return first && count && resolve_axis(g, x->rank, &axis) ? slice_of(x, axis, first, 1, count)
                                                             : NULL;
}

/* Resolves a bound as Python does: a negative one counts from the end, and a huge one means the
 * end. */
static const sym *slice_bound(pli_graph *g, const pli_value *bound, const sym *size,
                              const sym *omitted) {
    const int64_t beyond_any_axis = (int64_t)1 << 62;
    sym_pool *syms = &g->syms;
    const sym *value = bound ? size_of(g, bound, "a bound") : omitted;
    if (!bound || !value) return value;
    if (value->min >= beyond_any_axis) return size;
    if (value->max <= -beyond_any_axis) return sym_constant(syms, -1);
    return sym_add(syms, value, sym_mul(syms, size, sym_lt(syms, value, sym_constant(syms, 0))));
}

/* A step this long selects at most one element, and would overflow in an address. */
static const int64_t LONGEST_STEP = (int64_t)1 << 44;

pli_value *pli_slice(pli_value *x, int axis, pli_value *start, pli_value *stop, int64_t step) {
    OPERATION(g, "slice", x);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    if (step == 0) return pli_graph_fail(g, "the step cannot be 0");
    sym_pool *syms = &g->syms;
    const sym *size = x->shape[axis], *zero = sym_constant(syms, 0),
              *before = sym_constant(syms, -1), *last = sym_plus(syms, size, -1);
    const sym *first = slice_bound(g, start, size, step > 0 ? zero : last),
              *end = slice_bound(g, stop, size, step > 0 ? size : before);
    if (!first || !end) return NULL;
    /* Each bound is clamped on one side only: past the other, the slice is empty anyway. */
    first = step > 0 ? sym_max(syms, first, zero) : sym_min(syms, first, last);
    const sym *span = step > 0 ? sym_sub(syms, sym_min(syms, end, size), first)
                               : sym_sub(syms, first, sym_max(syms, end, before));
    if (step >= LONGEST_STEP || step <= -LONGEST_STEP)
        return slice_of(x, axis, first, 1,
                        sym_max(syms, sym_min(syms, span, sym_constant(syms, 1)), zero));
    const sym *last_index =
        sym_floor_div(syms, sym_plus(syms, span, -1), sym_constant(syms, step > 0 ? step : -step));
    return slice_of(x, axis, first, step,
                    sym_abbreviate(syms, sym_max(syms, sym_plus(syms, last_index, 1), zero)));
}
