/* The table of model families. */
#include "lm/models/family.h"

#include "base/memory.h"

#include <string.h>

static const family_modules gpt2_modules = {
    .base = "transformer.",
    .token_embedding = "wte",
    .position_embedding = "wpe",
    .blocks = "h",
    .final_norm = "ln_f",
    .head = "lm_head",
    .attention_norm = "ln_1",
    .qkv = "attn.c_attn",
    .attention_out = "attn.c_proj",
    .mlp_norm = "ln_2",
    .up = "mlp.c_fc",
    .down = "mlp.c_proj",
};

static const family_keys gpt2_keys = {
    .width = "n_embd",
    .layers = "n_layer",
    .heads = "n_head",
    .mlp_width = "n_inner",
    .positions = "n_positions",
    .epsilon = "layer_norm_epsilon",
    .activation = "activation_function",
    .scale_by_head_size = "scale_attn_weights",
    .scale_by_layer = "scale_attn_by_inverse_layer_idx",
    .attention_dropout = "attn_pdrop",
    .embedding_dropout = "embd_pdrop",
    .residual_dropout = "resid_pdrop",
};

static const family_modules llama_modules = {
    .base = "model.",
    .token_embedding = "embed_tokens",
    .blocks = "layers",
    .final_norm = "norm",
    .head = "lm_head",
    .attention_norm = "input_layernorm",
    .q = "self_attn.q_proj",
    .k = "self_attn.k_proj",
    .v = "self_attn.v_proj",
    .q_norm = "self_attn.q_norm",
    .k_norm = "self_attn.k_norm",
    .attention_out = "self_attn.o_proj",
    .mlp_norm = "post_attention_layernorm",
    .gate = "mlp.gate_proj",
    .up = "mlp.up_proj",
    .down = "mlp.down_proj",
};

static const family_keys llama_keys = {
    .width = "hidden_size",
    .layers = "num_hidden_layers",
    .heads = "num_attention_heads",
    .kv_heads = "num_key_value_heads",
    .head_size = "head_dim",
    .mlp_width = "intermediate_size",
    .positions = "max_position_embeddings",
    .epsilon = "rms_norm_eps",
    .activation = "hidden_act",
    .attention_dropout = "attention_dropout",
};

#define LIKE_LLAMA                                                                               \
    .modules = &llama_modules, .keys = &llama_keys, .padding_row = true, .absent.epsilon = 1e-6, \
    .absent.activation = "silu"

#define LIKE_QWEN                                                                          \
    LIKE_LLAMA, .window = WINDOW_IF_ENABLED, .absent.kv_heads = 32, .absent.window = 4096, \
                .absent.positions = 32768

static const model_family families[] = {
    {
        .model_type = "gpt2",
        .modules = &gpt2_modules,
        .keys = &gpt2_keys,
        .layer_norm = true,
        .transposed_linear = true,
        .residual_init = true,
        .qkv_bias = BIAS_ALWAYS,
        .out_bias = BIAS_ALWAYS,
        .mlp_bias = BIAS_ALWAYS,
        .absent.mlp_ratio = 4,
        .absent.positions = 1024,
        .absent.eos = 50256,
        .absent.epsilon = 1e-5,
        .absent.dropout = 0.1,
        .absent.activation = "gelu_new",
        .absent.tokenizer_class = "GPT2Tokenizer",
        .absent.tied = true,
    },
    {
        .model_type = "llama",
        LIKE_LLAMA,
        .qkv_bias = BIAS_IF_CONFIGURED,
        .out_bias = BIAS_IF_CONFIGURED,
        .mlp_bias = BIAS_IF_CONFIGURED,
        .absent.positions = 2048,
        .absent.eos = 2,
    },
    {
        .model_type = "mistral",
        LIKE_LLAMA,
        .window = WINDOW_IF_GIVEN,
        .absent.kv_heads = 8,
        .absent.window = 4096,
        .absent.positions = 131072,
        .absent.eos = 2,
    },
    {
        .model_type = "qwen2",
        LIKE_QWEN,
        .qkv_bias = BIAS_ALWAYS,
    },
    {
        .model_type = "qwen3",
        LIKE_QWEN,
        .head_norms = true,
        .qkv_bias = BIAS_IF_CONFIGURED,
        .out_bias = BIAS_IF_CONFIGURED,
        .absent.head_size = 128,
    },
};

const model_family *family_find(const char *model_type) {
    for (int i = 0; i < COUNT_OF(families); i++)
        if (strcmp(families[i].model_type, model_type) == 0) return &families[i];
    return NULL;
}

void family_list(text_buffer *out) {
    for (int i = 0; i < COUNT_OF(families); i++)
        text_printf(out, "%s%s", i ? ", " : "", families[i].model_type);
}
