/* What the ops on rows of logits share. */
#ifndef PLIANT_GRAPH_LOGITS_H
#define PLIANT_GRAPH_LOGITS_H

#include "graph/graph.h"

static inline bool require_classes(pli_graph *g, const sym *classes) {
    return (graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, classes, NULL) &&
            graph_require(g, classes, RELATION_LE, sym_constant(&g->syms, MAX_CLASSES), NULL)) ||
           graph_reject(g, "there must be from 1 to %d classes", MAX_CLASSES);
}

/* Checks that there is a target for each row of x, and lists them in i64, with -1 for none. */
static inline pli_value *flatten_targets(const pli_value *x, pli_value *targets) {
    pli_graph *g = x->graph;
    if (x->rank == 0 || targets->rank != x->rank - 1 || !dtype_is_integer(targets->dtype))
        return pli_graph_fail(
            g, "the targets must be integers, with the shape of x but for its last axis");
    for (int axis = 0; axis < targets->rank; axis++)
        if (!graph_unify(g, x->shape[axis], targets->shape[axis], "sizes")) return NULL;
    return reshape_to(pli_max(pli_cast(targets, PLI_I64), pli_int(g, -1)),
                      ATTRS(count_of(targets)));
}

/* The scratch of an op whose first operand is the logits: one row's worth for each task. */
static inline const sym *logits_scratch(const pli_value *tuple) {
    sym_pool *syms = syms_of(tuple);
    const pli_value *logits = tuple->args[0];
    return sym_mul(
        syms, sym_min(syms, logits->shape[0], sym_constant(syms, LOGITS_MAX_TASKS)),
        sym_plus(syms, sym_times(syms, logits->shape[1], LOGITS_SCRATCH_ROWS), LOGITS_PADDING));
}

#endif
