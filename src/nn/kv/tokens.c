/* Creating a cache in a graph, and computing the positions of new tokens. */
#include "base/options.h"
#include "base/tensor.h"
#include "nn/kv/graph.h"

static pli_value *check_options(pli_graph *graph, pli_kv_lifetime lifetime,
                                const pli_kv_options *options) {
    if ((unsigned)lifetime > PLI_KV_UNCACHED)
        return pli_graph_fail(graph, "pli_kv_new: %d is not a lifetime", (int)lifetime);
    if (options->dtype != PLI_NO_DTYPE && !kv_can_hold(options->dtype))
        return pli_graph_fail(graph, "pli_kv_new: the dtype must be a float or i8");
    if (lifetime == PLI_KV_CALL_SCOPED && !options->capacity)
        return pli_graph_fail(graph, "pli_kv_new: a call-scoped cache needs a capacity");
    if (lifetime == PLI_KV_CALLER_OWNED && options->capacity)
        return pli_graph_fail(graph, "pli_kv_new: a caller-owned cache has its capacity in "
                                     "pli_kv_cache_options, not in the graph");
    return pli_int(graph, 0);
}

pli_kv *pli_kv_new(pli_graph *graph, pli_kv_lifetime lifetime, const pli_kv_options *options) {
    if (pli_graph_status(graph) != PLI_OK) return NULL;
    pli_kv_options chosen;
    if (options_read(&chosen, sizeof chosen, options, "pli_kv_options") != PLI_OK)
        pli_graph_fail(graph, "%s", pli_last_error());
    pli_kv *kv =
        check_options(graph, lifetime, &chosen) ? pli_graph_allocate(graph, sizeof *kv) : NULL;
    if (!kv) return NULL;
    *kv = (pli_kv){graph, lifetime, chosen.capacity, .dtype = chosen.dtype};
    kv->outer_finished = pli_loop_finished(graph);
    if (lifetime == PLI_KV_CALL_SCOPED)
        kv->anchor = pli_variable_new(pli_full(pli_int(graph, 0), PLI_I64, 0, NULL));
    if (lifetime == PLI_KV_CALLER_OWNED)
        kv->lengths = pli_state_variable(pli_state(graph, KV_LENGTHS, "i64[kv_rows]"));
    return kv;
}

/* ---- Shapes ---- */

pli_value *kv_for_each_token(const kv_tokens *tokens, pli_value *x) {
    return tokens->offsets ? pli_gather(x, 0, tokens->row) : pli_unsqueeze(x, 1);
}

pli_value *kv_with_batch_axes(const kv_tokens *tokens, pli_value *x) {
    if (tokens->offsets) return x;
    return tokens->rank == 1 ? pli_squeeze(x, 0)
                             : pli_unflatten(x, 0, tokens->rank - 1, tokens->shape);
}

pli_value *kv_with_rows(const kv_tokens *tokens, pli_value *x) {
    if (tokens->offsets) return x;
    return tokens->rank == 1 ? pli_unsqueeze(x, 0) : pli_flatten(x, 0, tokens->rank - 2);
}

pli_value *kv_without_padding(const kv_tokens *tokens, pli_value *x) {
    pli_value *real = tokens->real;
    if (!real) return x;
    while (real && pli_rank(real) < pli_rank(x)) real = pli_unsqueeze(real, -1);
    return pli_where(real, x, pli_int(pli_graph_of(x), 0));
}

/* Broadcasts x to the batch axes, and flattens it to [rows]. */
static pli_value *for_each_row(const kv_tokens *tokens, pli_value *x) {
    if (!tokens->offsets) x = pli_expand(x, tokens->rank - 1, tokens->shape);
    return tokens->offsets ? pli_expand(x, 1, &tokens->rows) : pli_reshape(x, 1, &tokens->rows);
}

/* ---- Rows and tokens ---- */

/* Both layouts return each token's index in its row, and set `given` to the rows' token counts. */
static pli_value *lay_out_dense(pli_graph *graph, kv_tokens *tokens, pli_value **given) {
    pli_value *zero = pli_int(graph, 0);
    tokens->rows = pli_int(graph, 1);
    for (int axis = 0; axis < tokens->rank - 1; axis++)
        tokens->rows = pli_mul(tokens->rows, tokens->shape[axis]);
    tokens->row = pli_unsqueeze(pli_arange(zero, tokens->rows), 1);
    *given = tokens->shape[tokens->rank - 1];
    return pli_arange(zero, *given);
}

static pli_value *lay_out_ragged(pli_graph *graph, kv_tokens *tokens, pli_value **given) {
    if (tokens->rank != 1 || pli_rank(tokens->offsets) != 1)
        return pli_graph_fail(graph, "offsets are [rows + 1], and go with a token_axis of 0");
    pli_value *zero = pli_int(graph, 0), *one = pli_int(graph, 1), *count = tokens->shape[0];
    pli_value *offsets = pli_cast(tokens->offsets, PLI_I64), *limit = pli_add(count, one);
    tokens->rows = pli_sub(pli_dim(offsets, 0), one);
    pli_value *firsts = pli_slice(offsets, 0, NULL, pli_int(graph, -1), 1);
    pli_value *lasts = pli_slice(offsets, 0, one, NULL, 1);
    *given = pli_sub(lasts, firsts);
    pli_check(pli_narrow(offsets, 0, zero, one), zero, one, "KV cache: the first offset");
    pli_check(pli_narrow(offsets, 0, tokens->rows, one), count, limit, "KV cache: the last offset");
    pli_check(*given, zero, limit, "KV cache: the difference of two offsets");
    pli_value *row_ends = pli_index_add(pli_full(zero, PLI_I64, 1, &limit), 0, lasts, one);
    tokens->row = pli_cumsum(pli_narrow(row_ends, 0, zero, count), 0);
    return pli_sub(pli_arange(zero, count), kv_for_each_token(tokens, firsts));
}

static pli_value *checked_counts(const pli_kv *kv, pli_value *counts, pli_value *given) {
    if (!dtype_is_integer(pli_dtype_of(counts)))
        return pli_graph_fail(kv->graph, "counts must be integers");
    counts = for_each_row(&kv->tokens, pli_cast(counts, PLI_I64));
    pli_value *zero = pli_int(kv->graph, 0), *most = pli_int(kv->graph, INT64_MAX);
    pli_check(counts, zero, most, "KV cache: the count of real tokens");
    pli_check(pli_sub(given, counts), zero, most, "KV cache: a row's tokens less its count");
    return counts;
}

/* How many tokens of each row are real, or NULL for all. A scalar `finished` flag can be ignored,
 * since no iteration runs once it is set. */
static pli_value *real_counts(const pli_kv *kv, pli_value *counts, pli_value *given) {
    const kv_tokens *tokens = &kv->tokens;
    if (counts) counts = checked_counts(kv, counts, given);
    pli_value *finished = pli_loop_finished(kv->graph);
    if (pli_rank(finished) == 0 || finished == kv->outer_finished) return counts;
    int batch_rank = tokens->offsets ? 1 : tokens->rank - 1;
    if (pli_rank(finished) > batch_rank)
        return pli_graph_fail(kv->graph, "the loop's finished flags have %d axes, and the batch %d",
                              pli_rank(finished), batch_rank);
    while (finished && pli_rank(finished) < batch_rank) finished = pli_unsqueeze(finished, -1);
    return pli_where(for_each_row(tokens, finished), pli_int(kv->graph, 0),
                     counts ? counts : given);
}

static pli_value *lengths_before(pli_kv *kv) {
    pli_value *rows = kv->tokens.rows, *zeros = pli_full(pli_int(kv->graph, 0), PLI_I64, 1, &rows);
    if (kv->lifetime == PLI_KV_UNCACHED) return zeros;
    if (!kv->lengths) kv->lengths = pli_variable_beside(kv->anchor, zeros);
    pli_value *lengths = pli_read(kv->lengths);
    pli_require(pli_eq(pli_dim(lengths, 0), rows),
                kv->lifetime == PLI_KV_CALLER_OWNED ? "the rows of pli_kv_call and of the batch"
                                                    : "the rows of the KV cache and of the batch");
    return pli_reshape(lengths, 1, &rows);
}

static void check_room(const pli_kv *kv) {
    const kv_tokens *tokens = &kv->tokens;
    pli_value *zero = pli_int(kv->graph, 0);
    if (kv->lifetime == PLI_KV_CALL_SCOPED)
        pli_check(tokens->ends, zero, pli_add(kv->capacity, pli_int(kv->graph, 1)),
                  "the KV cache is over its capacity: the length");
    if (kv->lifetime == PLI_KV_CALLER_OWNED)
        pli_check(pli_sub(pli_state(kv->graph, KV_LIMITS, "i64[kv_rows]"), tokens->lengths), zero,
                  pli_int(kv->graph, INT64_MAX),
                  "the program appends more tokens than pli_kv_call allows: the room left");
}

static pli_value *advance(pli_kv *kv, pli_value *x, int token_axis,
                          const pli_kv_advance_options *options) {
    pli_graph *graph = kv->graph;
    int rank = (token_axis < 0 ? token_axis + pli_rank(x) : token_axis) + 1;
    if (pli_graph_of(x) != graph || rank < 1 || rank > pli_rank(x) || rank > PLI_MAX_RANK - 2)
        return pli_graph_fail(graph,
                              "x must be of this graph, and have the token_axis %d, after "
                              "at most %d batch axes",
                              token_axis, PLI_MAX_RANK - 3);
    if (kv->advances++ > 0 && kv->lifetime == PLI_KV_UNCACHED)
        return pli_graph_fail(graph, "PLI_KV_UNCACHED keeps nothing, so it advances only once");
    kv_tokens *tokens = &kv->tokens;
    *tokens = (kv_tokens){.rank = rank,
                          .offsets = options->offsets,
                          .counted = options->counts,
                          .depth = pli_block_depth(graph)};
    for (int axis = 0; axis < rank; axis++) tokens->shape[axis] = pli_dim(x, axis);

    pli_value *given = NULL, *zero = pli_int(graph, 0);
    pli_value *index = (tokens->offsets ? lay_out_ragged : lay_out_dense)(graph, tokens, &given);
    pli_value *counts = real_counts(kv, options->counts, given);
    tokens->starts = lengths_before(kv);
    tokens->position = pli_add(kv_for_each_token(tokens, tokens->starts), index);
    tokens->lengths = tokens->ends = pli_add(tokens->starts, given);
    if (counts) {
        tokens->real = pli_lt(index, kv_for_each_token(tokens, counts));
        tokens->lengths = pli_add(tokens->starts, counts);
        tokens->ends = pli_where(pli_gt(counts, zero), tokens->ends, zero);
    }
    check_room(kv);
    return kv_with_batch_axes(tokens, kv_without_padding(tokens, tokens->position));
}

pli_value *pli_kv_advance(pli_kv *kv, pli_value *x, int token_axis,
                          const pli_kv_advance_options *options) {
    if (!kv) return pli_graph_fail(pli_graph_of(x), "pli_kv_advance: the cache is NULL");
    pli_kv_advance_options chosen;
    pli_scope_push(kv->graph, "pli_kv_advance");
    pli_value *positions =
        options_read(&chosen, sizeof chosen, options, "pli_kv_advance_options") == PLI_OK
            ? advance(kv, x, token_axis, &chosen)
            : pli_graph_fail(kv->graph, "%s", pli_last_error());
    pli_scope_pop(kv->graph);
    return positions;
}
