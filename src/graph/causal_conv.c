/* The ragged depthwise causal convolution, in plain ops. The tokens and the histories are stacked
 * in one table, so that each tap is one gather from it. */
#include "graph/ragged.h"
#include "pliant_recurrent.h"

enum { MAX_UNROLLED_TAPS = 16 };

typedef struct {
    pli_value *inputs;  /* the tokens, then each row's history or else one entry of zeros */
    pli_value *tokens;  /* their number */
    pli_value *offsets; /* of the rows */
    pli_value *kept;    /* entries in a row's history; NULL if there is none */
} input_table;

/* Where the table has the input that lies `back` places before token `place` of a row. */
static pli_value *entry_of(const input_table *table, pli_value *row, pli_value *place,
                           pli_value *back) {
    pli_graph *g = table->tokens->graph;
    pli_value *wanted = pli_sub(place, back), *earlier = table->tokens,
              *position = pli_sub(wanted, pli_gather(table->offsets, 0, row));
    if (table->kept)
        earlier =
            pli_add(pli_add(earlier, position), pli_mul(pli_add(row, pli_int(g, 1)), table->kept));
    return pli_where(pli_lt(position, pli_int(g, 0)), earlier, wanted);
}

/* A few taps are added one by one, which makes a single loop over the channels. */
static pli_value *convolve(const input_table *table, pli_value *taps, pli_dtype dtype) {
    pli_graph *g = table->tokens->graph;
    pli_value *zero = pli_int(g, 0), *one = pli_int(g, 1), *width = pli_dim(taps, 1), *sum = NULL;
    pli_value *entries =
        entry_of(table, pli_unsqueeze(row_of_each_token(table->offsets, table->tokens), 1),
                 pli_unsqueeze(pli_arange(zero, table->tokens), 1),
                 pli_sub(pli_sub(width, one), pli_arange(zero, width)));
    pli_value *terms = pli_mul(pli_cast(pli_gather(table->inputs, 0, entries), dtype),
                               pli_cast(pli_transpose(taps, 0, 1), dtype));
    int64_t count;
    if (!pli_constant_size(width, &count) || count > MAX_UNROLLED_TAPS) return pli_sum(terms, 1);
    for (int64_t i = 0; i < count; i++) {
        pli_value *term = pli_squeeze(pli_narrow(terms, 1, pli_int(g, i), one), 1);
        sum = i ? pli_add(sum, term) : term;
    }
    return sum;
}

static pli_value *last_inputs(const input_table *table, pli_value *kept) {
    pli_graph *g = table->tokens->graph;
    pli_value *rows = size_value(g, rows_between(table->offsets)), *zero = pli_int(g, 0),
              *ends = pli_slice(table->offsets, 0, pli_int(g, 1), NULL, 1);
    return pli_gather(table->inputs, 0,
                      entry_of(table, pli_unsqueeze(pli_arange(zero, rows), 1),
                               pli_unsqueeze(ends, 1), pli_sub(kept, pli_arange(zero, kept))));
}

static bool check_history(pli_graph *g, const pli_value *history, const pli_value *taps,
                          const pli_value *offsets) {
    if (why_unusable(g, history)) return graph_reject(g, "history %s", why_unusable(g, history));
    if (history->rank != 3 || !dtype_is_real(history->dtype))
        return graph_reject(g, "history must be floats [rows, width - 1, channels]");
    return graph_unify(g, history->shape[0], rows_between(offsets),
                       "the numbers of histories and rows") &&
           graph_unify(g, history->shape[1], sym_plus(&g->syms, taps->shape[1], -1),
                       "the history's length and width - 1") &&
           graph_unify(g, history->shape[2], taps->shape[0], "the channels of history and taps");
}

pli_value *pli_causal_conv(pli_value *x, pli_value *taps, pli_value *offsets, pli_value *history,
                           pli_value **new_history) {
    if (new_history) *new_history = NULL;
    OPERATION(g, "causal_conv", x, taps);
    if (x->rank != 2 || taps->rank != 2 || !dtype_is_real(x->dtype) || !dtype_is_real(taps->dtype))
        return pli_graph_fail(g, "x must be floats [tokens, channels], and taps [channels, width]");
    if (!graph_require(g, sym_constant(&g->syms, 1), RELATION_LE, taps->shape[1], NULL))
        return pli_graph_fail(g, "the width must be 1 or more");
    pli_value *tokens = pli_dim(x, 0), *kept = pli_sub(pli_dim(taps, 1), pli_int(g, 1));
    offsets = tokens ? offsets_or_one_row(offsets, tokens) : NULL;
    if (!graph_unify(g, x->shape[1], taps->shape[0], "the channels of x and taps") ||
        !check_row_offsets(offsets, x->shape[0]) ||
        (history && !check_history(g, history, taps, offsets)))
        return NULL;

    pli_value *earlier =
        history ? pli_flatten(pli_cast(history, x->dtype), 0, 1)
                : pli_full(pli_int(g, 0), x->dtype, PLI_VALUES(pli_int(g, 1), pli_dim(x, 1)));
    const input_table table = {pli_concat(0, PLI_VALUES(x, earlier)), tokens, offsets,
                               history ? kept : NULL};
    if (new_history) *new_history = last_inputs(&table, kept);
    const pli_dtype wide = promote_values(PLI_VALUES(x, taps)) == PLI_F64 ? PLI_F64 : PLI_F32;
    return pli_cast(convolve(&table, taps, wide), x->dtype);
}
