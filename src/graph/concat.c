/* The concat op, and padding, which is built on it. */
#include "graph/graph.h"

#include <string.h>

static bool infer_concat(pli_value *node) {
    pli_graph *g = node->graph;
    node_copy_type(node, node->args[0]);
    int axis = axis_attr(node, 0, node->rank);
    for (int i = 1; axis >= 0 && i < node->arg_count; i++) {
        const pli_value *part = node->args[i];
        if (part->dtype != node->dtype || part->rank != node->rank)
            return graph_reject(g, "the parts must have one dtype and rank");
        for (int a = 0; a < node->rank; a++) {
            node->shape[a] = a == axis ? sym_add(&g->syms, node->shape[a], part->shape[a])
                                       : graph_unify(g, node->shape[a], part->shape[a], "sizes");
            if (!node->shape[a]) return false;
        }
    }
    return axis >= 0;
}

static scalar concat_element(const op_call *call, const int64_t *index) {
    int64_t source[PLI_MAX_RANK], axis = call->attrs[0];
    memcpy(source, index, sizeof source);
    const pli_tensor *part = call->args;
    for (; source[axis] >= part->shape[axis]; part++) source[axis] -= part->shape[axis];
    return element_of(part, source);
}

static pli_value *concat_gradient(gradient_request *request) {
    const pli_value *node = request->node;
    pli_graph *g = node->graph;
    int axis = (int)node->attrs[0]->constant;
    const sym *start = request->parts_passed ? request->length_passed : sym_constant(&g->syms, 0);
    for (; request->parts_passed < request->operand; request->parts_passed++)
        start = sym_add(&g->syms, start, node->args[request->parts_passed]->shape[axis]);
    request->length_passed = start;
    return pli_narrow(request->cotangent, axis, size_value(g, start),
                      size_value(g, node->args[request->operand]->shape[axis]));
}

const op_def op_concat = {"concat",
                          CLASS_KERNEL,
                          ANY_COUNT,
                          1,
                          .infer = infer_concat,
                          .element = concat_element,
                          .gradient = concat_gradient};

/* If the sum of the sizes is long, it is abbreviated by taking a full-length slice of the
 * result. */
static pli_value *join_group(pli_graph *g, int axis, int count, pli_value *const *parts) {
    pli_value *whole = node_of(OP_concat, count, parts, ATTRS(sym_constant(&g->syms, axis)));
    if (!whole || !sym_is_long(whole->shape[axis])) return whole;
    return pli_narrow(whole, axis, pli_int(g, 0),
                      size_value(g, sym_abbreviate(&g->syms, whole->shape[axis])));
}

/* How many parts (at least two) can be joined before the sum of their sizes gets too long. */
static int group_size(pli_graph *g, int axis, int count, pli_value *const *parts) {
    const sym *sum = sym_constant(&g->syms, 0);
    for (int i = 0; i < count; i++) {
        if (!parts[i] || axis >= parts[i]->rank) break;
        if (i >= 2 && sym_is_long(sum)) return i;
        sum = sym_add(&g->syms, sum, parts[i]->shape[axis]);
    }
    return count;
}

static pli_value *join(pli_graph *g, int axis, int count, pli_value *const *parts) {
    if (!resolve_axis(g, parts[0]->rank, &axis)) return NULL;
    if (count == 1) return parts[0];
    pli_value **args = ARENA_NEW(&g->memory, pli_value *, count);
    if (!args) {
        graph_out_of_memory(g);
        return NULL;
    }
    pli_dtype dtype = promote_values(count, parts);
    for (int i = 0; i < count; i++) args[i] = pli_cast(parts[i], dtype);
    while (count > 1) {
        int groups = 0;
        for (int at = 0, size; at < count; at += size) {
            size = group_size(g, axis, count - at, args + at);
            args[groups++] = size == 1 ? args[at] : join_group(g, axis, size, args + at);
            if (!args[groups - 1]) return NULL;
        }
        count = groups;
    }
    return args[0];
}

pli_value *pli_concat(int axis, int count, pli_value *const *parts) {
    pli_graph *g = operation_begin("concat", count, parts);
    pli_value *result = g ? join(g, axis, count, parts) : NULL;
    operation_end(&g);
    return result;
}

static pli_value *margin(pli_value *x, int axis, pli_value *width, pli_value *fill) {
    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, x->shape, sizeof shape);
    shape[axis] = size_of(x->graph, width, "the width of a margin");
    return shape[axis] ? broadcast_to(pli_cast(fill, x->dtype), x->rank, shape) : NULL;
}

pli_value *pli_pad(pli_value *x, int axis, pli_value *before, pli_value *after, pli_value *fill) {
    OPERATION(g, "pad", x, before, after, fill);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    pli_value *front = margin(x, axis, before, fill);
    return pli_concat(axis, PLI_VALUES(front, x, margin(x, axis, after, fill)));
}
