/* Llama: pre-norm layers with RMS norms, RoPE, grouped-query attention and a gated MLP. */
#include "lm/models/families/llama.h"

const family_modules llama_modules = {LLAMA_ENDS, LLAMA_NORMS, LLAMA_ATTENTION, LLAMA_MLP};

const family_keys llama_keys = {
    .width = "hidden_size",
    .layers = "num_hidden_layers",
    .heads = "num_attention_heads",
    .kv_heads = "num_key_value_heads",
    .head_size = "head_dim",
    .mlp_width = "intermediate_size",
    .positions = "max_position_embeddings",
    .epsilon = "rms_norm_eps",
    .activation = "hidden_act",
};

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
