/* LFM2: most layers mix tokens by a short gated convolution, and the others by attention. */
#include "lm/common/json_text.h"
#include "lm/network/recurrent_blocks.h"
#include "lm/network/rope.h"
#include "lm/network/windows.h"

#include <math.h>

static const family_modules modules = {.base = "model.",
                                       .token_embedding = "embed_tokens",
                                       .blocks = "layers",
                                       .final_norm = "embedding_norm",
                                       .head = "lm_head",
                                       .mixer_norms.before = "operator_norm",
                                       .mlp_norms.before = "ffn_norm",
                                       .q = "self_attn.q_proj",
                                       .k = "self_attn.k_proj",
                                       .v = "self_attn.v_proj",
                                       .q_norm = "self_attn.q_layernorm",
                                       .k_norm = "self_attn.k_layernorm",
                                       .attention_out = "self_attn.out_proj",
                                       .gate = "feed_forward.w1",
                                       .up = "feed_forward.w3",
                                       .down = "feed_forward.w2"};

static const family_keys keys = {.width = "hidden_size",
                                 .layers = "num_hidden_layers",
                                 .heads = "num_attention_heads",
                                 .kv_heads = "num_key_value_heads",
                                 .head_size = "head_dim",
                                 .mlp_width = "intermediate_size",
                                 .positions = "max_position_embeddings",
                                 .epsilon = "norm_eps"};

/* A null multiplier turns off the rounding too. */
static int read_mlp_width(settings_file *file, int stated) {
    static const char multiplier[] = "block_ffn_dim_multiplier";
    double width = settings_int(file, file->root, "block_ff_dim", stated, 1);
    if (!settings_flag(file, file->root, "block_auto_adjust_ff_dim", true)) return (int)width;
    width = floor(2 * width / 3);
    if (!json_is_null(json_object_get(file->root, multiplier))) {
        double multiple = settings_int(file, file->root, "block_multiple_of", 256, 1);
        width = floor(settings_real(file, file->root, multiplier, 1, 0) * width);
        width = multiple * ceil(width / multiple);
    }
    if (width >= 1 && width <= INT32_MAX) return (int)width;
    settings_fail(file, PLI_ERROR_FORMAT, "block_auto_adjust_ff_dim makes the MLP %g wide", width);
    return 1;
}

/* With no list, every layer has attention. */
static void read_attention_layers(model_config *config, settings_file *file) {
    const json_t *list = settings_value(file->root, "full_attn_idxs");
    for (int i = 0; i < config->layer_count; i++) config->layers[i].is_recurrent = list != NULL;
    bool is_valid = !list || json_is_array(list);
    for (size_t i = 0; is_valid && i < json_array_size(list); i++) {
        int32_t layer;
        is_valid = json_text_int32(json_array_get(list, i), &layer);
        if (is_valid && layer >= 0 && layer < config->layer_count)
            config->layers[layer].is_recurrent = false;
    }
    if (!is_valid) settings_fail(file, PLI_ERROR_FORMAT, "full_attn_idxs must list layers");
}

/* The older name wins. It takes the usual one's place, which is what saving updates. */
static void read_tying(model_config *config, settings_file *file) {
    config->tied = settings_flag(file, file->root, "tie_embedding", config->tied);
    if (json_object_del(file->root, "tie_embedding") == 0 &&
        json_object_set_new(file->root, "tie_word_embeddings", json_boolean(config->tied)) != 0)
        settings_fail(file, PLI_ERROR_MEMORY, "out of memory");
}

static void configure(model_config *config, settings_file *file) {
    recurrent_settings *own = config->own = model_config_allocate(config, file, sizeof *own);
    if (!own) return;
    own->conv_width = settings_int(file, file->root, "conv_L_cache", 3, 1);
    own->biased = settings_flag(file, file->root, "conv_bias", false);
    config->mlp_width = read_mlp_width(file, config->mlp_width);
    if (config->task == TASK_LANGUAGE_MODEL) read_tying(config, file);
    rope_read_for_all(config, file, 0);
    read_attention_layers(config, file);
    for (int i = 0; i < config->layer_count; i++) {
        layer_config *layer = &config->layers[i];
        layer->is_recurrent = layer_type_is(config, file, i, "conv", layer->is_recurrent);
        if (layer->is_recurrent) layer->mixer = short_conv_block;
    }
}

const model_family family_lfm2 = {
    .model_type = "lfm2",
    .modules = &modules,
    .keys = &keys,
    .padding_row = true,
    .configure = configure,
    .absent = {.vocabulary = 65536,
               .width = 2560,
               .layers = 32,
               .heads = 32,
               .kv_heads = 8,
               .mlp_width = 12288,
               .positions = 128000,
               .eos = 2,
               .has_padding_id = true,
               .epsilon = 1e-5,
               .rope_theta = 1e6,
               .activation = "silu",
               .tied = true},
};
