/* The reference evaluator: one op at a time, each into memory of its own, in f64 or i64 and then
 * rounded. It shares no code with fusion, generated loops or the tuned kernels. */
#ifndef PLIANT_GRAPH_EVALUATE_H
#define PLIANT_GRAPH_EVALUATE_H

#include "graph/graph.h"

/* Runs a graph with its tuples expanded, as a plan's THUNK_CALL: `addresses` has its inputs, states
 * and outputs, all row-major, and `slots` starts with its symbols. */
pli_status graph_evaluate(const void *graph, void *const *addresses, const int64_t *slots);

#endif
