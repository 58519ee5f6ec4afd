/* The decoder-only transformer of every family, as a graph over flat tokens. Where its weights come
 * from, and which keys its queries see, is up to the caller. */
#ifndef PLIANT_LM_TRANSFORMER_H
#define PLIANT_LM_TRANSFORMER_H

#include "lm/config.h"
#include "pliant_kv.h"

enum { WEIGHT_NAME_BYTES = 96, NO_LAYER = -1 };

typedef enum {
    WEIGHT_TOKENS, /* the embedding, which may be the head too */
    WEIGHT_POSITIONS,
    WEIGHT_HEAD,
    WEIGHT_LINEAR,   /* in a block */
    WEIGHT_RESIDUAL, /* the same, where the result is added to the block's input */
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

typedef struct {
    /* One weight may be asked for again. */
    pli_value *(*declare)(void *context, pli_graph *graph, const weight_spec *weight);
    /* The result of a block's linear layer, given its input x and its own result y. */
    pli_value *(*adapt)(void *context, const weight_spec *weight, pli_value *x, pli_value *y);
    void *context;
} weight_source;

typedef struct {
    pli_graph *graph;
    const model_config *config;
    weight_source weights;
    pli_kv *kv;
    /* A rate or NULL. Keys for attention, i64[rows], and for any other dropout, i64[tokens]. */
    pli_value *dropout, *row_keys, *token_keys;
    bool recompute; /* each block, for its gradients */
} transformer;

/* After pli_kv_advance: ids and positions [tokens] -> f32[tokens, width], before the final norm.
 * If `kept` lists some tokens the result has only those, and the last layer spares the rest. */
pli_value *transformer_trunk(const transformer *net, pli_value *ids, pli_value *positions,
                             pli_value *kept);

/* The two factors of the logits: any rows of the trunk's result, normed, and [vocabulary, width].
 */
pli_value *transformer_final_norm(const transformer *net, pli_value *hidden);
pli_value *transformer_head(const transformer *net);

/* Their product, f32[rows, vocabulary]. */
pli_value *transformer_logits(const transformer *net, pli_value *hidden);

/* Stores the state that the graph reads beside its weights, if there is any, under this name. */
#define TRANSFORMER_CONSTANTS "rope.frequencies"
pli_status transformer_store_constants(const model_config *config, pli_store *store);

#endif
