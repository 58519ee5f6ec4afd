/* Identity ops, which return their first operand and only affect autodiff or the order of work. */
#include "graph/graph.h"

#include <string.h>

static bool infer_marker(pli_value *node) {
    node_copy_type(node, node->args[0]);
    return true;
}

static scalar marker_element(const op_call *call, const int64_t *index) {
    return element_of(&call->args[0], index);
}

static void marker_source(const pli_value *node, const sym *const *index, const sym **source) {
    memcpy(source, index, (size_t)node->rank * sizeof(sym *));
}

static pli_value *marker_gradient(gradient_request *request) {
    return request->operand == 0 ? request->cotangent : NULL;
}

const op_def op_stop_gradient = {"stop_gradient",
                                 CLASS_VIEW,
                                 1,
                                 .infer = infer_marker,
                                 .element = marker_element,
                                 .source_index = marker_source};

/* recompute(y, inputs...) */
const op_def op_recompute = {"recompute",
                             CLASS_VIEW,
                             ANY_COUNT,
                             .infer = infer_marker,
                             .element = marker_element,
                             .source_index = marker_source,
                             .gradient = marker_gradient};

/* barrier(x, after; tag) is an optimisation barrier: nodes built on it are not merged with equal
 * nodes built on x, and are not computed before `after`. */
const op_def op_barrier = {"barrier",
                           CLASS_VIEW,
                           2,
                           1,
                           .infer = infer_marker,
                           .element = marker_element,
                           .source_index = marker_source,
                           .gradient = marker_gradient};

pli_value *barrier_of(pli_value *x, pli_value *after) {
    for (int tag = 0, known = x->graph->node_count;; tag++) {
        pli_value *barrier =
            node_of(OP_barrier, PLI_VALUES(x, after), ATTRS(sym_constant(syms_of(x), tag)));
        if (!barrier || barrier->id >= known) return barrier;
    }
}

pli_value *pli_stop_gradient(pli_value *x) {
    OPERATION(g, "stop_gradient", x);
    return dtype_is_real(x->dtype) && !x->weak ? node_of(OP_stop_gradient, PLI_VALUES(x), 0, NULL)
                                               : x;
}

pli_value *pli_distinct(pli_value *x) {
    OPERATION(g, "distinct", x);
    return barrier_of(x, x);
}

pli_value *pli_recompute(pli_value *y, int count, pli_value *const *inputs) {
    OPERATION(g, "recompute", y);
    if (count < 1 || !inputs) return pli_graph_fail(g, "the block needs one input or more");
    pli_value **args = ARENA_NEW(&g->memory, pli_value *, count + 1);
    if (!args) {
        graph_out_of_memory(g);
        return NULL;
    }
    args[0] = y;
    memcpy(args + 1, inputs, (size_t)count * sizeof(pli_value *));
    return node_of(OP_recompute, count + 1, args, 0, NULL);
}
