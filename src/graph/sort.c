/* The argsort and top_k ops, which give the sorted order of each row of a matrix, or its start. */
#include "graph/graph.h"

#include <string.h>

/* ---- argsort(x; descending) ---- */

static bool infer_order(pli_value *node) {
    node->dtype = PLI_I64;
    const sym *descending = node->attrs[SORT_DESCENDING];
    return (node->args[0]->rank == 2 && (sym_is(descending, 0) || sym_is(descending, 1))) ||
           graph_reject(node->graph, "the %s op takes a matrix, and 0 or 1", def_of(node)->name);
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

/* An entry's rank is the number of entries that sort before it. */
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

const op_def op_argsort = {KERNEL_OP_DEF(argsort), .infer = infer_order,
                           .result_type = argsort_result_type, .define = define_argsort,
                           .scratch = argsort_scratch};

/* ---- top_k(x; descending, count) ---- */

static bool infer_top_k(pli_value *node) {
    pli_graph *g = node->graph;
    const sym *count = node->attrs[TOP_K_COUNT];
    if (!infer_order(node) || !require_sizes(g, 1, &count)) return false;
    return graph_require(g, count, RELATION_LE, node->args[0]->shape[1], NULL) ||
           graph_reject(g, "k is %s, but the axis has %s entries", graph_show(g, count),
                        graph_show(g, node->args[0]->shape[1]));
}

static bool top_k_result_type(const pli_value *tuple, int which, pli_value *result) {
    argsort_result_type(tuple, which, result);
    result->shape[1] = tuple->attrs[TOP_K_COUNT];
    return true;
}

static const sym *top_k_scratch(const pli_value *tuple) {
    return sym_mul(syms_of(tuple), tuple->args[0]->shape[0], tuple->attrs[TOP_K_COUNT]);
}

static pli_value *define_top_k(pli_value *tuple, int which) {
    (void)which;
    pli_graph *g = tuple->graph;
    return pli_narrow(pli_argsort(tuple->args[0], 1, sym_is(tuple->attrs[SORT_DESCENDING], 1)), 1,
                      pli_int(g, 0), size_value(g, tuple->attrs[TOP_K_COUNT]));
}

const op_def op_top_k = {KERNEL_OP_DEF(top_k), .infer = infer_top_k,
                         .result_type = top_k_result_type, .define = define_top_k,
                         .scratch = top_k_scratch};

/* ---- The constructors ---- */

/* Applies one of these ops along an axis, as the rows of a matrix. */
static pli_value *order_along(op_id op, pli_value *x, int axis, const sym *const *attrs) {
    pli_value *rows = pli_transpose(x, axis, -1);
    if (!rows) return NULL;
    int last = rows->rank - 1;
    pli_value *flat =
        reshape_to(rows, ATTRS(sym_product(syms_of(x), last, rows->shape), rows->shape[last]));
    pli_value *order = result_of(node_of(op, PLI_VALUES(flat), op_table[op]->attr_count, attrs), 0);
    if (!order) return NULL;
    const sym *shape[PLI_MAX_RANK];
    memcpy(shape, rows->shape, sizeof shape);
    shape[last] = order->shape[1];
    return pli_transpose(reshape_to(order, rows->rank, shape), axis, -1);
}

pli_value *pli_argsort(pli_value *x, int axis, bool descending) {
    OPERATION(g, "argsort", x);
    return order_along(OP_argsort, x, axis, (const sym *[]){sym_constant(&g->syms, descending)});
}

pli_value *pli_top_k(pli_value *x, int axis, pli_value *k, bool greatest) {
    OPERATION(g, "top_k", x, k);
    const sym *attrs[TOP_K_ATTRS] = {
        [SORT_DESCENDING] = sym_constant(&g->syms, greatest), [TOP_K_COUNT] = size_of(g, k, "k")};
    return attrs[TOP_K_COUNT] ? order_along(OP_top_k, x, axis, attrs) : NULL;
}
