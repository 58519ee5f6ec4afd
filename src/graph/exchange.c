/* The exchange op, which lends values to the host in the middle of a call. Result i is operand i,
 * with whatever changes the host has made to it. */
#include "graph/graph.h"

static bool infer_exchange(pli_value *node) {
    node->dtype = node->args[0]->dtype;
    return true;
}

static bool exchange_result_type(const pli_value *tuple, int which, pli_value *result) {
    node_copy_type(result, tuple->args[which]);
    return true;
}

static pli_value *define_exchange(pli_value *tuple, int which) { return tuple->args[which]; }

const op_def op_exchange = {"exchange",
                            CLASS_KERNEL,
                            ANY_COUNT,
                            .infer = infer_exchange,
                            .result_count = ANY_COUNT,
                            .result_type = exchange_result_type,
                            .define = define_exchange};

static pli_value *exchange_of(int count, pli_value *const *values) {
    OPERATION(g, "exchange", values[0]);
    return node_of(OP_exchange, count, values, 0, NULL);
}

pli_status pli_exchange(int count, pli_value *const *values, pli_value **results) {
    if (count < 1 || !values || !results)
        return FAIL(PLI_ERROR_ARGUMENT, "exchange: give one value or more, and room for results");
    pli_graph *graph = NULL;
    for (int i = 0; i < count && !graph; i++) graph = pli_graph_of(values[i]);
    pli_value *tuple = exchange_of(count, values);
    for (int i = 0; i < count; i++) results[i] = result_of(tuple, i);
    if (graph) TRY(pli_graph_status(graph));
    return tuple ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "exchange: a value is NULL");
}
