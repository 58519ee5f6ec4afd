/* Mixtral: Mistral with a mixture of experts in every layer. */
#include "lm/network/experts.h"
#include "lm/network/families/llama.h"

static const family_modules modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION,
                                       .experts = {"block_sparse_moe.gate",
                                                   "block_sparse_moe.experts", .gate = "w1",
                                                   .up = "w3", .down = "w2"}};

static void configure(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    int window = window_read(config, file);
    experts_configure(config, file, 8, 2);
    config->experts.width = config->mlp_width;
    config->experts.normalized = true;
    if (settings_real(file, file->root, "router_jitter_noise", 0, 0) > 0)
        config->untrainable = "router_jitter_noise";
    for (int i = 0; i < config->layer_count; i++) {
        config->layers[i].mlp = experts_block;
        config->layers[i].window = window;
    }
}

const model_family family_mixtral = {
    .model_type = "mixtral",
    .modules = &modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-5,
    .absent.rope_theta = 1e6,
    .absent.kv_heads = 8,
    .absent.positions = 131072,
    .absent.eos = 2,
};
