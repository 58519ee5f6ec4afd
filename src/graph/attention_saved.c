/* Attention's gradients from the results that an earlier program saved. See fronts/backward.h. */
#include "fronts/backward.h"
#include "graph/graph.h"

#include <string.h>

/* The op under the cast and the reshape that pli_attention adds. */
static pli_value *tuple_of(pli_value *attended) {
    pli_value *x = attended;
    while (x->op == OP_cast || x->op == OP_reshape || x->op == OP_result) x = x->args[0];
    return x->op == OP_attention ? x : pli_graph_fail(x->graph, "this is no result of attention");
}

pli_value *pli_attention_unrounded(pli_value *attended) {
    OPERATION(g, "attention", attended);
    return reshape_to(result_of(tuple_of(attended), ATTENTION_RESULT), attended->rank,
                      attended->shape);
}

pli_value *pli_attention_log_sums(pli_value *attended) {
    OPERATION(g, "attention", attended);
    return reshape_to(result_of(tuple_of(attended), ATTENTION_LOG_SUMS), attended->rank - 1,
                      attended->shape);
}

static pli_value *as_result(pli_value *x, pli_value *tuple, int which) {
    const pli_value *like = result_of(tuple, which);
    return like ? reshape_to(pli_cast(x, like->dtype), like->rank, like->shape) : NULL;
}

static pli_value *backward_op(pli_value *attended, pli_value *result, pli_value *log_sums,
                              pli_value *cotangent) {
    OPERATION(g, "attention", attended, result, log_sums, cotangent);
    pli_value *tuple = tuple_of(attended), *args[ATTENTION_BACKWARD_OPERANDS];
    if (!tuple) return NULL;
    memcpy(args, tuple->args, ATTENTION_OPERANDS * sizeof(pli_value *));
    args[ATTENTION_GIVEN_RESULT] = as_result(result, tuple, ATTENTION_RESULT);
    args[ATTENTION_GIVEN_LOG_SUMS] = as_result(log_sums, tuple, ATTENTION_LOG_SUMS);
    args[ATTENTION_GIVEN_COTANGENT] = as_result(cotangent, tuple, ATTENTION_RESULT);
    return node_of(OP_attention_backward, ATTENTION_BACKWARD_OPERANDS, args, ATTENTION_ATTRS,
                   tuple->attrs);
}

pli_status pli_attention_vjp(pli_value *attended, pli_value *result, pli_value *log_sums,
                             pli_value *cotangent, int count, pli_value *const *values,
                             pli_value **gradients) {
    pli_value *backward = backward_op(attended, result, log_sums, cotangent),
              *operands[ATTENTION_GRADIENTS], *cotangents[ATTENTION_GRADIENTS];
    int used = 0;
    for (int which = 0; backward && which < ATTENTION_GRADIENTS; which++) {
        operands[used] = backward->args[ATTENTION_OPERAND_OF(which)];
        if (operands[used]) cotangents[used++] = result_of(backward, which);
    }
    return pli_vjp(used, operands, cotangents, count, values, gradients);
}
