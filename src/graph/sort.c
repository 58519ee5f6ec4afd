/* argsort(x; descending): the order of each row of a matrix. */
#include "graph/graph.h"

static bool infer_argsort(pli_value *node) {
    node->dtype = PLI_I64;
    const sym *descending = node->attrs[SORT_DESCENDING];
    return (node->args[0]->rank == 2 && (sym_is(descending, 0) || sym_is(descending, 1))) ||
           graph_reject(node->graph, "the argsort op takes a matrix, and 0 or 1");
}

static bool argsort_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    node_copy_type(result, tuple->args[0]);
    result->dtype = PLI_I64;
    return true;
}

static const sym *argsort_scratch(const pli_value *tuple) {
    return sym_times(syms_of(tuple), count_of(tuple->args[0]), SORT_SCRATCH_WORDS);
}

static pli_value *is_less(pli_value *a, pli_value *b) {
    return pli_or(pli_lt(a, b), pli_and(pli_eq(a, a), pli_ne(b, b)));
}

/* An entry's place is the number of those that go before it. */
static pli_value *define_argsort(pli_value *tuple, int which) {
    (void)which;
    pli_graph *g = tuple->graph;
    pli_value *x = tuple->args[0], *own = pli_unsqueeze(x, 2), *other = pli_unsqueeze(x, 1);
    pli_value *positions = iota_of(g, x->shape[1]);
    pli_value *ahead = is_less(other, own), *behind = is_less(own, other);
    bool descending = sym_is(tuple->attrs[SORT_DESCENDING], 1);
    pli_value *before = pli_where(pli_or(ahead, behind), descending ? behind : ahead,
                                  pli_lt(positions, pli_unsqueeze(positions, 1)));
    return pli_scatter(broadcast_to(pli_int(g, 0), 2, x->shape), 1, pli_sum(before, 2), positions);
}

const op_def op_argsort = {"argsort",
                           CLASS_KERNEL,
                           .arity = 1,
                           .attr_count = SORT_ATTRS,
                           .infer = infer_argsort,
                           .result_count = 1,
                           .result_type = argsort_result_type,
                           .define = define_argsort,
                           .kernel = KERNEL_SORT,
                           .scratch = argsort_scratch};

pli_value *pli_argsort(pli_value *x, int axis, bool descending) {
    OPERATION(g, "argsort", x);
    pli_value *rows = pli_transpose(x, axis, -1);
    if (!rows) return NULL;
    int last = rows->rank - 1;
    pli_value *flat =
        reshape_to(rows, ATTRS(sym_product(&g->syms, last, rows->shape), rows->shape[last]));
    pli_value *tuple =
        node_of(OP_argsort, PLI_VALUES(flat), ATTRS(sym_constant(&g->syms, descending)));
    return pli_transpose(reshape_to(result_of(tuple, 0), rows->rank, rows->shape), axis, -1);
}
