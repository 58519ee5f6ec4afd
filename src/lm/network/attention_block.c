/* Self-attention: over the cache in a decoder, and within each row in an encoder. */
#include "lm/network/blocks.h"

#include <stdio.h>

projections attention_project(const network *net, int layer, pli_value *x) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    int64_t q = (int64_t)config->heads * config->head_size;
    int64_t kv = (int64_t)config->kv_heads * config->head_size;
    bool biased = config->qkv_bias;
    projections flat;
    if (modules->qkv) {
        pli_value *all =
            network_linear(net, layer, modules->qkv, WEIGHT_LINEAR, x, q + 2 * kv, biased);
        flat.q = columns_of(all, 0, q);
        flat.k = columns_of(all, q, kv);
        flat.v = columns_of(all, q + kv, kv);
    } else {
        flat.q = network_linear(net, layer, modules->q, WEIGHT_LINEAR, x, q, biased);
        flat.k = network_linear(net, layer, modules->k, WEIGHT_LINEAR, x, kv, biased);
        flat.v = network_linear(net, layer, modules->v, WEIGHT_VALUES, x, kv, biased);
    }
    return flat;
}

static bool rotates_whole_heads(const model_config *config, const rope_table *rope) {
    return rope && 2 * rope->count == config->head_size;
}

static pli_value *rotate_by(const network *net, const rope_table *rope, pli_value *x) {
    char type[32];
    snprintf(type, sizeof type, "f32[%d]", rope->count);
    pli_value *rotated = pli_rope(x, net->positions, pli_state(net->graph, rope->name, type));
    if (!rope->for_long_records) return rotated;
    pli_value *is_long = pli_gt(net->lengths, pli_int(net->graph, net->config->long_after));
    return pli_where(pli_unsqueeze(pli_unsqueeze(is_long, 1), 1),
                     rotate_by(net, rope->for_long_records, x), rotated);
}

/* Where whole heads are rotated, the scale of the scores takes the table's gain instead. */
static pli_value *rotate(const network *net, const rope_table *rope, pli_value *x) {
    if (!rope) return x;
    if (rotates_whole_heads(net->config, rope)) return rotate_by(net, rope, x);
    int rotated = 2 * rope->count;
    pli_value *first = times(rotate_by(net, rope, columns_of(x, 0, rotated)), rope->gain);
    pli_value *rest = columns_of(x, rotated, net->config->head_size - rotated);
    return pli_concat(-1, PLI_VALUES(first, rest));
}

static pli_value *queries_or_keys(const network *net, int layer, const char *norm, pli_value *flat,
                                  int heads) {
    pli_value *x = net->config->norms_span_heads
                       ? split_heads(network_norm(net, layer, norm, flat), heads)
                       : network_norm(net, layer, norm, split_heads(flat, heads));
    return rotate(net, net->config->layers[layer].rope, x);
}

static pli_value *round_heads(const network *net, pli_value *x, bool is_cached) {
    if (net->arithmetic == PLI_COMPUTE_BF16 && net->kv_dtype == PLI_BF16)
        return pli_cast(x, PLI_BF16);
    is_cached &= net->imitates_cache && !net->config->family->encoder;
    return is_cached && net->kv_dtype != PLI_F32 ? pli_kv_round(x, net->kv_dtype) : x;
}

static void add_layer_options(const network *net, int layer, pli_attention_options *options) {
    const layer_config *own = &net->config->layers[layer];
    double gain = rotates_whole_heads(net->config, own->rope) ? own->rope->gain : 1;
    options->size = sizeof *options;
    options->causal = !net->config->family->encoder;
    options->window = own->window ? pli_int(net->graph, own->window) : NULL;
    options->scale = pli_float(net->graph, gain * gain * own->scale);
    options->soft_cap = own->soft_cap ? pli_float(net->graph, own->soft_cap) : NULL;
    if (!net->dropout.at[DROP_ATTENTION]) return;
    options->dropout = pli_float(net->graph, net->dropout.at[DROP_ATTENTION]);
    /* The counter is negative, since a row's key and a position make a token's key. */
    options->dropout_key = pli_random_bits(net->row_keys, pli_int(net->graph, -1 - layer));
}

pli_value *attention_attend(const network *net, int layer, projections flat,
                            pli_attention_options options) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *q = queries_or_keys(net, layer, modules->q_norm, flat.q, config->heads);
    pli_value *k = queries_or_keys(net, layer, modules->k_norm, flat.k, config->kv_heads);
    q = round_heads(net, q, false);
    k = round_heads(net, k, true);
    pli_value *v = round_heads(net, split_heads(flat.v, config->kv_heads), true);
    add_layer_options(net, layer, &options);
    if (config->family->encoder || net->key_tokens) {
        options.query_offsets = net->offsets;
        options.key_offsets = net->key_offsets;
        k = only_tokens(net->key_tokens, k);
        v = only_tokens(net->key_tokens, v);
        return pli_flatten(pli_attention(q, k, v, &options), 1, 2);
    }
    char name[WEIGHT_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%d", modules->blocks, layer);
    return pli_flatten(pli_kv_attention(net->kv, name, q, k, v, &options), 1, 2);
}

pli_value *attention_output(const network *net, int layer, pli_value *attended, pli_value *kept) {
    const model_config *config = net->config;
    return network_linear(net, layer, config->family->modules->attention_out, WEIGHT_RESIDUAL,
                          only_tokens(kept, attended), config->width, config->out_bias);
}

pli_value *attention_block(const network *net, int layer, pli_value *x, pli_value *kept) {
    projections flat = attention_project(net, layer, x);
    pli_value *attended = attention_attend(net, layer, flat, (pli_attention_options){0});
    return attention_output(net, layer, attended, kept);
}
