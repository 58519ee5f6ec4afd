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

/* How peft would go on training a loaded adapter, and Pliant does not. */
typedef struct {
    double dropout;
    bool freezes_b;
} peft_training;

typedef struct model_weight {
    weight_spec spec;
    int64_t fingerprint; /* of a sample of its first values, which tells one model from another */
    lora_settings lora;
} model_weight;

typedef struct {
    arena memory;
    const model_config *config;
    VEC(model_weight *) weights; /* the token embedding is first */
    map by_name;
    pli_store *store;
    bool int8, fine_head; /* set these before filling; a fine head is f16 in place of int8 */
    bool rank_stabilized; /* the adapter's scales are alpha over the rank's root, not the rank */
    bool incomplete;      /* memory ran out while the weights were listed */
    peft_training peft;
} weight_table;

/* Lists the weights, which are yet to be filled. Free the table even after a failure. */
pli_status weight_table_init(weight_table *table, const model_config *config);
void weight_table_free(weight_table *table);

/* Refuses weights that would not fit in memory as `dtype`, before the first is filled. */
pli_status weight_table_admit(const weight_table *table, pli_dtype dtype);

/* Gives a weight its first values, converted to `dtype`, or to int8 if the table has it so. */
pli_status weight_table_fill(weight_table *table, model_weight *weight, const pli_tensor *values,
                             pli_dtype dtype);

/* The token embedding's dtype, which stands for that of the model. */
pli_dtype weight_table_dtype(const weight_table *table);

int64_t weight_elements(const model_weight *weight);
int64_t weight_table_parameters(const weight_table *table);
int64_t weight_table_adapter_parameters(const weight_table *table); /* 0 with no adapter */

/* Reads the store's tensors, in the dtypes that they have when the graph is built. */
weight_source weight_table_source(weight_table *table);

static inline bool weight_is_adaptable(const model_weight *weight) {
    return weight->spec.role == WEIGHT_LINEAR || weight->spec.role == WEIGHT_RESIDUAL;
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
