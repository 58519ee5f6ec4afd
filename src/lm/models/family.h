/* What sets the model families apart: their structure, their names and their defaults. */
#ifndef PLIANT_LM_MODELS_FAMILY_H
#define PLIANT_LM_MODELS_FAMILY_H

#include "base/text.h"

/* Module names. A NULL module is one that the family lacks. */
typedef struct {
    const char *base; /* begins every name but the head's; files may leave it out */
    const char *token_embedding, *position_embedding, *blocks, *final_norm, *head;
    /* Within a block: */
    const char *attention_norm, *qkv, *q, *k, *v, *q_norm, *k_norm, *attention_out;
    const char *mlp_norm, *gate, *up, *down;
} family_modules;

/* Keys of config.json. A NULL key is one that the family ignores. */
typedef struct {
    const char *width, *layers, *heads, *kv_heads, *head_size, *mlp_width, *positions;
    const char *epsilon, *activation, *scale_by_head_size, *scale_by_layer;
    const char *attention_dropout, *embedding_dropout, *residual_dropout;
} family_keys;

typedef enum { BIAS_NEVER, BIAS_ALWAYS, BIAS_IF_CONFIGURED } bias_rule;

typedef enum {
    WINDOW_NEVER,
    WINDOW_IF_GIVEN,  /* by sliding_window */
    WINDOW_IF_ENABLED /* by use_sliding_window, from layer max_window_layers on */
} window_rule;

typedef struct {
    const char *model_type;
    const family_modules *modules;
    const family_keys *keys;
    bool layer_norm;        /* with a bias, in place of RMS norm */
    bool head_norms;        /* of q and k, before RoPE */
    bool transposed_linear; /* a block's weights are [in, out] */
    bool residual_init;     /* the projections into the residual stream start smaller */
    bool padding_row;       /* looking up pad_token_id gives the embedding no gradient */
    bias_rule qkv_bias, out_bias, mlp_bias;
    window_rule window;

    /* The values of absent keys. Zero means "derive it", "none" or "required". */
    struct {
        int kv_heads, head_size, mlp_ratio, positions, window, eos;
        double epsilon, dropout;
        const char *activation, *tokenizer_class;
        bool tied;
    } absent;
} model_family;

/* NULL if there is none of that model_type. */
const model_family *family_find(const char *model_type);

/* Appends "gpt2, llama, ...". */
void family_list(text_buffer *out);

#endif
