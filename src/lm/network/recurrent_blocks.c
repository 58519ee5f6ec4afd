/* The short convolution and Gated DeltaNet, over the cache's states. */
#include "lm/network/recurrent_blocks.h"

#include "pliant_math.h"
#include "pliant_nn.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    char text[WEIGHT_NAME_BYTES];
} state_name;

static state_name name_of(const network *net, int layer, const char *module) {
    state_name name;
    snprintf(name.text, sizeof name.text, "%s.%d.%s", net->config->family->modules->blocks, layer,
             module);
    return name;
}

static pli_value *vector_of(const network *net, int layer, const char *module, const char *name,
                            int64_t size) {
    return network_parameter(net, layer, module, name, 1, &size);
}

/* The weight is that of a depthwise Conv1d: [channels, 1, width]. */
static pli_value *convolve(const network *net, int layer, const char *module, pli_value *x,
                           int64_t channels) {
    const recurrent_settings *own = net->config->own;
    const int64_t shape[] = {channels, 1, own->conv_width};
    pli_value *taps = pli_squeeze(network_parameter(net, layer, module, "weight", 3, shape), 1);
    return pli_kv_causal_conv(net->kv, name_of(net, layer, module).text, x, taps);
}

/* ---- The short convolution ---- */

pli_value *short_conv_block(const network *net, int layer, pli_value *x, pli_value *kept) {
    bool biased = ((const recurrent_settings *)net->config->own)->biased;
    int64_t width = net->config->width;
    pli_value *all =
        network_linear(net, layer, "conv.in_proj", WEIGHT_LINEAR, x, 3 * width, biased);
    pli_value *gate_before = columns_of(all, 0, width), *gate_after = columns_of(all, width, width);
    pli_value *y = pli_mul(gate_before, columns_of(all, 2 * width, width));
    y = convolve(net, layer, "conv.conv", y, width);
    if (biased)
        y = pli_add(y, network_declare(
                           net, network_describe(net, layer, "conv.conv", WEIGHT_BIAS, width, 0)));
    y = only_tokens(kept, pli_mul(gate_after, y));
    return network_linear(net, layer, "conv.out_proj", WEIGHT_RESIDUAL, y, width, biased);
}

/* ---- Gated DeltaNet ---- */

/* Past 20, the result is x to f32's precision, and the exponential could overflow. */
static pli_value *softplus(const network *net, pli_value *x) {
    pli_value *limit = pli_float(net->graph, 20);
    return pli_where(pli_gt(x, limit), x, pli_log1p(pli_exp(pli_min(x, limit))));
}

/* Splits x into heads of length `length`. */
static pli_value *normalized_heads(const network *net, pli_value *x, int heads, double length) {
    x = split_heads(x, heads);
    pli_value *squares = pli_unsqueeze(pli_sum(pli_mul(x, x), -1), -1);
    return pli_mul(x, times(pli_rsqrt(pli_add(squares, pli_float(net->graph, 1e-6))), length));
}

static pli_linear_attention_options delta_gates(const network *net, int layer, pli_value *x) {
    int heads = ((const recurrent_settings *)net->config->own)->value_heads;
    pli_value *b =
        network_linear(net, layer, "linear_attn.in_proj_b", WEIGHT_DENSE, x, heads, false);
    pli_value *a =
        network_linear(net, layer, "linear_attn.in_proj_a", WEIGHT_DENSE, x, heads, false);
    pli_value *step =
        softplus(net, pli_add(a, vector_of(net, layer, "linear_attn", "dt_bias", heads)));
    pli_value *rate = pli_exp(vector_of(net, layer, "linear_attn", "A_log", heads));
    return (pli_linear_attention_options){.size = sizeof(pli_linear_attention_options),
                                          .log_decay = pli_mul(pli_neg(rate), step),
                                          .beta = pli_sigmoid(b)};
}

pli_value *gated_delta_block(const network *net, int layer, pli_value *x, pli_value *kept) {
    const model_config *config = net->config;
    const recurrent_settings *own = config->own;
    int64_t keys = (int64_t)own->key_heads * own->key_size;
    int64_t values = (int64_t)own->value_heads * own->value_size, channels = 2 * keys + values;
    pli_value *qkv =
        network_linear(net, layer, "linear_attn.in_proj_qkv", WEIGHT_LINEAR, x, channels, false);
    pli_value *z = network_linear(net, layer, "linear_attn.in_proj_z", WEIGHT_LINEAR,
                                  only_tokens(kept, x), values, false);
    pli_linear_attention_options gates = delta_gates(net, layer, x);

    qkv = config->activation(convolve(net, layer, "linear_attn.conv1d", qkv, channels));
    pli_value *q =
        normalized_heads(net, columns_of(qkv, 0, keys), own->key_heads, 1 / sqrt(own->key_size));
    pli_value *k = normalized_heads(net, columns_of(qkv, keys, keys), own->key_heads, 1);
    pli_value *v = split_heads(columns_of(qkv, 2 * keys, values), own->value_heads);
    pli_value *y =
        pli_kv_linear_attention(net->kv, name_of(net, layer, "linear_attn").text, q, k, v, &gates);

    /* This norm's gain is its weight, whatever kind the family's others are. */
    pli_value *gain = vector_of(net, layer, "linear_attn.norm", "weight", own->value_size);
    y = pli_rms_norm(only_tokens(kept, y), gain, config->epsilon);
    y = pli_flatten(pli_mul(y, pli_silu(split_heads(z, own->value_heads))), 1, 2);
    return network_linear(net, layer, "linear_attn.out_proj", WEIGHT_RESIDUAL, y, config->width,
                          false);
}

bool gated_delta_draw(const char *name, float uniform, float *value) {
    bool is_rate = strstr(name, ".A_log");
    *value = is_rate ? logf(0.01F + (16 - 0.01F) * uniform) : 1;
    return is_rate || strstr(name, ".dt_bias") || strstr(name, ".norm.");
}
