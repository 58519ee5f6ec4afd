/* Linear layers, norms and embeddings over a model's weights and its adapter. */
#include "lm/network/network.h"

#include "base/scalar.h"
#include "lm/network/custom.h"

#include <stdio.h>
#include <string.h>

static pli_value *row_ends(const network *net) {
    return pli_slice(net->offsets, 0, pli_int(net->graph, 1), NULL, 1);
}

/* A token's row is the number of rows that end at or before it. */
pli_value *network_row_of_each_token(const network *net) {
    pli_value *zero = pli_int(net->graph, 0), *one = pli_int(net->graph, 1);
    pli_value *tokens = pli_dim(net->ids, 0);
    pli_value *ends = pli_index_add(pli_full(zero, PLI_I64, PLI_VALUES(pli_add(tokens, one))), 0,
                                    row_ends(net), one);
    return pli_narrow(pli_cumsum(ends, 0), 0, zero, tokens);
}

static pli_value *row_length_of_each_token(const network *net) {
    pli_value *starts = pli_slice(net->offsets, 0, NULL, pli_int(net->graph, -1), 1);
    return pli_gather(pli_sub(row_ends(net), starts), 0, network_row_of_each_token(net));
}

void network_start(network *net, pli_kv_lifetime lifetime, pli_value *ids, pli_value *offsets) {
    /* A defined model calls the cache itself, so only the cache can round its keys and values. */
    bool rounds =
        lifetime != PLI_KV_UNCACHED || (net->imitates_cache && custom_definition(net->config));
    pli_kv_options cache = {.size = sizeof cache, .dtype = rounds ? net->kv_dtype : PLI_NO_DTYPE};
    pli_kv_advance_options rows = {.size = sizeof rows, .offsets = offsets};
    net->ids = ids;
    net->offsets = offsets;
    net->kv = pli_kv_new(net->graph, lifetime, &cache);
    net->positions = pli_kv_advance(net->kv, ids, 0, &rows);
    if (net->config->long_after && ids && offsets) net->lengths = row_length_of_each_token(net);
}

/* ---- Shapes ---- */

static int64_t last_size(pli_value *x) {
    int64_t size = 0;
    pli_constant_size(pli_dim(x, -1), &size);
    return size;
}

pli_value *columns_of(pli_value *x, int64_t start, int64_t size) {
    if (!x) return NULL;
    return pli_narrow(x, -1, pli_int(pli_graph_of(x), start), pli_int(pli_graph_of(x), size));
}

pli_value *split_heads(pli_value *x, int64_t heads) {
    if (!x) return NULL;
    pli_graph *graph = pli_graph_of(x);
    return pli_unflatten(x, -1,
                         PLI_VALUES(pli_int(graph, heads), pli_int(graph, last_size(x) / heads)));
}

pli_value *times(pli_value *x, double factor) {
    return !x || factor == 1 ? x : pli_mul(x, pli_float(pli_graph_of(x), factor));
}

/* ---- Weights ---- */

const char *network_module_base(const model_config *config) {
    if (config->task == TASK_TRUNK) return config->wrapper ? WRAPPED_TRUNK : "";
    bool is_wrapped =
        config->task == TASK_CLASSIFIER ? config->wrapper != NULL : config->generates_wrapped;
    return is_wrapped ? WRAPPED_BASE : config->family->modules->base;
}

weight_spec network_describe(const network *net, int layer, const char *module, weight_role role,
                             int64_t rows, int64_t columns) {
    const family_modules *modules = net->config->family->modules;
    weight_spec weight = {.role = role,
                          .layer = layer < 0 ? NO_LAYER : layer,
                          .rank = columns ? 2 : 1,
                          .shape = {rows, columns}};
    char path[WEIGHT_NAME_BYTES];
    if (layer < 0)
        snprintf(path, sizeof path, "%s", module);
    else
        snprintf(path, sizeof path, "%s.%d.%s", modules->blocks, layer, module);
    bool in_base = layer != IN_HEAD;
    snprintf(weight.module, sizeof weight.module, "%s%.72s",
             in_base ? network_module_base(net->config) : "", path);
    snprintf(weight.name, sizeof weight.name, "%s%.72s.%s", in_base ? modules->base : "", path,
             role == WEIGHT_BIAS ? "bias" : "weight");
    return weight;
}

pli_value *network_declare(const network *net, weight_spec weight) {
    return net->weights.declare(net->weights.context, net->graph, &weight);
}

pli_value *network_parameter(const network *net, int layer, const char *module, const char *name,
                             int rank, const int64_t *shape) {
    weight_spec weight = network_describe(net, layer, module, WEIGHT_PARAMETER, 0, 0);
    char *ending = strrchr(weight.name, '.') + 1;
    snprintf(ending, sizeof weight.name - (size_t)(ending - weight.name), "%s", name);
    weight.rank = rank;
    memcpy(weight.shape, shape, (size_t)rank * sizeof *shape);
    return pli_cast(network_declare(net, weight), PLI_F32);
}

static pli_value *vector(const network *net, int layer, const char *module, weight_role role,
                         int64_t size) {
    return network_declare(net, network_describe(net, layer, module, role, size, 0));
}

bool network_runs_in_bf16(const network *net, const weight_spec *weight) {
    return net->arithmetic == PLI_COMPUTE_BF16 &&
           !net->weights.is_quantized(net->weights.context, weight);
}

/* ---- Dropout and adapters ---- */

pli_value *network_drop(const network *net, dropout_place place, int64_t use, pli_value *x) {
    double rate = net->dropout.at[place];
    if (!rate) return x;
    return pli_dropout(x, pli_float(net->graph, rate),
                       pli_random_bits(net->token_keys, pli_int(net->graph, use)));
}

static int64_t use_by(const char *module) {
    int64_t use = 0;
    for (; *module; module++) use = random_bits(use, *module);
    return use;
}

static pli_value *product(const network *net, pli_value *a, pli_value *b) {
    return net->arithmetic == PLI_COMPUTE_BF16 ? pli_matmul_bf16(a, b) : pli_matmul(a, b);
}

static bool find_lora(const network *net, const weight_spec *spec, lora_values *lora) {
    return net->weights.declare_lora(net->weights.context, net->graph, spec, lora);
}

bool network_has_lora(const network *net, const weight_spec *weight) {
    return find_lora(net, weight, &(lora_values){0});
}

/* Adds to a layer's result y what its adapter makes of `narrow`, which has passed through a. */
static pli_value *add_lora(const network *net, const lora_values *lora, pli_value *narrow,
                           pli_value *y) {
    return pli_add(y, product(net, pli_mul(narrow, pli_float(net->graph, lora->scale)), lora->b));
}

/* ---- Layers ---- */

pli_value *network_linear(const network *net, int layer, const char *module, weight_role role,
                          pli_value *x, int64_t out, bool biased) {
    if (!x) return NULL;
    bool transposed = layer >= 0 && net->config->family->transposed_linear;
    int64_t in = last_size(x);
    weight_spec spec =
        network_describe(net, layer, module, role, transposed ? in : out, transposed ? out : in);
    pli_value *weight = network_declare(net, spec);
    if (!transposed) weight = pli_transpose(weight, 0, 1);
    pli_value *y = network_runs_in_bf16(net, &spec) ? pli_matmul_bf16(x, weight)
                                                    : pli_matmul(pli_cast(x, PLI_F32), weight);
    if (biased) y = pli_add(y, vector(net, layer, module, WEIGHT_BIAS, out));
    lora_values lora;
    if (!y || !find_lora(net, &spec, &lora)) return y;
    x = network_drop(net, DROP_LORA, use_by(spec.module), x);
    return add_lora(net, &lora, product(net, x, lora.a), y);
}

pli_value *network_norm(const network *net, int layer, const char *module, pli_value *x) {
    if (!x || !module) return x;
    const model_config *config = net->config;
    int64_t size = last_size(x);
    pli_value *gain = vector(net, layer, module, WEIGHT_GAIN, size);
    if (config->family->norm == NORM_RMS_FROM_ONE)
        gain = pli_add(pli_cast(gain, PLI_F32), pli_float(net->graph, 1));
    if (config->family->norm != NORM_LAYER) return pli_rms_norm(x, gain, config->epsilon);
    pli_value *bias = config->norm_bias ? vector(net, layer, module, WEIGHT_BIAS, size) : NULL;
    return pli_layer_norm(x, gain, bias, config->epsilon);
}

static pli_value *take_rows(pli_value *rows, pli_value *indices, int padding) {
    pli_value *x = pli_cast(pli_gather(rows, 0, indices), PLI_F32);
    if (!x || padding < 0) return x;
    pli_value *is_padding = pli_eq(indices, pli_int(pli_graph_of(x), padding));
    return pli_where(pli_unsqueeze(is_padding, 1), pli_stop_gradient(x), x);
}

pli_value *network_look_up(const network *net, weight_spec table, pli_value *indices, int padding) {
    pli_value *x = take_rows(network_declare(net, table), indices, padding);
    lora_values lora;
    if (!x || !find_lora(net, &table, &lora)) return x;
    return add_lora(net, &lora, take_rows(lora.a, indices, padding), x);
}
