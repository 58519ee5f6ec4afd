/* Granite: Llama with multipliers for the embeddings, the scores, the blocks and the logits. */
#include "lm/network/families/llama.h"

#include <float.h>

static double multiplier(settings_file *file, const char *key) {
    return settings_real(file, file->root, key, 1, FLT_MIN);
}

void granite_configure_multipliers(model_config *config, settings_file *file) {
    config->embedding_scale = multiplier(file, "embedding_multiplier");
    config->residual_scale = multiplier(file, "residual_multiplier");
    config->logit_scale = 1 / multiplier(file, "logits_scaling");
    double scale = multiplier(file, "attention_multiplier");
    for (int i = 0; i < config->layer_count; i++) config->layers[i].scale = scale;
}

static void configure(model_config *config, settings_file *file) {
    family_llama.configure(config, file);
    granite_configure_multipliers(config, file);
}

const model_family family_granite = {
    .model_type = "granite",
    .modules = &llama_modules,
    .configure = configure,
    LIKE_GRANITE,
};
