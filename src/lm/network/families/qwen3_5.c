/* Qwen3.5's text model: Gated DeltaNet, and in every few layers attention with a gate on its
 * result. For text, its RoPE over time, height and width is the plain one. */
#include "lm/network/blocks.h"
#include "lm/network/families/llama.h"
#include "lm/network/recurrent_blocks.h"

static const family_modules modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION, LLAMA_HEAD_NORMS,
                                       LLAMA_MLP};

/* Each head of q_proj's result is a query and then its gate. */
static pli_value *gated_attention_block(const network *net, int layer, pli_value *x,
                                        pli_value *kept) {
    const model_config *config = net->config;
    int64_t size = config->head_size, kv = config->kv_heads * size;
    bool biased = config->qkv_bias;
    pli_value *both = split_heads(
        network_linear(net, layer, modules.q, WEIGHT_LINEAR, x, 2 * size * config->heads, biased),
        config->heads);
    projections flat = {.q = pli_flatten(columns_of(both, 0, size), 1, 2)};
    flat.k = network_linear(net, layer, modules.k, WEIGHT_LINEAR, x, kv, biased);
    flat.v = network_linear(net, layer, modules.v, WEIGHT_VALUES, x, kv, biased);
    pli_value *attended = attention_attend(net, layer, flat, (pli_attention_options){0});
    attended =
        pli_mul(split_heads(attended, config->heads), pli_sigmoid(columns_of(both, size, size)));
    return attention_output(net, layer, pli_flatten(attended, 1, 2), kept);
}

static void read_delta_sizes(recurrent_settings *own, settings_file *file) {
    own->conv_width = settings_int(file, file->root, "linear_conv_kernel_dim", 4, 1);
    own->key_heads = settings_int(file, file->root, "linear_num_key_heads", 16, 1);
    own->value_heads = settings_int(file, file->root, "linear_num_value_heads", 32, 1);
    own->key_size = settings_int(file, file->root, "linear_key_head_dim", 128, 1);
    own->value_size = settings_int(file, file->root, "linear_value_head_dim", 128, 1);
    if (own->value_heads % own->key_heads != 0)
        settings_fail(file, PLI_ERROR_FORMAT,
                      "linear_num_value_heads (%d) is not a multiple of linear_num_key_heads (%d)",
                      own->value_heads, own->key_heads);
    if (own->key_size > MOST_HEAD_SIZE || own->value_size > MOST_HEAD_SIZE)
        settings_fail(file, PLI_ERROR_UNSUPPORTED,
                      "linear_key_head_dim is %d and linear_value_head_dim %d, and the limit is %d",
                      own->key_size, own->value_size, MOST_HEAD_SIZE);
}

static void configure(model_config *config, settings_file *file) {
    config->own = model_config_allocate(config, file, sizeof(recurrent_settings));
    if (!config->own) return;
    read_delta_sizes(config->own, file);
    llama_configure_bias(config, file);
    config->dropout[DROP_ATTENTION].key = "attention_dropout";
    rope_read_for_all(config, file, 0.25);
    int interval = settings_int(file, file->root, "full_attention_interval", 4, 1);
    for (int i = 0; i < config->layer_count; i++) {
        layer_config *layer = &config->layers[i];
        layer->is_recurrent =
            layer_type_is(config, file, i, "linear_attention", (i + 1) % interval != 0);
        layer->mixer = layer->is_recurrent ? gated_delta_block : gated_attention_block;
    }
}

const model_family family_qwen3_5_text = {
    .model_type = "qwen3_5_text",
    .modules = &modules,
    .norm = NORM_RMS_FROM_ONE,
    .configure = configure,
    .draw = gated_delta_draw,
    LIKE_LLAMA,
    .absent.vocabulary = 248320,
    .absent.width = 4096,
    .absent.layers = 32,
    .absent.heads = 16,
    .absent.kv_heads = 4,
    .absent.head_size = 256,
    .absent.mlp_width = 12288,
    .absent.positions = 32768,
    .absent.epsilon = 1e-6,
};
