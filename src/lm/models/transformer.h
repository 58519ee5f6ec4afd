/* The decoder-only transformer of every family, as a graph over flat tokens. Where its weights come
 * from, and which keys its queries see, is up to the caller. */
#ifndef PLIANT_LM_MODELS_TRANSFORMER_H
#define PLIANT_LM_MODELS_TRANSFORMER_H

#include "lm/models/config.h"
#include "pliant_kv.h"

enum { WEIGHT_NAME_BYTES = 96, NO_LAYER = -1 };

typedef enum {
    WEIGHT_TOKENS, /* the embedding, which may be the head too */
    WEIGHT_POSITIONS,
    WEIGHT_HEAD,     /* asked for even if it is tied */
    WEIGHT_LINEAR,   /* in a block */
    WEIGHT_RESIDUAL, /* the same, where the result is added to the block's input */
    WEIGHT_VALUES,   /* the same, where the result is attention's values and nothing else */
    WEIGHT_GAIN,
    WEIGHT_BIAS,
} weight_role;

typedef struct {
    char module[WEIGHT_NAME_BYTES];                  /* as transformers names it */
    char name[WEIGHT_NAME_BYTES + sizeof ".weight"]; /* the same, with ".weight" or ".bias" */
    weight_role role;
    int layer, rank;
    int64_t shape[2];
} weight_spec;

/* The factors of a layer's adapter, which adds `scale` times x a b to its result for an input x. */
typedef struct {
    pli_value *a, *b; /* [in, rank] and [rank, out] */
    double scale;
} lora_values;

typedef struct {
    /* One weight may be asked for again. */
    pli_value *(*declare)(void *context, pli_graph *graph, const weight_spec *weight);
    bool (*is_quantized)(void *context, const weight_spec *weight);
    /* False if the weight has no LoRA. */
    bool (*declare_lora)(void *context, pli_graph *graph, const weight_spec *weight,
                         lora_values *lora);
    void *context;
} weight_source;

typedef struct {
    double attention; /* on its probabilities */
    double embedding,
        residual; /* on the first block's input, and on what each half of a block adds */
    double lora;  /* on the input of each linear layer's adapter */
} dropout_rates;

typedef struct {
    pli_graph *graph;
    const model_config *config;
    weight_source weights;
    pli_kv *kv;
    pli_compute arithmetic; /* see arithmetic.h */
    pli_dtype kv_dtype;     /* of a cache, even if `kv` keeps none */
    bool imitates_cache;    /* `kv` keeps none, but keys and values are rounded as if it did */
    dropout_rates dropout;
    pli_value *row_keys, *token_keys; /* of attention's dropout, i64[rows], and of the rest */
    bool recompute;                   /* each block, for its gradients */
} transformer;

/* After pli_kv_advance: ids and positions [tokens] -> f32[tokens, width], before the final norm.
 * If `kept` lists some tokens the result has only those, and the last layer spares the rest. */
pli_value *transformer_trunk(const transformer *net, pli_value *ids, pli_value *positions,
                             pli_value *kept);

/* These take any rows of the trunk's result. They give the logits as f32[rows, vocabulary], each
 * target's log-probability as f32[rows], and the sum of the targets' cross-entropies. */
pli_value *transformer_logits(const transformer *net, pli_value *hidden);
pli_value *transformer_log_probs(const transformer *net, pli_value *hidden, pli_value *targets);
pli_value *transformer_loss(const transformer *net, pli_value *hidden, pli_value *targets);

/* Stores the state that the graph reads beside its weights, if there is any, under this name. */
#define TRANSFORMER_CONSTANTS "rope.frequencies"
pli_status transformer_store_constants(const model_config *config, pli_store *store);

#endif
