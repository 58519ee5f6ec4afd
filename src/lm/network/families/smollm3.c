/* SmolLM3: Llama with no RoPE in some layers, which are also those that may have a window. */
#include "lm/network/families/llama.h"

/* Despite its name, no_rope_layers has 1 for a layer with RoPE. */
static bool has_rope(settings_file *file, int layer, int period) {
    const json_t *listed = settings_value(file->root, "no_rope_layers");
    if (!listed) return (layer + 1) % period != 0;
    const json_t *flag = json_array_get(listed, (size_t)layer);
    if (!json_is_number(flag) && !json_is_boolean(flag))
        settings_fail(file, PLI_ERROR_FORMAT, "no_rope_layers must list 0 or 1 for each layer");
    return json_is_true(flag) || json_number_value(flag) != 0;
}

static void configure(model_config *config, settings_file *file) {
    const json_t *root = file->root;
    llama_configure_attention(config, file);
    llama_configure_bias(config, file);
    config->mlp_bias = settings_flag(file, root, "mlp_bias", false);
    int period = settings_int(file, root, "no_rope_layer_interval", 4, 1);
    int window = window_read(config, file);
    bool slides = settings_flag(file, root, "use_sliding_window", false) && window;
    for (int i = 0; i < config->layer_count; i++) {
        if (!has_rope(file, i, period)) config->layers[i].rope = NULL;
        window_set(config, file, i, window, slides && !config->layers[i].rope);
    }
}

const model_family family_smollm3 = {
    .model_type = "smollm3",
    .modules = &llama_modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.vocabulary = 128256,
    .absent.width = 2048,
    .absent.mlp_width = 11008,
    .absent.layers = 36,
    .absent.heads = 16,
    .absent.epsilon = 1e-6,
    .absent.rope_theta = 2e6,
    .absent.kv_heads = 4,
    .absent.positions = 32768,
    .absent.tied = true,
    .absent.eos = 128001,
    .absent.has_padding_id = true,
    .absent.padding_id = 128004,
};
