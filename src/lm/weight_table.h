/* A model's weights and its adapter: which there are, the store that holds them under the names
 * that transformers and peft give them, and their values in a graph. */
#ifndef PLIANT_LM_WEIGHT_TABLE_H
#define PLIANT_LM_WEIGHT_TABLE_H

#include "base/map.h"
#include "lm/transformer.h"

/* A linear layer's adapter adds `scale` times B [out, rank] times A [rank, in] to its weight. */
typedef struct {
    int rank; /* 0 for none */
    double alpha, scale;
} lora_settings;

/* How an adapter is trained. */
typedef struct {
    double dropout;
    bool freezes_b; /* as MiCA does */
} peft_training;

typedef struct model_weight {
    weight_spec spec;
    int64_t fingerprint; /* of a sample of its first values, which tells one model from another */
    lora_settings lora;
} model_weight;

/* How the caller wants the weights held. With no dtype and no quantization, as they were saved. */
typedef struct {
    pli_dtype dtype;
    pli_quantization quantization;
    pli_compute compute;
    int threads;
} weight_request;

typedef struct {
    arena memory;
    const model_config *config;
    VEC(model_weight *) weights; /* the token embedding is first */
    map by_name;
    pli_store *store;
    weight_request request;
    double final_gain;    /* the largest of the final norm's; set it before filling, if known */
    bool came_quantized;  /* some weight did, whatever it is now */
    bool rank_stabilized; /* the adapter's scales are alpha over the rank's root, not the rank */
    bool incomplete;      /* memory ran out while the weights were listed */
    peft_training peft;
} weight_table;

/* Lists the weights, which are yet to be filled. Free the table even after a failure. */
pli_status weight_table_init(weight_table *table, const model_config *config,
                             weight_request request);
void weight_table_free(weight_table *table);

/* The token embedding's dtype, which stands for that of the model. */
pli_dtype weight_table_dtype(const weight_table *table);

int64_t weight_elements(const model_weight *weight);
int64_t weight_table_parameters(const weight_table *table);
int64_t weight_table_adapter_parameters(const weight_table *table); /* 0 with no adapter */

/* Reads the store's tensors, in the dtypes that they have when the graph is built. */
weight_source weight_table_source(weight_table *table);

static inline bool weight_is_adaptable(const model_weight *weight) {
    weight_role role = weight->spec.role;
    return role == WEIGHT_LINEAR || role == WEIGHT_RESIDUAL || role == WEIGHT_VALUES;
}

static inline bool weight_is_head(const weight_table *table, const model_weight *weight) {
    return weight->spec.role == (table->config->tied ? WEIGHT_TOKENS : WEIGHT_HEAD);
}

enum { LORA_A, LORA_B, LORA_FACTORS };

typedef struct {
    char name[2 * WEIGHT_NAME_BYTES];
    int64_t shape[2];
} lora_factor;

/* A or B of a weight's adapter. Both are f32. */
lora_factor weight_lora_factor(const weight_table *table, const model_weight *weight, int which);

#endif
