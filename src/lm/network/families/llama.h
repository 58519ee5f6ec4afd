/* What the descendants of Llama share. */
#ifndef PLIANT_LM_NETWORK_FAMILIES_LLAMA_H
#define PLIANT_LM_NETWORK_FAMILIES_LLAMA_H

#include "lm/network/rope.h"
#include "lm/network/windows.h"

/* Groups of members of a family_modules. */
#define LLAMA_ENDS                                                                                 \
    .base = "model.", .token_embedding = "embed_tokens", .blocks = "layers", .final_norm = "norm", \
    .head = "lm_head"
#define LLAMA_NORMS \
    .mixer_norms.before = "input_layernorm", .mlp_norms.before = "post_attention_layernorm"
#define LLAMA_ATTENTION                                                        \
    .q = "self_attn.q_proj", .k = "self_attn.k_proj", .v = "self_attn.v_proj", \
    .attention_out = "self_attn.o_proj"
#define LLAMA_HEAD_NORMS .q_norm = "self_attn.q_norm", .k_norm = "self_attn.k_norm"
#define LLAMA_MLP .gate = "mlp.gate_proj", .up = "mlp.up_proj", .down = "mlp.down_proj"

/* The members of a family_keys, but for the activation. */
#define LLAMA_SIZES                                                                               \
    .width = "hidden_size", .layers = "num_hidden_layers", .heads = "num_attention_heads",        \
    .kv_heads = "num_key_value_heads", .head_size = "head_dim", .mlp_width = "intermediate_size", \
    .positions = "max_position_embeddings", .epsilon = "rms_norm_eps"

extern const model_family family_llama;
extern const family_modules llama_modules;
extern const family_keys llama_keys;

/* Members of a model_family. */
#define LIKE_LLAMA .keys = &llama_keys, .padding_row = true, .absent.activation = "silu"
#define LIKE_GRANITE                                                                         \
    LIKE_LLAMA, .absent.vocabulary = 32000, .absent.width = 4096, .absent.mlp_width = 11008, \
                .absent.layers = 32, .absent.heads = 32, .absent.epsilon = 1e-6,             \
                .absent.positions = 2048, .absent.eos = 2

/* RoPE on whole heads in every layer, and attention's dropout. */
void llama_configure_attention(model_config *config, settings_file *file);

/* The same, with Qwen's windows: by use_sliding_window, from the layer max_window_layers on. */
void qwen_configure_attention(model_config *config, settings_file *file);

/* attention_bias, for all four projections. */
void llama_configure_bias(model_config *config, settings_file *file);

/* Granite's scales of the embeddings, the scores, what a block adds and the logits. */
void granite_configure_multipliers(model_config *config, settings_file *file);

#endif
