/* Mistral: Llama with a sliding window. */
#include "lm/network/families/llama.h"

static void configure(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    windows_set_from(config, file, window_read(config, file), 0);
}

const model_family family_mistral = {
    .model_type = "mistral",
    .modules = &llama_modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-6,
    .absent.kv_heads = 8,
    .absent.window = 4096,
    .absent.positions = 131072,
    .absent.eos = 2,
};
