/* Attention through a KV cache, and access to the cached keys and values for custom attention. */
#include "base/options.h"
#include "nn/kv/graph.h"

static bool append_both(pli_kv *kv, const char *name, const kv_slots *slots,
                        pli_value *both[KV_ATTENTION_KINDS]) {
    kv_layer *layer = kv_claim_layer(kv, name, false);
    for (kv_kind kind = 0; layer && kind <= KV_VALUES; kind++)
        kv_append(kv, layer, kind, slots,
                  kv_read_tokens(kv, kind == KV_KEYS ? "k" : "v", both[kind], 2), both);
    kv_commit_if_complete(kv);
    return layer && both[KV_KEYS] && both[KV_VALUES];
}

/* ---- Attention ---- */

/* Flattens the batch axes of a mask or a bias into one axis of rows. */
static pli_value *scores_with_rows(const kv_tokens *tokens, pli_value *x) {
    int batch_rank = tokens->rank - 1;
    if (pli_rank(x) <= 3 || batch_rank == 0) return x;
    pli_value *shape[PLI_MAX_RANK];
    for (int axis = 0; axis < batch_rank + 3; axis++)
        shape[axis] = axis < batch_rank ? tokens->shape[axis] : pli_dim(x, axis - batch_rank - 3);
    return kv_with_rows(tokens, pli_expand(x, batch_rank + 3, shape));
}

/* Dropout numbers the keys from a page table's first column, so a table that starts at another
 * origin needs another random key. */
static pli_value *key_for_origins(const kv_tokens *tokens, pli_value *key, pli_value *origins) {
    pli_value *zero = pli_int(pli_graph_of(key), 0);
    key = pli_cast(key, PLI_I64);
    key = pli_rank(key) ? pli_flatten(key, 0, -1)
                        : pli_random_bits(key, pli_arange(zero, tokens->rows));
    return pli_where(pli_eq(origins, zero), key, pli_random_bits(key, origins));
}

static pli_value *attend(pli_kv *kv, const char *layer, pli_value *q, pli_value *k, pli_value *v,
                         const pli_attention_options *given) {
    const kv_tokens *tokens = &kv->tokens;
    pli_attention_options options;
    if (options_read(&options, sizeof options, given, "pli_attention_options") != PLI_OK)
        return pli_graph_fail(kv->graph, "%s", pli_last_error());
    if (options.query_offsets || options.key_offsets || options.key_lengths || options.page_table)
        return pli_graph_fail(kv->graph, "the cache sets offsets, key_lengths and page_table; give "
                                         "offsets to pli_kv_advance");
    if (options.key_scales || options.value_scales)
        return pli_graph_fail(
            kv->graph, "the cache sets key_scales and value_scales; give pli_kv_new the dtype i8");
    kv_slots slots = kv_slots_for(kv, options.window);
    pli_value *both[KV_ATTENTION_KINDS] = {k, v};
    if (!append_both(kv, layer, &slots, both)) return NULL;

    options.size = sizeof options;
    options.causal = true;
    options.mask = scores_with_rows(tokens, options.mask);
    options.bias = scores_with_rows(tokens, options.bias);
    options.query_offsets = tokens->offsets;
    options.page_table = slots.table;
    if (both[KV_KEY_SCALES]) {
        options.key_scales = pli_squeeze(both[KV_KEY_SCALES], -1);
        options.value_scales = pli_squeeze(both[KV_VALUE_SCALES], -1);
    }
    if (kv->lifetime != PLI_KV_UNCACHED) options.key_lengths = tokens->ends;
    if (slots.origins) {
        options.key_lengths = pli_max(pli_sub(tokens->ends, slots.origins), pli_int(kv->graph, 0));
        if (options.dropout_key)
            options.dropout_key = key_for_origins(tokens, options.dropout_key, slots.origins);
    }
    pli_value *attended =
        pli_attention(kv_read_tokens(kv, "q", q, 2), both[KV_KEYS], both[KV_VALUES], &options);
    return kv_with_batch_axes(tokens, kv_without_padding(tokens, attended));
}

pli_value *pli_kv_attention(pli_kv *kv, const char *layer, pli_value *q, pli_value *k, pli_value *v,
                            const pli_attention_options *options) {
    if (!kv) return pli_graph_fail(pli_graph_of(q), "pli_kv_attention: the cache is NULL");
    pli_value *attended =
        kv_enter(kv, "pli_kv_attention", layer) ? attend(kv, layer, q, k, v, options) : NULL;
    pli_scope_pop(kv->graph);
    return attended;
}

/* ---- For attention of the caller's own ---- */

/* Whether a key at one position is seen by some query from `first` up to `end`. */
static pli_value *is_seen(pli_value *key, pli_value *first, pli_value *end, pli_value *window) {
    pli_value *earlier = pli_lt(key, end);
    return window ? pli_and(earlier, pli_lt(pli_sub(first, key), window)) : earlier;
}

static pli_value *key_positions(const pli_kv *kv, pli_value *window) {
    pli_graph *graph = kv->graph;
    const kv_tokens *tokens = &kv->tokens;
    kv_slots slots = kv_slots_for(kv, window);
    pli_value *query = pli_unsqueeze(tokens->position, -1);
    pli_value *key = pli_arange(pli_int(graph, 0), slots.count);
    if (slots.origins)
        key = pli_add(key, pli_unsqueeze(kv_for_each_token(tokens, slots.origins), -1));
    if (kv->lifetime == PLI_KV_UNCACHED && tokens->offsets) /* the keys of all rows, end to end */
        key = pli_where(pli_eq(pli_unsqueeze(tokens->row, 1), tokens->row), tokens->position,
                        pli_int(graph, -1));
    pli_value *seen = is_seen(key, query, pli_add(query, pli_int(graph, 1)), window);
    if (tokens->real) seen = pli_and(seen, pli_unsqueeze(tokens->real, -1));
    return kv_with_batch_axes(tokens, pli_where(seen, key, pli_int(graph, -1)));
}

pli_value *pli_kv_key_positions(pli_kv *kv, pli_value *window) {
    if (!kv) return NULL;
    pli_value *positions =
        kv_enter(kv, "pli_kv_key_positions", NULL) ? key_positions(kv, window) : NULL;
    pli_scope_pop(kv->graph);
    return positions;
}

static void read_history(pli_kv *kv, const char *layer, pli_value *window,
                         pli_value *both[KV_ATTENTION_KINDS]) {
    const kv_tokens *tokens = &kv->tokens;
    if (tokens->offsets) pli_graph_fail(kv->graph, "ragged rows have no common axis of keys");
    kv_slots slots = kv_slots_for(kv, window);
    if (!append_both(kv, layer, &slots, both)) return;
    pli_value *zero = pli_int(kv->graph, 0), *key = pli_arange(zero, slots.count);
    if (slots.origins) key = pli_add(key, pli_unsqueeze(slots.origins, 1));
    pli_value *live =
        is_seen(key, pli_unsqueeze(tokens->starts, 1), pli_unsqueeze(tokens->lengths, 1), window);
    live = pli_unsqueeze(pli_unsqueeze(live, -1), -1);
    for (kv_kind kind = 0; kind <= KV_VALUES; kind++) {
        both[kind] = kv_dequantize(both[kind], both[kv_scales_of(kind)]);
        if (slots.table) both[kind] = pli_flatten(pli_gather(both[kind], 0, slots.table), 1, 2);
        both[kind] = kv_with_batch_axes(tokens, pli_where(live, both[kind], zero));
    }
}

pli_status pli_kv_history(pli_kv *kv, const char *layer, pli_value *k, pli_value *v,
                          pli_value *window, pli_value **keys, pli_value **values) {
    pli_graph *graph = kv ? kv->graph : pli_graph_of(k);
    pli_value *both[KV_ATTENTION_KINDS] = {k, v};
    if (!kv || !keys || !values) {
        pli_graph_fail(graph, "pli_kv_history: the cache or a place for a result is NULL");
    } else {
        if (kv_enter(kv, "pli_kv_history", layer)) read_history(kv, layer, window, both);
        pli_scope_pop(graph);
    }
    pli_status status = pli_graph_status(graph);
    if (keys) *keys = status == PLI_OK ? both[KV_KEYS] : NULL;
    if (values) *values = status == PLI_OK ? both[KV_VALUES] : NULL;
    return status;
}
