/* OLMo 2: Llama with norms after its blocks instead of before, and on all queries and all keys. */
#include "lm/network/families/llama.h"

static const family_modules modules = {LLAMA_ENDS,
                                       LLAMA_ATTENTION,
                                       LLAMA_HEAD_NORMS,
                                       LLAMA_MLP,
                                       .mixer_norms.after = "post_attention_layernorm",
                                       .mlp_norms.after = "post_feedforward_layernorm"};

static void configure(model_config *config, settings_file *file) {
    llama_configure_attention(config, file);
    llama_configure_bias(config, file);
    windows_note_stray(config, file);
    config->norms_span_heads = true;
}

const model_family family_olmo2 = {
    .model_type = "olmo2",
    .modules = &modules,
    .configure = configure,
    LIKE_LLAMA,
    .absent.vocabulary = 50304,
    .absent.width = 4096,
    .absent.mlp_width = 11008,
    .absent.layers = 32,
    .absent.heads = 32,
    .absent.epsilon = 1e-5,
    .absent.positions = 2048,
    .absent.eos = 50279,
    .absent.has_padding_id = true,
    .absent.padding_id = 1,
};
