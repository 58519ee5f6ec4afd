/* A model family: the names and defaults of one architecture, and how it sets up the shared blocks.
 * Each is one file in families/. */
#ifndef PLIANT_LM_NETWORK_FAMILY_H
#define PLIANT_LM_NETWORK_FAMILY_H

#include "base/text.h"
#include "lm/common/settings.h"

typedef struct model_config model_config;
typedef struct network network;

/* The norms of one half of a layer: on the block's input, on its result, and on the sum of the two
 * that the next half reads. */
typedef struct {
    const char *before, *after, *of_sum;
} norm_modules;

/* Module names, as transformers has them. A NULL module is one that the family lacks, so the names
 * also say how a layer is built. */
typedef struct {
    const char *base; /* begins every name but those of the heads; files may leave it out */
    const char *token_embedding, *position_embedding, *type_embedding, *embedding_norm;
    const char *blocks, *final_norm, *head;
    /* Within a layer. `qkv` and `gate_up` are several projections in one matrix. */
    norm_modules mixer_norms, mlp_norms;
    const char *qkv, *q, *k, *v, *q_norm, *k_norm, *attention_out;
    const char *gate_up, *gate, *up, *down;
    struct {
        const char *router, *list, *gate, *up, *down; /* expert i has LIST.i.GATE and so on */
    } experts;
} family_modules;

/* Keys of config.json. A NULL key is one that the family ignores. */
typedef struct {
    const char *width, *layers, *heads, *kv_heads, *head_size, *mlp_width, *positions;
    const char *epsilon, *activation;
} family_keys;

typedef enum {
    NORM_RMS,
    NORM_RMS_FROM_ONE, /* the gain is one plus the weight */
    NORM_LAYER,        /* with a bias if model_config.norm_bias is set */
} norm_kind;

typedef struct {
    const char *model_type;
    const family_modules *modules;
    const family_keys *keys;
    norm_kind norm;
    bool encoder;           /* tokens attend in both directions, so it cannot generate */
    bool transposed_linear; /* a layer's matrices are [in, out] */
    bool residual_init;     /* the projections into the residual stream start smaller */
    bool padding_row;       /* looking up pad_token_id gives the embedding no gradient */

    /* Reads what `keys` do not cover. Until then every layer is full attention and a dense MLP,
     * with no biases and no RoPE. Failures go to the file's status. */
    void (*configure)(model_config *config, settings_file *file);

    /* The first layer's input, f32[tokens, width]. NULL is trunk_embed. */
    pli_value *(*embed)(const network *net);

    /* A language model's logits, in place of a head module. May be NULL. */
    pli_value *(*logits)(const network *net, pli_value *hidden);

    /* The head of a sequence classifier: f32[rows, labels] from the first token of each row of the
     * trunk's result, or from all tokens if model_config.classifies_all_tokens is set. NULL is
     * decoder_classify. */
    pli_value *(*classify)(const network *net, pli_value *hidden);

    /* Starts an element of a WEIGHT_PARAMETER from a number in (0, 1). If this is NULL or gives
     * false, the weight starts as a matrix does. */
    bool (*draw)(const char *name, float uniform, float *value);

    /* The values of absent keys. Zero means "derive it", "none" or "required". */
    struct {
        int vocabulary, width, layers, heads, mlp_width;
        int kv_heads, head_size, mlp_ratio, positions, window, eos;
        bool has_padding_id;
        int padding_id;
        double epsilon, rope_theta;
        const char *activation, *tokenizer_class;
        bool tied;
    } absent;
} model_family;

/* NULL if there is none of that model_type. */
const model_family *family_find(const char *model_type);

/* Appends "bert, gpt2, ...". */
void family_list(text_buffer *out);

#endif
