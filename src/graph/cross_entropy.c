/* An output projection fused with its cross-entropy. The operands and results are listed in
 * kernels/kernel_ops.h; the gradients are results of the op itself. */
#include "graph/logits.h"

#include <string.h>

static bool infer_cross_entropy(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *const *args = node->args;
    const pli_value *x = args[CROSS_ENTROPY_INPUT], *weight = args[CROSS_ENTROPY_WEIGHT],
                    *bias = args[CROSS_ENTROPY_BIAS];
    node->dtype = x->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    for (int i = CROSS_ENTROPY_INPUT; i <= CROSS_ENTROPY_WEIGHT; i++)
        if (args[i]->rank != 2 ||
            !(node->dtype == PLI_F64 ? args[i]->dtype == PLI_F64 : kernels_read(args[i]->dtype)))
            return graph_reject(g,
                                "x must be floats of shape [..., d], and the weight [classes, d]");
    if (!expect_operand(g, args[CROSS_ENTROPY_TARGETS], "targets", PLI_I64, 1) ||
        !expect_operand(g, bias, "bias", node->dtype, 1) ||
        !expect_operand(g, args[CROSS_ENTROPY_TOKEN_WEIGHTS], "token_weights", node->dtype, 1))
        return false;
    return require_classes(g, weight->shape[0]) &&
           graph_unify(g, x->shape[1], weight->shape[1], "the widths of x and the weight") &&
           graph_unify(g, x->shape[0], args[CROSS_ENTROPY_TARGETS]->shape[0],
                       "the numbers of tokens and targets") &&
           graph_unify(g, x->shape[0], args[CROSS_ENTROPY_TOKEN_WEIGHTS]->shape[0],
                       "the numbers of tokens and token weights") &&
           (!bias || graph_unify(g, weight->shape[0], bias->shape[0], "the numbers of classes")) &&
           graph_bound(args[CROSS_ENTROPY_TARGETS], sym_constant(&g->syms, -1), weight->shape[0],
                       "target");
}

/* Each result but the total has the shape of an operand. */
static const int operand_like[CROSS_ENTROPY_RESULTS] = {
    [CROSS_ENTROPY_TOTAL] = -1,
    [CROSS_ENTROPY_LOSSES] = CROSS_ENTROPY_TOKEN_WEIGHTS,
    [CROSS_ENTROPY_INPUT_GRADIENT] = CROSS_ENTROPY_INPUT,
    [CROSS_ENTROPY_WEIGHT_GRADIENT] = CROSS_ENTROPY_WEIGHT,
    [CROSS_ENTROPY_BIAS_GRADIENT] = CROSS_ENTROPY_BIAS};

static bool cross_entropy_result_type(const pli_value *tuple, int which, pli_value *result) {
    const pli_value *like = which == CROSS_ENTROPY_TOTAL ? tuple : tuple->args[operand_like[which]];
    if (!like) return graph_reject(result->graph, "there is no bias to have a gradient");
    node_copy_type(result, like);
    result->dtype = tuple->dtype;
    return true;
}

static const sym *cross_entropy_scratch(const pli_value *tuple) {
    sym_pool *syms = syms_of(tuple);
    const sym *stride =
        sym_plus(syms, tuple->args[CROSS_ENTROPY_WEIGHT]->shape[0], CROSS_ENTROPY_PADDING);
    const sym *tokens = sym_min(syms, tuple->args[CROSS_ENTROPY_INPUT]->shape[0],
                                sym_constant(syms, CROSS_ENTROPY_MAX_TOKENS));
    return sym_min(syms, sym_mul(syms, tokens, stride),
                   sym_max(syms, sym_constant(syms, CROSS_ENTROPY_LOGITS),
                           sym_times(syms, stride, CROSS_ENTROPY_MIN_TOKENS)));
}

static pli_value *define_cross_entropy(pli_value *tuple, int which) {
    pli_graph *g = tuple->graph;
    pli_value *const *args = tuple->args;
    pli_value *x = widened(args[CROSS_ENTROPY_INPUT]),
              *weight = widened(args[CROSS_ENTROPY_WEIGHT]), *zero = pli_int(g, 0);
    pli_value *logits = pli_matmul(x, pli_transpose(weight, 0, 1)),
              *targets = pli_unsqueeze(args[CROSS_ENTROPY_TARGETS], 1);
    if (args[CROSS_ENTROPY_BIAS]) logits = pli_add(logits, args[CROSS_ENTROPY_BIAS]);
    pli_value *log_probabilities = pli_log_softmax(logits, 1),
              *chosen = pli_eq(targets, pli_arange(zero, pli_dim(weight, 0)));
    pli_value *losses = pli_neg(pli_sum(pli_where(chosen, log_probabilities, zero), 1));
    pli_value *logit_gradients = pli_mul(pli_sub(pli_exp(log_probabilities), chosen),
                                         pli_unsqueeze(args[CROSS_ENTROPY_TOKEN_WEIGHTS], 1));
    logit_gradients = pli_where(pli_lt(targets, zero), zero, logit_gradients);
    switch (which) {
    case CROSS_ENTROPY_TOTAL: return pli_sum(pli_mul(losses, args[CROSS_ENTROPY_TOKEN_WEIGHTS]), 0);
    case CROSS_ENTROPY_LOSSES: return losses;
    case CROSS_ENTROPY_INPUT_GRADIENT: return pli_matmul(logit_gradients, weight);
    case CROSS_ENTROPY_WEIGHT_GRADIENT: return pli_matmul(pli_transpose(logit_gradients, 0, 1), x);
    default: return pli_sum(logit_gradients, 0);
    }
}

/* The op's result that is the total's gradient for an operand. */
static pli_value *gradient_result(pli_value *tuple, int operand) {
    int which = 0;
    while (which < CROSS_ENTROPY_RESULTS && operand_like[which] != operand) which++;
    return result_of(tuple, which);
}

static pli_value *cross_entropy_gradient(gradient_request *request) {
    if (request->result == CROSS_ENTROPY_TOTAL)
        return pli_mul(gradient_result(request->node, request->operand), request->cotangent);
    if (request->result != CROSS_ENTROPY_LOSSES) return gradient_of_definition(request);
    if (request->operand == CROSS_ENTROPY_TOKEN_WEIGHTS) return NULL;
    /* The losses' gradient is the total's, with their cotangents as the token weights. */
    pli_value *args[CROSS_ENTROPY_OPERANDS];
    memcpy(args, request->node->args, sizeof args);
    args[CROSS_ENTROPY_TOKEN_WEIGHTS] = request->cotangent;
    return gradient_result(node_with_args(request->node, args), request->operand);
}

const op_def op_cross_entropy = {KERNEL_OP_DEF(cross_entropy),
                                 .optional_args = 1U << CROSS_ENTROPY_BIAS,
                                 .infer = infer_cross_entropy,
                                 .gradient = cross_entropy_gradient,
                                 .result_type = cross_entropy_result_type,
                                 .define = define_cross_entropy,
                                 .scratch = cross_entropy_scratch,
                                 .weight_args = 1U << CROSS_ENTROPY_WEIGHT};

/* ---- The constructors ---- */

static pli_value *cross_entropy_of(pli_graph *g, pli_value *x, pli_value *weight, pli_value *bias,
                                   pli_value *targets, pli_value *token_weights) {
    pli_value *flat_targets = flatten_targets(x, targets);
    if (!flat_targets) return NULL;
    pli_dtype dtype = promote_values(PLI_VALUES(x, weight)) == PLI_F64 ? PLI_F64 : PLI_F32;
    pli_value *zero = pli_int(g, 0), *ignored = pli_lt(targets, zero);
    const sym *tokens = count_of(targets);
    /* Ignored tokens are zeroed by `where`, since multiplying by a weight of 0 would keep a NaN. */
    x = pli_where(pli_unsqueeze(ignored, -1), zero, x);
    token_weights =
        broadcast_to(token_weights ? token_weights : pli_int(g, 1), targets->rank, targets->shape);
    token_weights = pli_where(reshape_to(ignored, ATTRS(tokens)), zero,
                              pli_cast(reshape_to(token_weights, ATTRS(tokens)), dtype));
    if (!x) return NULL;

    pli_value *args[CROSS_ENTROPY_OPERANDS];
    args[CROSS_ENTROPY_INPUT] =
        reshape_to(dtype == PLI_F64 ? pli_cast(x, dtype) : x, ATTRS(tokens, x->shape[x->rank - 1]));
    args[CROSS_ENTROPY_WEIGHT] = dtype == PLI_F64 ? pli_cast(weight, dtype) : weight;
    args[CROSS_ENTROPY_TARGETS] = flat_targets;
    args[CROSS_ENTROPY_TOKEN_WEIGHTS] = token_weights;
    args[CROSS_ENTROPY_BIAS] = pli_cast(bias, dtype);
    return node_of(OP_cross_entropy, CROSS_ENTROPY_OPERANDS, args, 0, NULL);
}

pli_value *pli_linear_cross_entropy(pli_value *x, pli_value *weight, pli_value *bias,
                                    pli_value *targets, pli_value *token_weights) {
    OPERATION(g, "linear_cross_entropy", x, weight, targets);
    return result_of(cross_entropy_of(g, x, weight, bias, targets, token_weights),
                     CROSS_ENTROPY_TOTAL);
}

static pli_value *log_probs_of(pli_value *tuple, const pli_value *targets) {
    pli_value *losses = result_of(tuple, CROSS_ENTROPY_LOSSES);
    return reshape_to(pli_sub(pli_int(targets->graph, 0), losses), targets->rank, targets->shape);
}

pli_value *pli_linear_cross_entropy_with_log_probs(pli_value *x, pli_value *weight, pli_value *bias,
                                                   pli_value *targets, pli_value *token_weights,
                                                   pli_value **log_probs) {
    if (log_probs) *log_probs = NULL;
    OPERATION(g, "linear_cross_entropy", x, weight, targets);
    pli_value *tuple = cross_entropy_of(g, x, weight, bias, targets, token_weights);
    if (log_probs) *log_probs = log_probs_of(tuple, targets);
    return result_of(tuple, CROSS_ENTROPY_TOTAL);
}

pli_value *pli_linear_log_probs(pli_value *x, pli_value *weight, pli_value *bias,
                                pli_value *targets) {
    OPERATION(g, "linear_log_probs", x, weight, targets);
    return log_probs_of(cross_entropy_of(g, x, weight, bias, targets, NULL), targets);
}
