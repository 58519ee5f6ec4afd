/* Llama: pre-norm layers with RMS norms, RoPE, grouped-query attention and a gated MLP. */
#include "lm/network/families/llama.h"

const family_modules llama_modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION, LLAMA_MLP};

const family_keys llama_keys = {LLAMA_SIZES, .activation = "hidden_act"};

void llama_configure_attention(model_config *config, settings_file *file) {
    config->dropout[DROP_ATTENTION].key = "attention_dropout";
    rope_read_for_all(config, file, 0);
}

void llama_configure_bias(model_config *config, settings_file *file) {
    config->qkv_bias = config->out_bias = settings_flag(file, file->root, "attention_bias", false);
}

static void configure(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    llama_configure_bias(config, file);
    config->mlp_bias = settings_flag(file, file->root, "mlp_bias", false);
    windows_note_stray(config, file);
}

const model_family family_llama = {
    .model_type = "llama",
    .modules = &llama_modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.epsilon = 1e-6,
    .absent.positions = 2048,
    .absent.eos = 2,
};
