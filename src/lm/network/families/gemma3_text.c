/* Gemma 3: Gemma 2 with norms on queries and keys, and a RoPE of their own for windowed layers. */
#include "lm/network/families/gemma.h"

#include <float.h>

static const family_modules modules = {LLAMA_ENDS, GEMMA_NORMS, LLAMA_ATTENTION, LLAMA_HEAD_NORMS,
                                       LLAMA_MLP};

static void configure(model_config *config, settings_file *file) {
    const json_t *root = file->root;
    gemma_configure(config, file, settings_int(file, root, "sliding_window_pattern", 6, 1), 0);
    const rope_table *global =
        rope_read_for_type(config, file, "full_attention", true,
                           settings_real(file, root, "rope_theta", 1e6, FLT_MIN));
    const rope_table *local =
        rope_read_for_type(config, file, "sliding_attention", false,
                           settings_real(file, root, "rope_local_base_freq", 1e4, FLT_MIN));
    for (int i = 0; i < config->layer_count; i++)
        config->layers[i].rope = config->layers[i].window ? local : global;
}

const model_family family_gemma3_text = {
    .model_type = "gemma3_text",
    .modules = &modules,
    .configure = configure,
    LIKE_GEMMA,
    .absent.vocabulary = 262208,
    .absent.positions = 131072,
};
