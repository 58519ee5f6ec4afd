/* GPT-2: learned positions, layer norms, and matrices that are stored transposed. */
#include "lm/network/windows.h"

static const family_modules modules = {
    .base = "transformer.",
    .token_embedding = "wte",
    .position_embedding = "wpe",
    .blocks = "h",
    .final_norm = "ln_f",
    .head = "lm_head",
    .mixer_norms.before = "ln_1",
    .qkv = "attn.c_attn",
    .attention_out = "attn.c_proj",
    .mlp_norms.before = "ln_2",
    .up = "mlp.c_fc",
    .down = "mlp.c_proj",
};

static const family_keys keys = {
    .width = "n_embd",
    .layers = "n_layer",
    .heads = "n_head",
    .mlp_width = "n_inner",
    .positions = "n_positions",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
};

static void configure(model_config *config, settings_file *file) {
    config->qkv_bias = config->out_bias = config->mlp_bias = config->norm_bias = true;
    config->dropout[DROP_ATTENTION] = (dropout_setting){"attn_pdrop", 0.1};
    config->dropout[DROP_EMBEDDING] = (dropout_setting){"embd_pdrop", 0.1};
    config->dropout[DROP_MIXER] = config->dropout[DROP_MLP] = (dropout_setting){"resid_pdrop", 0.1};
    bool by_head_size = settings_flag(file, file->root, "scale_attn_weights", true);
    bool by_layer = settings_flag(file, file->root, "scale_attn_by_inverse_layer_idx", false);
    for (int i = 0; i < config->layer_count; i++) {
        if (!by_head_size) config->layers[i].scale = 1;
        if (by_layer) config->layers[i].scale /= i + 1;
    }
    windows_note_stray(config, file);
}

const model_family family_gpt2 = {
    .model_type = "gpt2",
    .modules = &modules,
    .keys = &keys,
    .norm = NORM_LAYER,
    .transposed_linear = true,
    .residual_init = true,
    .configure = configure,
    .absent.mlp_ratio = 4,
    .absent.positions = 1024,
    .absent.eos = 50256,
    .absent.epsilon = 1e-5,
    .absent.activation = "gelu_new",
    .absent.tokenizer_class = "GPT2Tokenizer",
    .absent.tied = true,
};
