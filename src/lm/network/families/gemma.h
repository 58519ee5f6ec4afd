/* What the generations of Gemma share. */
#ifndef PLIANT_LM_NETWORK_FAMILIES_GEMMA_H
#define PLIANT_LM_NETWORK_FAMILIES_GEMMA_H

#include "lm/network/families/llama.h"

/* Members of a family_modules. */
#define GEMMA_NORMS                                                          \
    .mixer_norms = {"input_layernorm", .after = "post_attention_layernorm"}, \
    .mlp_norms = {"pre_feedforward_layernorm", .after = "post_feedforward_layernorm"}

extern const family_keys gemma_keys;

/* Members of a model_family. */
#define LIKE_GEMMA                                                                            \
    .keys = &gemma_keys, .norm = NORM_RMS_FROM_ONE, .padding_row = true,                      \
    .absent.activation = "gelu_pytorch_tanh", .absent.width = 2304, .absent.mlp_width = 9216, \
    .absent.layers = 26, .absent.heads = 8, .absent.kv_heads = 4, .absent.head_size = 256,    \
    .absent.window = 4096, .absent.epsilon = 1e-6, .absent.tied = true, .absent.eos = 1,      \
    .absent.has_padding_id = true

/* Everything but RoPE and the cap of attention's scores. Without layer_types, the last layer of
 * each `period` has no window. `logit_cap` holds if the key is absent. */
void gemma_configure(model_config *config, settings_file *file, int period, double logit_cap);

#endif
