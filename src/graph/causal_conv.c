/* The ragged depthwise causal convolution, in plain ops. The tokens and the histories are stacked
 * in one table, from which each tap reads with one index. */
#include "graph/ragged.h"
#include "pliant_recurrent.h"

enum { MAX_UNROLLED_TAPS = 16 };

typedef struct {
    pli_value *inputs; /* `kept` entries of zeros, the tokens, and then any histories */
    pli_value *kept, *tokens, *offsets;
    bool has_history;
} input_table;

/* The input that lies `back` places before token `place`, as `row` sees it. */
static pli_value *input_before(const input_table *table, pli_value *row, pli_value *place,
                               pli_value *back) {
    pli_value *zero = pli_int(table->kept->graph, 0), *token = pli_sub(place, back),
              *position = pli_sub(token, pli_gather(table->offsets, 0, row));
    pli_value *history_end =
                  pli_add(pli_add(table->tokens, table->kept), pli_mul(row, table->kept)),
              *earlier = table->has_history ? pli_add(history_end, position) : position;
    return pli_gather(table->inputs, 0,
                      pli_add(table->kept, pli_where(pli_lt(position, zero), earlier, token)));
}

/* The same for every token, as [tokens, channels]. With no history, as in training, that is a
 * masked view, which the gradient reads again where it would have to keep a gather's result. */
static pli_value *shifted_inputs(const input_table *table, pli_value *rows, pli_value *back) {
    pli_value *zero = pli_int(table->kept->graph, 0), *places = pli_arange(zero, table->tokens);
    if (table->has_history) return input_before(table, rows, places, back);
    pli_value *positions = pli_sub(places, pli_gather(table->offsets, 0, rows));
    return pli_where(pli_unsqueeze(pli_ge(positions, back), 1),
                     pli_narrow(table->inputs, 0, pli_sub(table->kept, back), table->tokens), zero);
}

/* A few taps are added one by one, which makes a single loop over the channels. */
static pli_value *convolve(const input_table *table, pli_value *taps) {
    pli_graph *g = taps->graph;
    pli_value *zero = pli_int(g, 0), *rows = row_of_each_token(table->offsets, table->tokens),
              *sum = NULL;
    int64_t width;
    if (!pli_constant_size(pli_dim(taps, 1), &width) || width > MAX_UNROLLED_TAPS) {
        pli_value *inputs = input_before(table, pli_unsqueeze(rows, 1),
                                         pli_unsqueeze(pli_arange(zero, table->tokens), 1),
                                         pli_sub(table->kept, pli_arange(zero, pli_dim(taps, 1))));
        return pli_sum(pli_mul(inputs, pli_transpose(taps, 0, 1)), 1);
    }
    for (int64_t i = 0; i < width && !graph_failed(g); i++) {
        pli_value *tap = pli_squeeze(pli_narrow(taps, 1, pli_int(g, i), pli_int(g, 1)), 1);
        pli_value *term = pli_mul(shifted_inputs(table, rows, pli_int(g, width - 1 - i)), tap);
        sum = i ? pli_add(sum, term) : term;
    }
    return sum;
}

static pli_value *last_inputs(const input_table *table) {
    pli_graph *g = table->kept->graph;
    pli_value *rows = size_value(g, rows_between(table->offsets)), *zero = pli_int(g, 0),
              *ends = pli_slice(table->offsets, 0, pli_int(g, 1), NULL, 1);
    return input_before(table, pli_unsqueeze(pli_arange(zero, rows), 1), pli_unsqueeze(ends, 1),
                        pli_sub(table->kept, pli_arange(zero, table->kept)));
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
    if (!offsets || !graph_unify(g, x->shape[1], taps->shape[0], "the channels of x and taps") ||
        !check_row_offsets(offsets, x->shape[0]) ||
        (history && !check_history(g, history, taps, offsets)))
        return NULL;

    pli_value *parts[] = {pli_full(pli_int(g, 0), x->dtype, PLI_VALUES(kept, pli_dim(x, 1))), x,
                          history ? pli_flatten(pli_cast(history, x->dtype), 0, 1) : NULL};
    const input_table table = {pli_concat(0, history ? 3 : 2, parts), kept, tokens, offsets,
                               history != NULL};
    taps = pli_cast(taps, promote_values(PLI_VALUES(x, taps)) == PLI_F64 ? PLI_F64 : PLI_F32);
    if (graph_failed(g)) return NULL;
    if (new_history) *new_history = last_inputs(&table);
    return pli_cast(convolve(&table, taps), x->dtype);
}
