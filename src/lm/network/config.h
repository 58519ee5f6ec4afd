/* A model's architecture, from config.json, with every default filled in. */
#ifndef PLIANT_LM_NETWORK_CONFIG_H
#define PLIANT_LM_NETWORK_CONFIG_H

#include "lm/network/family.h"
#include "lm/network/multimodal.h"

enum { MOST_HEAD_SIZE = 1 << 16 };

typedef pli_value *activation_function(pli_value *x);

/* One half of a layer, from and to f32[tokens, width]. If `kept` lists some tokens, the result has
 * only those. */
typedef pli_value *block_function(const network *net, int layer, pli_value *x, pli_value *kept);

typedef struct rope_table {
    char name[32]; /* of the state that holds the frequencies */
    int count;     /* the first 2 * count elements of a head are rotated */
    float *frequencies;
    double gain;                               /* by which the rotation lengthens them */
    const struct rope_table *for_long_records; /* see model_config.long_after; may be NULL */
} rope_table;

typedef struct {
    block_function *mixer, *mlp; /* the first mixes tokens: attention, or a recurrent block */
    bool is_recurrent, lacks_first_norm;
    /* The keys that a query sees, its own included; 0 for all. In an encoder it sees as many on
     * each side. */
    int window;
    double scale, soft_cap; /* of the attention scores; a cap of 0 is none */
    const rope_table *rope; /* NULL for none */
} layer_config;

/* What the model's last layers compute. Any model's trunk can embed. */
typedef enum { TASK_LANGUAGE_MODEL, TASK_TRUNK, TASK_CLASSIFIER } model_task;

typedef enum {
    DROP_ATTENTION, /* its probabilities */
    DROP_EMBEDDING, /* the first layer's input */
    DROP_MIXER,     /* what each half of a layer adds */
    DROP_MLP,
    DROP_WITHIN_MLP, /* the input of its last projection */
    DROP_CLASSIFIER,
    DROP_LORA, /* the input of each linear layer's adapter */
    DROPOUT_PLACES
} dropout_place;

typedef struct {
    const char *key; /* NULL where the family has no dropout */
    double absent;
} dropout_setting;

struct model_config {
    const model_family *family;
    const multimodal_wrapper *wrapper; /* of which this is the text part, or NULL */
    bool generates_wrapped; /* as a language model, it has the wrapper's names for its modules */
    arena *memory;
    model_task task;
    bool may_lack_head; /* it is then TASK_TRUNK */
    int labels;         /* of a classifier */
    bool classifies_all_tokens;
    int32_t unclassified_id; /* the padding that a decoder's classifier passes over, or -1 */

    int vocabulary, positions, token_types;
    int width, mlp_width, layer_count, heads, kv_heads, head_size;
    int padding_id; /* the embedding's row that lookups do not train, or -1 */
    /* The sliding_window of a family that has none, or 0. transformers ignores it in a forward
     * pass, but its cache drops older keys all the same, so generating past it has no one right
     * result. */
    int stray_window;
    double epsilon;
    activation_function *activation;
    bool tied, qkv_bias, out_bias, mlp_bias, norm_bias;
    bool norms_span_heads; /* q_norm and k_norm take all heads together, and not each alone */
    double embedding_scale, residual_scale, logit_scale;
    double logit_soft_cap; /* 0 for none */
    struct {
        int count, active, width; /* a token goes to `active` of the experts */
        bool normalized;          /* their weights are scaled to sum to one */
    } experts;
    dropout_setting dropout[DROPOUT_PLACES];
    const char *untrainable; /* the key of a setting that only training would need, and lacks */

    layer_config *layers;
    VEC(rope_table *) ropes;
    /* A record of more tokens than this takes longrope's long frequencies for all of them. 0 if the
     * model has only one set. */
    int long_after;
    void *own; /* the family's further settings, in `memory` */
};

/* The arrays are put in `memory`. A multimodal file becomes that of its text part. */
pli_status model_config_read(model_config *config, settings_file *file, arena *memory);

/* Whether the model has no weights for positions past config->positions. */
static inline bool model_config_limits_positions(const model_config *config) {
    return config->family->modules->position_embedding != NULL;
}

/* The first eos_token_id of config.json, else of generation_config.json, else the family's, else
 * -1. Either root may be NULL. */
int32_t eos_configured(const json_t *config, const json_t *generation);

/* ---- For a family's `configure` ---- */

/* Fails the file if the table of fields refuses a key of `object`, which is the file's root or an
 * object within it. */
void model_config_check_fields(settings_file *file, const char *scope, const json_t *object);

/* Zeroed bytes that last as long as the configuration. NULL fails the file. */
void *model_config_allocate(model_config *config, settings_file *file, size_t bytes);

/* The function that a key names, or that `absent` does. */
activation_function *model_config_activation(settings_file *file, const char *key,
                                             const char *absent);

#endif
