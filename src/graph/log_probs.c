/* The op that gives each row of logits the log-probability of its target. */
#include "graph/logits.h"

static bool infer_log_probs(pli_value *node) {
    pli_graph *g = node->graph;
    pli_value *logits = node->args[LOG_PROBS_LOGITS], *targets = node->args[LOG_PROBS_TARGETS];
    node->dtype = logits->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    return expect_operand(g, logits, "the logits", node->dtype, 2) &&
           expect_operand(g, targets, "targets", PLI_I64, 1) &&
           require_classes(g, logits->shape[1]) &&
           graph_unify(g, logits->shape[0], targets->shape[0], "the numbers of rows and targets") &&
           graph_bound(targets, sym_constant(&g->syms, -1), logits->shape[1], "target");
}

static bool log_probs_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    node_copy_type(result, tuple->args[LOG_PROBS_TARGETS]);
    result->dtype = tuple->dtype;
    return true;
}

/* A row with no target is replaced first, so that a NaN in it cannot reach the gradient. */
static pli_value *define_log_probs(pli_value *tuple, int which) {
    (void)which;
    pli_value *zero = pli_int(tuple->graph, 0),
              *targets = pli_unsqueeze(tuple->args[LOG_PROBS_TARGETS], 1);
    pli_value *counts = pli_ge(targets, zero);
    pli_value *logs = pli_log_softmax(pli_where(counts, tuple->args[LOG_PROBS_LOGITS], zero), 1);
    return pli_where(counts, pli_gather_along(logs, 1, pli_max(targets, zero)), zero);
}

const op_def op_log_probs = {KERNEL_OP_DEF(log_probs), .infer = infer_log_probs,
                             .result_type = log_probs_result_type, .define = define_log_probs,
                             .scratch = logits_scratch};

pli_value *pli_log_probs(pli_value *logits, pli_value *targets) {
    OPERATION(g, "log_probs", logits, targets);
    pli_value *flat_targets = flatten_targets(logits, targets);
    if (!flat_targets) return NULL;
    pli_value *rows = reshape_to(pli_cast(logits, logits->dtype == PLI_F64 ? PLI_F64 : PLI_F32),
                                 ATTRS(count_of(targets), logits->shape[logits->rank - 1]));
    pli_value *tuple = rows ? node_of(OP_log_probs, PLI_VALUES(rows, flat_targets), 0, NULL) : NULL;
    return reshape_to(result_of(tuple, 0), targets->rank, targets->shape);
}
