/* Ops with several results. Such a node is a tuple, with no type of its own; result(tuple; i) is
 * the one way to read it. Only the results that are read are computed. */
#include "graph/graph.h"

static bool infer_result(pli_value *node) {
    const pli_value *tuple = node->args[0];
    const sym *which = node->attrs[0];
    if (!sym_is_constant(which) || which->constant < 0 || which->constant >= result_count_of(tuple))
        return graph_reject(node->graph, "%s has no result %s", def_of(tuple)->name,
                            graph_show(node->graph, which));
    return def_of(tuple)->result_type(tuple, (int)which->constant, node);
}

const op_def op_result = {"result", CLASS_KERNEL, .arity = 1, .attr_count = 1,
                          .infer = infer_result};

pli_value *result_of(pli_value *tuple, int which) {
    return tuple ? node_of(OP_result, PLI_VALUES(tuple), ATTRS(sym_constant(syms_of(tuple), which)))
                 : NULL;
}

pli_value *expand_definition(pli_value *node) {
    if (node->op != OP_result || node->args[0]->body) return node;
    pli_value *tuple = node->args[0];
    return pli_cast(reshape_to(def_of(tuple)->define(tuple, (int)node->attrs[0]->constant),
                               node->rank, node->shape),
                    node->dtype);
}
