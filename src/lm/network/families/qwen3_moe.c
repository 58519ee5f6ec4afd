/* Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers. */
#include "lm/common/json_text.h"
#include "lm/network/experts.h"
#include "lm/network/families/llama.h"

static const family_modules modules = {
    LLAMA_ENDS,      LLAMA_NORMS,
    LLAMA_ATTENTION, LLAMA_HEAD_NORMS,
    LLAMA_MLP,       .experts = {"mlp.gate", "mlp.experts", "gate_proj", "up_proj", "down_proj"}};

static void keep_listed_layers_dense(model_config *config, settings_file *file,
                                     block_function *dense) {
    const json_t *listed = settings_value(file->root, "mlp_only_layers");
    bool valid = !listed || json_is_array(listed);
    for (size_t i = 0; valid && i < json_array_size(listed); i++) {
        int32_t layer;
        valid = json_text_int32(json_array_get(listed, i), &layer);
        if (valid && layer >= 0 && layer < config->layer_count) config->layers[layer].mlp = dense;
    }
    if (!valid) settings_fail(file, PLI_ERROR_FORMAT, "mlp_only_layers must list whole numbers");
}

static void configure(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    llama_configure_bias(config, file);
    bool slides = settings_flag(file, file->root, "use_sliding_window", false);
    int window = slides ? window_read(config, file) : 0;
    experts_configure(config, file, 128, 8);
    config->experts.width = settings_int(file, file->root, "moe_intermediate_size", 768, 1);
    config->experts.normalized = settings_flag(file, file->root, "norm_topk_prob", false);
    int period = settings_int(file, file->root, "decoder_sparse_step", 1, 1);
    block_function *dense = config->layers[0].mlp;
    for (int i = 0; i < config->layer_count; i++) {
        if ((i + 1) % period == 0) config->layers[i].mlp = experts_block;
        config->layers[i].window = window;
    }
    keep_listed_layers_dense(config, file, dense);
}

const model_family family_qwen3_moe = {
    .model_type = "qwen3_moe",
    .modules = &modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-6,
    .absent.kv_heads = 4,
    .absent.window = 4096,
    .absent.positions = 32768,
};
