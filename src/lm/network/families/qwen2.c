/* Qwen2: Llama with biases for queries, keys and values. */
#include "lm/network/families/llama.h"

enum { FULL_LAYERS = 28 };

void qwen_configure_attention(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    if (!settings_flag(file, file->root, "use_sliding_window", false)) return;
    int window = window_read(config, file);
    if (window)
        windows_set_from(config, file, window,
                         settings_int(file, file->root, "max_window_layers", FULL_LAYERS, 0));
}

static void configure(model_config *config, settings_file *file) {
    qwen_configure_attention(config, file);
    config->qkv_bias = true;
}

const model_family family_qwen2 = {
    .model_type = "qwen2",
    .modules = &llama_modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-6,
    .absent.kv_heads = 32,
    .absent.window = 4096,
    .absent.positions = 32768,
};
