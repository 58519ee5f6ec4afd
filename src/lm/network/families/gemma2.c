/* Gemma 2: norms on both sides of each block, a window in every other layer, and soft caps. */
#include "lm/network/families/gemma.h"

#include <float.h>
#include <math.h>

static const family_modules modules = {LLAMA_ENDS, GEMMA_NORMS, LLAMA_ATTENTION, LLAMA_MLP};

const family_keys gemma_keys = {LLAMA_SIZES, .activation = "hidden_activation"};

/* Null, and the result 0, mean that there is no cap. */
static double read_cap(settings_file *file, const char *key, double absent) {
    const json_t *given = json_object_get(file->root, key);
    if (!given) return absent;
    return json_is_null(given) ? 0 : settings_real(file, file->root, key, 0, FLT_MIN);
}

void gemma_configure(model_config *config, settings_file *file, int period, double logit_cap) {
    llama_configure_bias(config, file);
    config->dropout[DROP_ATTENTION].key = "attention_dropout";
    config->embedding_scale = sqrt(config->width);
    config->logit_soft_cap = read_cap(file, "final_logit_softcapping", logit_cap);
    double scale = 1 / sqrt(settings_real(file, file->root, "query_pre_attn_scalar", 256, FLT_MIN));
    int window = window_read(config, file);
    for (int i = 0; i < config->layer_count; i++) {
        config->layers[i].scale = scale;
        window_set(config, file, i, window, (i + 1) % period != 0);
    }
}

static void configure(model_config *config, settings_file *file) {
    gemma_configure(config, file, 2, 30);
    rope_read_for_all(config, file, 0);
    double cap = read_cap(file, "attn_logit_softcapping", 50);
    for (int i = 0; i < config->layer_count; i++) config->layers[i].soft_cap = cap;
}

const model_family family_gemma2 = {
    .model_type = "gemma2",
    .modules = &modules,
    .configure = configure,
    LIKE_GEMMA,
    .absent.vocabulary = 256000,
    .absent.positions = 8192,
};
