/* Qwen3: Llama with a norm on each head's queries and keys. */
#include "lm/network/families/llama.h"

static const family_modules modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION, LLAMA_HEAD_NORMS,
                                       LLAMA_MLP};

static void configure(model_config *config, settings_file *file) {
    qwen_configure_attention(config, file);
    llama_configure_bias(config, file);
}

const model_family family_qwen3 = {
    .model_type = "qwen3",
    .modules = &modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-6,
    .absent.kv_heads = 32,
    .absent.head_size = 128,
    .absent.window = 4096,
    .absent.positions = 32768,
};
