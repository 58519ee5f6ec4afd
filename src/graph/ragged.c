/* Checks of row offsets, and the row that each token belongs to. */
#include "graph/ragged.h"

#include "graph/attention.h"

bool check_row_offsets(pli_value *offsets, const sym *tokens) {
    pli_graph *g = offsets->graph;
    const sym *zero = sym_constant(&g->syms, 0), *one = sym_constant(&g->syms, 1),
              *limit = sym_plus(&g->syms, tokens, 1);
    if (!expect_operand(g, offsets, "offsets", PLI_I64, 1)) return false;
    if (!graph_require(g, one, RELATION_LE, offsets->shape[0], NULL))
        return graph_reject(g, "offsets need one entry more than there are rows");
    pli_value *last = size_value(g, rows_between(offsets));
    return graph_bound(offsets, zero, limit, "offset") &&
           graph_bound(pli_narrow(offsets, 0, pli_int(g, 0), pli_int(g, 1)), zero, one,
                       "first offset") &&
           graph_bound(pli_narrow(offsets, 0, last, pli_int(g, 1)), tokens, limit, "last offset") &&
           graph_bound(row_lengths(offsets), zero, limit, "row length");
}

pli_value *offsets_or_one_row(pli_value *offsets, pli_value *tokens) {
    pli_graph *g = tokens->graph;
    if (!offsets) return pli_mul(pli_arange(pli_int(g, 0), pli_int(g, 2)), tokens);
    if (why_unusable(g, offsets))
        return pli_graph_fail(g, "the tensor of offsets %s", why_unusable(g, offsets));
    return dtype_is_integer(offsets->dtype) ? pli_cast(offsets, PLI_I64) : offsets;
}

/* A token's row is the number of rows that end at or before it. */
pli_value *row_of_each_token(pli_value *offsets, pli_value *tokens) {
    pli_value *zero = pli_int(tokens->graph, 0), *one = pli_int(tokens->graph, 1);
    pli_value *ends = pli_index_add(pli_full(zero, PLI_I64, PLI_VALUES(pli_add(tokens, one))), 0,
                                    pli_slice(offsets, 0, one, NULL, 1), one);
    return pli_narrow(pli_cumsum(ends, 0), 0, zero, tokens);
}
