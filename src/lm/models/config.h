/* A model's architecture, from config.json, with every default filled in. */
#ifndef PLIANT_LM_MODELS_CONFIG_H
#define PLIANT_LM_MODELS_CONFIG_H

#include "lm/common/settings.h"
#include "lm/models/family.h"

enum { MOST_HEAD_SIZE = 1 << 16 };

typedef pli_value *activation_function(pli_value *x);

typedef struct {
    int window;   /* the keys that a query sees, its own included; 0 for all */
    double scale; /* of the attention scores */
} layer_config;

typedef struct {
    const model_family *family;
    int vocabulary, positions;
    int width, mlp_width, layer_count, heads, kv_heads, head_size;
    int padding_id; /* the embedding's row that lookups do not train, or -1 */
    /* The sliding_window of a family that has none, or 0. transformers ignores it in a forward
     * pass, but its cache drops older keys all the same, so generating past it has no one right
     * result. */
    int stray_window;
    double epsilon;
    activation_function *activation;
    bool tied, qkv_bias, out_bias, mlp_bias;
    layer_config *layers;
    float *frequencies; /* RoPE's, [head_size / 2]; NULL where positions are learned */
} model_config;

/* Fails the file if the table of fields refuses a key of `object`, which is the file's root or an
 * object within it.
 */
void model_config_check_fields(settings_file *file, const char *scope, const json_t *object);

/* The arrays are put in `memory`. */
pli_status model_config_read(model_config *config, settings_file *file, arena *memory);

/* The first eos_token_id of config.json, else of generation_config.json, else the family's, else
 * -1. Either root may be NULL. */
int32_t eos_configured(const json_t *config, const json_t *generation);

#endif
