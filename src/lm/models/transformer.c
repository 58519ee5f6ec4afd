/* One definition of the model, which the family's table and the configuration fill in. */
#include "lm/models/transformer.h"

#include "base/scalar.h"
#include "pliant_nn.h"

#include <stdio.h>

/* A matrix, or with no columns a vector. */
static weight_spec describe(const transformer *net, int layer, const char *module, weight_role role,
                            int64_t rows, int64_t columns) {
    const family_modules *modules = net->config->family->modules;
    weight_spec weight = {
        .role = role, .layer = layer, .rank = columns ? 2 : 1, .shape = {rows, columns}};
    const char *base = role == WEIGHT_HEAD ? "" : modules->base;
    if (layer == NO_LAYER)
        snprintf(weight.module, sizeof weight.module, "%s%s", base, module);
    else
        snprintf(weight.module, sizeof weight.module, "%s%s.%d.%s", base, modules->blocks, layer,
                 module);
    snprintf(weight.name, sizeof weight.name, "%s.%s", weight.module,
             role == WEIGHT_BIAS ? "bias" : "weight");
    return weight;
}

static pli_value *declare(const transformer *net, weight_spec weight) {
    return net->weights.declare(net->weights.context, net->graph, &weight);
}

static pli_value *vector(const transformer *net, int layer, const char *module, weight_role role,
                         int64_t size) {
    return declare(net, describe(net, layer, module, role, size, 0));
}

static weight_spec table(const transformer *net, const char *module, weight_role role,
                         int64_t rows) {
    return describe(net, NO_LAYER, module, role, rows, net->config->width);
}

static int64_t last_size(pli_value *x) {
    int64_t size = 0;
    pli_constant_size(pli_dim(x, -1), &size);
    return size;
}

/* A quantised weight rounds its activations by itself. */
static bool runs_in_bf16(const transformer *net, const weight_spec *weight) {
    return net->arithmetic == PLI_COMPUTE_BF16 &&
           !net->weights.is_quantized(net->weights.context, weight);
}

static pli_value *multiply(const transformer *net, pli_value *x, const weight_spec *spec,
                           bool transposed) {
    pli_value *weight = declare(net, *spec);
    if (!transposed) weight = pli_transpose(weight, 0, 1);
    return runs_in_bf16(net, spec) ? pli_matmul_bf16(x, weight)
                                   : pli_matmul(pli_cast(x, PLI_F32), weight);
}

/* `place` tells one use from the others, so that each has its own random numbers. */
static pli_value *drop(const transformer *net, double rate, int64_t place, pli_value *x) {
    if (!rate) return x;
    return pli_dropout(x, pli_float(net->graph, rate),
                       pli_random_bits(net->token_keys, pli_int(net->graph, place)));
}

static int64_t place_of(const char *module) {
    int64_t place = 0;
    for (; *module; module++) place = random_bits(place, *module);
    return place;
}

static pli_value *product(const transformer *net, pli_value *a, pli_value *b) {
    return net->arithmetic == PLI_COMPUTE_BF16 ? pli_matmul_bf16(a, b) : pli_matmul(a, b);
}

static bool find_lora(const transformer *net, const weight_spec *spec, lora_values *lora) {
    return net->weights.declare_lora(net->weights.context, net->graph, spec, lora);
}

/* Adds to a layer's result y what its adapter makes of `narrow`, which has passed through a. */
static pli_value *add_lora(const transformer *net, const lora_values *lora, pli_value *narrow,
                           pli_value *y) {
    return pli_add(y, product(net, pli_mul(narrow, pli_float(net->graph, lora->scale)), lora->b));
}

/* The result of a linear layer with its adapter, given its input x and its own result y. */
static pli_value *adapt(const transformer *net, const weight_spec *spec, pli_value *x,
                        pli_value *y) {
    lora_values lora;
    if (!y || !find_lora(net, spec, &lora)) return y;
    x = drop(net, net->dropout.lora, place_of(spec->module), x);
    return add_lora(net, &lora, product(net, x, lora.a), y);
}

static pli_value *linear(const transformer *net, int layer, const char *module, pli_value *x,
                         int64_t out, bool biased) {
    if (!x) return NULL;
    const model_family *family = net->config->family;
    bool transposed = family->transposed_linear;
    bool residual = module == family->modules->attention_out || module == family->modules->down;
    weight_role role = residual                       ? WEIGHT_RESIDUAL
                       : module == family->modules->v ? WEIGHT_VALUES
                                                      : WEIGHT_LINEAR;
    int64_t in = last_size(x);
    weight_spec spec =
        describe(net, layer, module, role, transposed ? in : out, transposed ? out : in);
    pli_value *y = multiply(net, x, &spec, transposed);
    if (biased) y = pli_add(y, vector(net, layer, module, WEIGHT_BIAS, out));
    return adapt(net, &spec, x, y);
}

static pli_value *norm(const transformer *net, int layer, const char *module, pli_value *x) {
    if (!x) return NULL;
    int64_t size = last_size(x);
    pli_value *weight = vector(net, layer, module, WEIGHT_GAIN, size);
    if (!net->config->family->layer_norm) return pli_rms_norm(x, weight, net->config->epsilon);
    pli_value *bias = vector(net, layer, module, WEIGHT_BIAS, size);
    return pli_layer_norm(x, weight, bias, net->config->epsilon);
}

enum { Q, K, V, PROJECTIONS };

/* x [tokens, width] -> q, k and v, each [tokens, its heads, head size]. */
static void project(const transformer *net, int layer, pli_value *x, pli_value *out[PROJECTIONS]) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_graph *graph = net->graph;
    const char *names[] = {modules->q, modules->k, modules->v};
    int64_t heads[] = {config->heads, config->kv_heads, config->kv_heads}, start = 0;
    int64_t total = (heads[Q] + heads[K] + heads[V]) * config->head_size;
    pli_value *joint =
        modules->qkv ? linear(net, layer, modules->qkv, x, total, config->qkv_bias) : NULL;
    for (int i = 0; i < PROJECTIONS; i++) {
        int64_t size = heads[i] * config->head_size;
        pli_value *flat = modules->qkv
                              ? pli_narrow(joint, 1, pli_int(graph, start), pli_int(graph, size))
                              : linear(net, layer, names[i], x, size, config->qkv_bias);
        out[i] = pli_unflatten(
            flat, 1, PLI_VALUES(pli_int(graph, heads[i]), pli_int(graph, config->head_size)));
        start += size;
    }
}

static pli_value *rotate(const transformer *net, pli_value *x, pli_value *positions) {
    if (!net->config->frequencies) return x;
    char type[32];
    snprintf(type, sizeof type, "f32[%d]", net->config->head_size / 2);
    return pli_rope(x, positions, pli_state(net->graph, TRANSFORMER_CONSTANTS, type));
}

static pli_value *only(pli_value *kept, pli_value *x) { return kept ? pli_gather(x, 0, kept) : x; }

/* The value that a cache would hold. The gradient stays f32, since f16 would lose its small part.
 */
static pli_value *as_if_cached(const transformer *net, pli_value *x) {
    pli_value *rounded = pli_cast(pli_cast(x, net->kv_dtype), PLI_F32);
    return pli_add(x, pli_stop_gradient(pli_sub(rounded, x)));
}

static void round_heads(const transformer *net, pli_value *heads[PROJECTIONS]) {
    bool in_bf16 = net->arithmetic == PLI_COMPUTE_BF16 && net->kv_dtype == PLI_BF16;
    for (int i = 0; i < PROJECTIONS; i++)
        if (in_bf16)
            heads[i] = pli_cast(heads[i], PLI_BF16);
        else if (i != Q && net->imitates_cache && net->kv_dtype != PLI_F32)
            heads[i] = as_if_cached(net, heads[i]);
}

static pli_value *attention(const transformer *net, int layer, pli_value *x, pli_value *positions,
                            pli_value *kept) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *heads[PROJECTIONS];
    project(net, layer, x, heads);
    if (config->family->head_norms) {
        heads[Q] = norm(net, layer, modules->q_norm, heads[Q]);
        heads[K] = norm(net, layer, modules->k_norm, heads[K]);
    }
    heads[Q] = rotate(net, heads[Q], positions);
    heads[K] = rotate(net, heads[K], positions);
    round_heads(net, heads);
    int window = config->layers[layer].window;
    pli_attention_options options = {
        .size = sizeof options,
        .causal = true,
        .window = window ? pli_int(net->graph, window) : NULL,
        .scale = pli_float(net->graph, config->layers[layer].scale),
    };
    if (net->dropout.attention) {
        options.dropout = pli_float(net->graph, net->dropout.attention);
        /* The counter is negative, since a row's key and a position make a token's key. */
        options.dropout_key = pli_random_bits(net->row_keys, pli_int(net->graph, -1 - layer));
    }
    char name[WEIGHT_NAME_BYTES];
    snprintf(name, sizeof name, "%s.%d", modules->blocks, layer);
    pli_value *mixed = pli_kv_attention(net->kv, name, heads[Q], heads[K], heads[V], &options);
    return linear(net, layer, modules->attention_out, only(kept, pli_flatten(mixed, 1, 2)),
                  config->width, config->out_bias);
}

static pli_value *mlp(const transformer *net, int layer, pli_value *x) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    const char *activated = modules->gate ? modules->gate : modules->up;
    pli_value *inner =
        config->activation(linear(net, layer, activated, x, config->mlp_width, config->mlp_bias));
    if (modules->gate)
        inner =
            pli_mul(inner, linear(net, layer, modules->up, x, config->mlp_width, config->mlp_bias));
    return linear(net, layer, modules->down, inner, config->width, config->mlp_bias);
}

/* The row `padding` gets no gradient. It is -1 for none. */
static pli_value *take_rows(pli_value *rows, pli_value *indices, int padding) {
    pli_value *x = pli_cast(pli_gather(rows, 0, indices), PLI_F32);
    if (!x || padding < 0) return x;
    pli_value *is_padding = pli_eq(indices, pli_int(pli_graph_of(x), padding));
    return pli_where(pli_unsqueeze(is_padding, 1), pli_stop_gradient(x), x);
}

static pli_value *look_up(const transformer *net, weight_spec rows, pli_value *indices,
                          int padding) {
    pli_value *x = take_rows(declare(net, rows), indices, padding);
    lora_values lora;
    if (!x || !find_lora(net, &rows, &lora)) return x;
    return add_lora(net, &lora, take_rows(lora.a, indices, padding), x);
}

static pli_value *embed(const transformer *net, pli_value *ids, pli_value *positions) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    weight_spec tokens = table(net, modules->token_embedding, WEIGHT_TOKENS, config->vocabulary);
    pli_value *x = look_up(net, tokens, ids, config->padding_id);
    if (!modules->position_embedding) return x;
    weight_spec places =
        table(net, modules->position_embedding, WEIGHT_POSITIONS, config->positions);
    return pli_add(x, look_up(net, places, positions, -1));
}

pli_value *transformer_trunk(const transformer *net, pli_value *ids, pli_value *positions,
                             pli_value *kept) {
    const family_modules *modules = net->config->family->modules;
    pli_value *x = drop(net, net->dropout.embedding, 0, embed(net, ids, positions));
    for (int layer = 0; x && layer < net->config->layer_count; layer++) {
        pli_scope_push(net->graph, "%s.%d", modules->blocks, layer);
        pli_value *input = x, *normed = norm(net, layer, modules->attention_norm, x);
        pli_value *wanted = layer == net->config->layer_count - 1 ? kept : NULL;
        x = pli_add(only(wanted, x), drop(net, net->dropout.residual, 2 * layer + 1,
                                          attention(net, layer, normed, positions, wanted)));
        normed = norm(net, layer, modules->mlp_norm, x);
        x = pli_add(x, drop(net, net->dropout.residual, 2 * layer + 2, mlp(net, layer, normed)));
        if (net->recompute) x = pli_recompute(x, 1, &input);
        pli_scope_pop(net->graph);
    }
    return x;
}

static pli_value *final_norm(const transformer *net, pli_value *hidden) {
    return norm(net, NO_LAYER, net->config->family->modules->final_norm, hidden);
}

static weight_spec head(const transformer *net) {
    const model_config *config = net->config;
    return table(net, config->family->modules->head, WEIGHT_HEAD, config->vocabulary);
}

pli_value *transformer_logits(const transformer *net, pli_value *hidden) {
    weight_spec spec = head(net);
    pli_value *x = final_norm(net, hidden);
    return adapt(net, &spec, x, multiply(net, x, &spec, false));
}

/* Gives the operands of the fused loss, or false if the head has LoRA: the kernel takes one matrix,
 * and adding the factors to it would unpack the head. */
static bool fuse_head(const transformer *net, pli_value *hidden, pli_value **x,
                      pli_value **weight) {
    weight_spec spec = head(net);
    if (find_lora(net, &spec, &(lora_values){0})) return false;
    *x = final_norm(net, hidden);
    *weight = declare(net, spec);
    if (runs_in_bf16(net, &spec))
        *x = pli_cast(*x, PLI_BF16), *weight = pli_cast(*weight, PLI_BF16);
    return true;
}

pli_value *transformer_log_probs(const transformer *net, pli_value *hidden, pli_value *targets) {
    pli_value *x, *weight;
    if (fuse_head(net, hidden, &x, &weight)) return pli_linear_log_probs(x, weight, NULL, targets);
    return pli_log_probs(transformer_logits(net, hidden), targets);
}

pli_value *transformer_loss(const transformer *net, pli_value *hidden, pli_value *targets) {
    pli_value *x, *weight;
    if (fuse_head(net, hidden, &x, &weight))
        return pli_linear_cross_entropy(x, weight, NULL, targets, NULL);
    return pli_neg(pli_sum(transformer_log_probs(net, hidden, targets), 0));
}

pli_status transformer_store_constants(const model_config *config, pli_store *store) {
    if (!config->frequencies) return PLI_OK;
    int64_t count = config->head_size / 2;
    pli_tensor tensor = {.data = config->frequencies, .dtype = PLI_F32, .rank = 1, .shape = &count};
    return pli_store_set(store, TRANSFORMER_CONSTANTS, &tensor, PLI_NO_DTYPE);
}
