/* Recurrent layers in a graph: each row's state, and the convolution and the linear attention that
 * keep theirs in the cache. */
#include "base/options.h"
#include "base/tensor.h"
#include "nn/kv/graph.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* ---- Where states are kept ---- */

typedef struct {
    pli_dtype dtype;
    int rank;                       /* counts the rows */
    pli_value *shape[PLI_MAX_RANK]; /* rows, and then constants */
} state_type;

static bool read_type(const pli_kv *kv, pli_dtype dtype, int rank, pli_value *const *shape,
                      state_type *type) {
    int most = PLI_MAX_RANK - (kv->tokens.rank > 2 ? kv->tokens.rank - 1 : 1);
    *type = (state_type){dtype, rank + 1, {kv->tokens.rows}};
    bool fits = pli_dtype_size(dtype) > 0 && rank >= 0 && rank <= most && (shape || rank == 0);
    for (int axis = 0; fits && axis < rank; axis++) {
        int64_t size;
        fits = pli_constant_size(shape[axis], &size) && size >= 0;
        type->shape[axis + 1] = shape[axis];
    }
    if (!fits)
        pli_graph_fail(kv->graph, "a state has a dtype, and up to %d axes of constant size", most);
    return fits;
}

static pli_value *zeros_of(const pli_kv *kv, const state_type *type) {
    return pli_full(pli_int(kv->graph, 0), type->dtype, type->rank, type->shape);
}

static state_type type_of(pli_value *states) {
    state_type type = {pli_dtype_of(states), pli_rank(states), {0}};
    for (int axis = 0; axis < type.rank; axis++) type.shape[axis] = pli_dim(states, axis);
    return type;
}

static bool has_type_of(pli_value *x, pli_value *like) {
    bool same = pli_graph_of(x) == pli_graph_of(like) && pli_dtype_of(x) == pli_dtype_of(like) &&
                pli_rank(x) == pli_rank(like);
    for (int axis = 0; same && axis < pli_rank(x); axis++) {
        pli_value *equal = pli_eq(pli_dim(x, axis), pli_dim(like, axis));
        same = pli_prove(equal) != PLI_NO;
        if (same) pli_require(equal, "the sizes of a layer's next state and of its last");
    }
    return same;
}

/* The pool of a layer of a caller-owned cache. A call writes only pages that hold no row's state,
 * so it may write before its checks have passed. */
static pli_variable *pool_of(const pli_kv *kv, const kv_layer *layer, const state_type *type) {
    char text[32 * PLI_MAX_RANK];
    int length = snprintf(text, sizeof text, "%s[kv_states", pli_dtype_name(type->dtype));
    for (int axis = 1; axis < type->rank; axis++) {
        int64_t size = 0;
        pli_constant_size(type->shape[axis], &size);
        length += snprintf(text + length, sizeof text - (size_t)length, ",%" PRId64, size);
    }
    snprintf(text + length, sizeof text - (size_t)length, "]");
    size_t room = strlen(layer->name) + 32;
    char *name = pli_graph_allocate(kv->graph, room);
    if (!name) return NULL;
    snprintf(name, room, KV_PREFIX "%s/%s", kv_kind_name(KV_STATES), layer->name);
    pli_value *pool = pli_state(kv->graph, name, text);
    pli_allow_early_writes(pool);
    return pli_state_variable(pool);
}

_Static_assert(KV_STATE_COLUMNS == 3, "the table's type names its columns");

static pli_value *table_column(const pli_kv *kv, int column) {
    pli_value *table = pli_state(kv->graph, KV_STATE_TABLE, "i64[kv_rows, 3]");
    return pli_reshape(pli_narrow(table, 1, pli_int(kv->graph, column), pli_int(kv->graph, 1)), 1,
                       &kv->tokens.rows);
}

/* A row that has already grown in this call has its state in its new page. */
static pli_value *pages_to_read(const pli_kv *kv) {
    return pli_where(pli_eq(kv->tokens.starts, table_column(kv, KV_OLD_LENGTH)),
                     table_column(kv, KV_OLD_STATE), table_column(kv, KV_NEW_STATE));
}

/* Gives each row's state, [rows, ...]. */
static pli_value *begin_layer(const pli_kv *kv, kv_layer *layer, const state_type *type) {
    /* The layers before this one may have let the rows grow, not knowing of it. */
    if (kv->lengths) pli_write(kv->lengths, kv->tokens.starts);
    if (kv->lifetime == PLI_KV_UNCACHED) return layer->old_state = zeros_of(kv, type);
    if (kv->lifetime == PLI_KV_CALLER_OWNED)
        return layer->old_state =
                   pli_gather(pli_read(pool_of(kv, layer, type)), 0, pages_to_read(kv));
    pli_variable **stored = &layer->stored[KV_STATES];
    if (!*stored) *stored = pli_variable_beside(kv->anchor, zeros_of(kv, type));
    if (has_type_of(pli_read(*stored), zeros_of(kv, type)))
        return layer->old_state = pli_read(*stored);
    return pli_graph_fail(kv->graph, "a layer's state must keep its dtype and its shape");
}

static void end_layer(const pli_kv *kv, kv_layer *layer, pli_value *next) {
    state_type type = type_of(layer->old_state);
    pli_value *grew = pli_gt(kv->tokens.lengths, kv->tokens.starts);
    while (grew && pli_rank(grew) < type.rank) grew = pli_unsqueeze(grew, -1);
    next = pli_where(grew, next, layer->old_state);
    layer->old_state = NULL;
    if (kv->lifetime == PLI_KV_CALL_SCOPED) pli_write(layer->stored[KV_STATES], next);
    if (kv->lifetime == PLI_KV_CALLER_OWNED) {
        pli_variable *pool = pool_of(kv, layer, &type);
        pli_write(pool, pli_index_copy(pli_read(pool), 0, table_column(kv, KV_NEW_STATE), next));
    }
    kv_commit_if_complete(kv);
}

/* ---- A layer of the caller's own ---- */

pli_value *pli_kv_state(pli_kv *kv, const char *layer, pli_dtype dtype, int rank,
                        pli_value *const *shape) {
    if (!kv) return NULL;
    state_type type;
    bool ready = kv_enter(kv, "pli_kv_state", layer) && read_type(kv, dtype, rank, shape, &type);
    kv_layer *claimed = ready ? kv_claim_layer(kv, layer, true) : NULL;
    pli_value *states =
        claimed ? kv_with_batch_axes(&kv->tokens, begin_layer(kv, claimed, &type)) : NULL;
    pli_scope_pop(kv->graph);
    return states;
}

static void set_state(const pli_kv *kv, kv_layer *layer, pli_value *next) {
    if (!layer || !layer->old_state || layer->advances != kv->advances)
        pli_graph_fail(kv->graph, "call pli_kv_state first, once for each pli_kv_advance");
    else if (pli_block_depth(kv->graph) != kv->tokens.depth)
        pli_graph_fail(kv->graph, "a state must be set in the same loop or condition as its "
                                  "pli_kv_advance");
    else if (!has_type_of(next, kv_with_batch_axes(&kv->tokens, layer->old_state)))
        pli_graph_fail(kv->graph, "the next state must have the dtype and the shape of the one "
                                  "that pli_kv_state gave");
    else
        end_layer(kv, layer, kv_with_rows(&kv->tokens, next));
}

pli_status pli_kv_set_state(pli_kv *kv, const char *layer, pli_value *next) {
    if (!kv) {
        pli_graph_fail(pli_graph_of(next), "pli_kv_set_state: the cache is NULL");
        return pli_graph_status(pli_graph_of(next));
    }
    if (kv_enter(kv, "pli_kv_set_state", layer)) set_state(kv, kv_find_layer(kv, layer), next);
    pli_scope_pop(kv->graph);
    return pli_graph_status(kv->graph);
}

/* ---- The recurrent ops take ragged rows, so dense ones are laid end to end ---- */

static pli_value *row_offsets(const pli_kv *kv) {
    const kv_tokens *tokens = &kv->tokens;
    if (tokens->offsets) return pli_cast(tokens->offsets, PLI_I64);
    pli_value *end = pli_add(tokens->rows, pli_int(kv->graph, 1));
    return pli_mul(pli_arange(pli_int(kv->graph, 0), end), tokens->shape[tokens->rank - 1]);
}

static pli_value *end_to_end(const kv_tokens *tokens, pli_value *x) {
    return tokens->offsets || !x ? x : pli_flatten(x, 0, 1);
}

static pli_value *as_given(const kv_tokens *tokens, pli_value *x) {
    if (!tokens->offsets)
        x = pli_unflatten(x, 0, PLI_VALUES(tokens->rows, tokens->shape[tokens->rank - 1]));
    return kv_with_batch_axes(tokens, kv_without_padding(tokens, x));
}

/* ---- Convolution ---- */

static pli_value *interleave(pli_value *even, pli_value *odd) {
    pli_value *pairs = pli_concat(1, PLI_VALUES(pli_unsqueeze(even, 1), pli_unsqueeze(odd, 1)));
    return pli_flatten(pairs, 0, 1);
}

/* A row's history must end at its last real token, so its padding runs as a row of its own. */
static pli_value *convolve_padded(const pli_kv *kv, pli_value *x, pli_value *taps,
                                  pli_value **history) {
    const kv_tokens *tokens = &kv->tokens;
    pli_value *offsets = row_offsets(kv), *one = pli_int(kv->graph, 1);
    pli_value *zero = pli_int(kv->graph, 0), *firsts = pli_narrow(offsets, 0, zero, tokens->rows);
    pli_value *ends = pli_add(firsts, pli_sub(tokens->lengths, tokens->starts));
    offsets = pli_concat(
        0, PLI_VALUES(interleave(firsts, ends), pli_narrow(offsets, 0, tokens->rows, one)));
    pli_value *y = pli_causal_conv(x, taps, offsets, interleave(*history, *history), history);
    *history = pli_unflatten(*history, 0, PLI_VALUES(tokens->rows, pli_int(kv->graph, 2)));
    *history = pli_squeeze(pli_narrow(*history, 1, zero, one), 1);
    return y;
}

static pli_value *convolve(pli_kv *kv, const char *name, pli_value *x, pli_value *taps) {
    const kv_tokens *tokens = &kv->tokens;
    x = end_to_end(tokens, kv_read_tokens(kv, "x", x, 1));
    if (pli_graph_of(taps) != kv->graph || pli_rank(taps) != 2)
        return pli_graph_fail(kv->graph, "taps are [channels, width]");
    pli_value *shape[] = {pli_sub(pli_dim(taps, 1), pli_int(kv->graph, 1)), pli_dim(taps, 0)};
    state_type type;
    kv_layer *layer = x && read_type(kv, pli_dtype_of(x), 2, shape, &type)
                          ? kv_claim_layer(kv, name, true)
                          : NULL;
    if (!layer) return NULL;
    if (kv->lifetime == PLI_KV_UNCACHED)
        return as_given(tokens, pli_causal_conv(x, taps, row_offsets(kv), NULL, NULL));
    pli_value *history = begin_layer(kv, layer, &type);
    pli_value *y = tokens->real ? convolve_padded(kv, x, taps, &history)
                                : pli_causal_conv(x, taps, row_offsets(kv), history, &history);
    if (!y) return NULL;
    end_layer(kv, layer, history);
    return as_given(tokens, y);
}

pli_value *pli_kv_causal_conv(pli_kv *kv, const char *layer, pli_value *x, pli_value *taps) {
    if (!kv) return pli_graph_fail(pli_graph_of(x), "pli_kv_causal_conv: the cache is NULL");
    pli_value *y = kv_enter(kv, "pli_kv_causal_conv", layer) ? convolve(kv, layer, x, taps) : NULL;
    pli_scope_pop(kv->graph);
    return y;
}

/* ---- Linear attention ---- */

/* Padding has zeros for its key, its decay's logarithm and its beta, which change no state. */
static pli_value *read_gate(const pli_kv *kv, pli_value *gate, pli_value *heads) {
    if (!gate) return NULL;
    const kv_tokens *tokens = &kv->tokens;
    pli_value *shape[PLI_MAX_RANK];
    memcpy(shape, tokens->shape, sizeof shape);
    shape[tokens->rank] = heads;
    gate = kv_with_rows(tokens, pli_expand(gate, tokens->rank + 1, shape));
    return end_to_end(tokens, kv_without_padding(tokens, gate));
}

/* The kernel reads and writes a caller-owned pool where it lies. */
static pli_value *scan(const pli_kv *kv, kv_layer *layer, const state_type *type, pli_value *q,
                       pli_value *k, pli_value *v, pli_linear_attention_options *options) {
    if (kv->lifetime == PLI_KV_UNCACHED) return pli_linear_attention(q, k, v, options, NULL);
    pli_value *next = NULL;
    if (kv->lifetime == PLI_KV_CALL_SCOPED) {
        options->states = begin_layer(kv, layer, type);
        pli_value *y = pli_linear_attention(q, k, v, options, &next);
        if (y) end_layer(kv, layer, next);
        return y;
    }
    pli_variable *pool = pool_of(kv, layer, type);
    options->states = pli_read(pool);
    options->read_slots = pages_to_read(kv);
    options->write_slots = table_column(kv, KV_NEW_STATE);
    pli_value *y = pli_linear_attention(q, k, v, options, &next);
    pli_write(pool, next);
    kv_commit_if_complete(kv);
    return y;
}

static pli_value *attend(pli_kv *kv, const char *name, pli_value *q, pli_value *k, pli_value *v,
                         const pli_linear_attention_options *given) {
    const kv_tokens *tokens = &kv->tokens;
    pli_linear_attention_options options;
    if (options_read(&options, sizeof options, given, "pli_linear_attention_options") != PLI_OK)
        return pli_graph_fail(kv->graph, "%s", pli_last_error());
    if (options.offsets || options.states || options.read_slots || options.write_slots)
        return pli_graph_fail(kv->graph, "the cache sets offsets, states and their slots; give "
                                         "offsets to pli_kv_advance");
    q = end_to_end(tokens, kv_read_tokens(kv, "q", q, 2));
    k = end_to_end(tokens, kv_read_tokens(kv, "k", k, 2));
    v = end_to_end(tokens, kv_read_tokens(kv, "v", v, 2));
    if (!q || !k || !v) return NULL;
    bool wide =
        pli_dtype_of(q) == PLI_F64 || pli_dtype_of(k) == PLI_F64 || pli_dtype_of(v) == PLI_F64;
    pli_value *shape[] = {pli_dim(v, 1), pli_dim(k, 2), pli_dim(v, 2)};
    state_type type;
    kv_layer *layer = read_type(kv, wide ? PLI_F64 : PLI_F32, 3, shape, &type)
                          ? kv_claim_layer(kv, name, true)
                          : NULL;
    if (!layer) return NULL;
    options.size = sizeof options;
    options.offsets = row_offsets(kv);
    options.log_decay = read_gate(kv, options.log_decay, shape[0]);
    options.beta = read_gate(kv, options.beta, shape[0]);
    return as_given(tokens, scan(kv, layer, &type, q, k, v, &options));
}

pli_value *pli_kv_linear_attention(pli_kv *kv, const char *layer, pli_value *q, pli_value *k,
                                   pli_value *v, const pli_linear_attention_options *options) {
    if (!kv) return pli_graph_fail(pli_graph_of(q), "pli_kv_linear_attention: the cache is NULL");
    pli_value *y =
        kv_enter(kv, "pli_kv_linear_attention", layer) ? attend(kv, layer, q, k, v, options) : NULL;
    pli_scope_pop(kv->graph);
    return y;
}
