/* One definition of the model, which the family's table and the configuration fill in. */
#include "lm/transformer.h"

#include "pliant_nn.h"

#include <stdio.h>

enum { NO_LAYER = -1 };

static const char frequencies_name[] = "rope.frequencies";

static pli_value *parameter(const transformer *net, int layer, const char *module, const char *kind,
                            int rank, const int64_t *shape) {
    char name[WEIGHT_NAME_BYTES];
    const char *blocks = net->config->family->modules->blocks;
    if (layer == NO_LAYER)
        snprintf(name, sizeof name, "%s.%s", module, kind);
    else
        snprintf(name, sizeof name, "%s.%d.%s.%s", blocks, layer, module, kind);
    return net->weights.declare(net->weights.context, net->graph, name, rank, shape);
}

static pli_value *table(const transformer *net, const char *module, int64_t rows) {
    return parameter(net, NO_LAYER, module, "weight", 2, (int64_t[]){rows, net->config->width});
}

static int64_t last_size(pli_value *x) {
    int64_t size = 0;
    pli_constant_size(pli_dim(x, -1), &size);
    return size;
}

static pli_value *linear(const transformer *net, int layer, const char *module, pli_value *x,
                         int64_t out, bool biased) {
    if (!x) return NULL;
    bool transposed = net->config->family->transposed_linear;
    int64_t in = last_size(x), shape[] = {transposed ? in : out, transposed ? out : in};
    pli_value *weight = parameter(net, layer, module, "weight", 2, shape);
    pli_value *y = transposed ? pli_matmul(x, weight) : pli_linear(x, weight, NULL);
    return biased ? pli_add(y, parameter(net, layer, module, "bias", 1, &out)) : y;
}

static pli_value *norm(const transformer *net, int layer, const char *module, pli_value *x) {
    if (!x) return NULL;
    int64_t size = last_size(x);
    pli_value *weight = parameter(net, layer, module, "weight", 1, &size);
    if (!net->config->family->layer_norm) return pli_rms_norm(x, weight, net->config->epsilon);
    pli_value *bias = parameter(net, layer, module, "bias", 1, &size);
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
    return pli_rope(x, positions, pli_state(net->graph, frequencies_name, type));
}

static pli_value *attention(const transformer *net, int layer, pli_value *x, pli_value *positions) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *heads[PROJECTIONS];
    project(net, layer, x, heads);
    if (config->family->head_norms) {
        heads[Q] = norm(net, layer, modules->q_norm, heads[Q]);
        heads[K] = norm(net, layer, modules->k_norm, heads[K]);
    }
    pli_value *q = rotate(net, heads[Q], positions), *k = rotate(net, heads[K], positions);
    int window = config->layers[layer].window;
    pli_attention_options options = {
        .size = sizeof options,
        .causal = true,
        .window = window ? pli_int(net->graph, window) : NULL,
        .scale = pli_float(net->graph, config->layers[layer].scale),
    };
    pli_value *mixed =
        net->attention.attend(net->attention.context, layer, q, k, heads[V], options);
    return linear(net, layer, modules->attention_out, pli_flatten(mixed, 1, 2), config->width,
                  config->out_bias);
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

static pli_value *embed(const transformer *net, const char *module, int rows, pli_value *indices) {
    return pli_cast(pli_gather(table(net, module, rows), 0, indices), PLI_F32);
}

pli_value *transformer_trunk(const transformer *net, pli_value *ids, pli_value *positions) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *x = embed(net, modules->token_embedding, config->vocabulary, ids);
    if (modules->position_embedding)
        x = pli_add(x, embed(net, modules->position_embedding, config->positions, positions));
    for (int layer = 0; x && layer < config->layer_count; layer++) {
        pli_scope_push(net->graph, "%s.%d", modules->blocks, layer);
        x = pli_add(x,
                    attention(net, layer, norm(net, layer, modules->attention_norm, x), positions));
        x = pli_add(x, mlp(net, layer, norm(net, layer, modules->mlp_norm, x)));
        pli_scope_pop(net->graph);
    }
    return x;
}

pli_value *transformer_logits(const transformer *net, pli_value *hidden) {
    const model_config *config = net->config;
    const family_modules *modules = config->family->modules;
    pli_value *x = norm(net, NO_LAYER, modules->final_norm, hidden);
    const char *head = config->tied ? modules->token_embedding : modules->head;
    return pli_linear(x, table(net, head, config->vocabulary), NULL);
}

pli_status transformer_store_constants(const model_config *config, pli_store *store) {
    if (!config->frequencies) return PLI_OK;
    int64_t count = config->head_size / 2;
    pli_tensor tensor = {.data = config->frequencies, .dtype = PLI_F32, .rank = 1, .shape = &count};
    return pli_store_set(store, frequencies_name, &tensor, PLI_NO_DTYPE);
}
