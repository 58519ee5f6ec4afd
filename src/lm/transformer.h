/* The decoder-only transformer of every family, as a graph over flat tokens. Where its weights come
 * from, and which keys its queries see, is up to the caller. */
#ifndef PLIANT_LM_TRANSFORMER_H
#define PLIANT_LM_TRANSFORMER_H

#include "lm/config.h"

enum { WEIGHT_NAME_BYTES = 96 };

typedef struct {
    /* `name` lacks the family's base prefix. One name may be asked for again. */
    pli_value *(*declare)(void *context, pli_graph *graph, const char *name, int rank,
                          const int64_t *shape);
    void *context;
} weight_source;

typedef struct {
    /* q is [tokens, heads, d], and k and v [tokens, kv heads, d]. `options` has the layer's
     * causality, window and scale, and lacks the rows. */
    pli_value *(*attend)(void *context, int layer, pli_value *q, pli_value *k, pli_value *v,
                         pli_attention_options options);
    void *context;
} attention_source;

typedef struct {
    pli_graph *graph;
    const model_config *config;
    weight_source weights;
    attention_source attention;
} transformer;

/* ids and positions [tokens] -> f32[tokens, width], before the final norm. */
pli_value *transformer_trunk(const transformer *net, pli_value *ids, pli_value *positions);

/* Any rows of the trunk's result -> f32[rows, vocabulary]. */
pli_value *transformer_logits(const transformer *net, pli_value *hidden);

/* Stores the state that the graph reads beside its weights. */
pli_status transformer_store_constants(const model_config *config, pli_store *store);

#endif
