/* A model's weights and its adapter: which there are, the store that holds them under the names
 * that transformers and peft give them, and their values in a graph. */
#ifndef PLIANT_LM_MODELS_WEIGHT_TABLE_H
#define PLIANT_LM_MODELS_WEIGHT_TABLE_H

#include "base/map.h"
#include "lm/network/network.h"

/* LoRA adds `scale` times B [out, rank] times A [rank, in] to a weight. An embedding's inputs are
 * its rows. */
typedef struct {
    int rank; /* 0 for none */
    double alpha, scale;
} lora_settings;

/* An adapter may hold a whole copy of a weight, which is then used in its place. */
typedef enum {
    COPY_NONE,
    COPY_FROZEN,  /* such as an embedding with rows for new tokens */
    COPY_TRAINED, /* by peft's modules_to_save or bias */
} weight_copy;

/* The settings that apply to a whole adapter. */
typedef struct {
    double dropout;
    bool rank_stabilized; /* the scales are alpha over the rank's root, not the rank */
    bool freezes_b;       /* as MiCA does */
    const char *bias;     /* peft's word for the biases that are trained, or NULL for none */
    bool ensures_tying;   /* peft's ensure_weight_tying, as a loaded adapter has it */
    /* A tied head may use the embedding's copy, and the transposes of its factors. */
    bool head_shares_copy, head_shares_factors;
    uint64_t frozen_fingerprint; /* of the tensors that are not trained, which no checkpoint has */
} peft_settings;

typedef struct model_weight {
    weight_spec spec;
    int64_t fingerprint; /* of a sample of its first values, which tells one model from another */
    lora_settings lora;
    weight_copy copy;
    bool is_drawn; /* it is of a new head, and no file of the model has it */
    /* The spec's module follows the model's task. An adapter's tensors stay under this name. */
    char first_module[WEIGHT_NAME_BYTES];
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
    VEC(model_weight *) uses;    /* `weights` plus a tied head, which may be adapted alone */
    map by_name;                 /* of the uses */
    model_weight *head;          /* a language model's; in any other, a weight with no name */
    pli_store *store;
    weight_request request;
    double final_gain;   /* the final norm's largest; if known, set it before filling */
    bool came_quantized; /* some weight was quantised in its file */
    bool incomplete;     /* memory ran out while the weights were listed */
    peft_settings peft;
} weight_table;

/* Lists the weights, which are yet to be filled. Free the table even after a failure. */
pli_status weight_table_init(weight_table *table, const model_config *config,
                             weight_request request);
/* Adds the weights that `build` reads and the table lacks, which are yet to be filled. It gets a
 * network that has been started, in a graph that is then thrown away. */
typedef void network_builder(const network *net, const void *context);
pli_status weight_table_extend(weight_table *table, network_builder *build, const void *context);

void weight_table_free(weight_table *table);

/* The token embedding's dtype, which stands for that of the model. */
pli_dtype weight_table_dtype(const weight_table *table);

int64_t weight_elements(const model_weight *weight);
int64_t weight_table_parameters(const weight_table *table);
int64_t weight_table_adapter_parameters(const weight_table *table); /* 0 with no adapter */

/* Reads the store's tensors, in the dtypes that they have when the graph is built. */
weight_source weight_table_source(weight_table *table);

/* The same with the adapter off. It goes with the base's own vocabulary. */
weight_source weight_table_base_source(weight_table *table);

/* Whether it is one of the layers' large matrices, which quantising is for. */
static inline bool weight_is_layer_matrix(const model_weight *weight) {
    weight_role role = weight->spec.role;
    return role == WEIGHT_LINEAR || role == WEIGHT_RESIDUAL || role == WEIGHT_VALUES ||
           role == WEIGHT_EXPERTS;
}

/* Whether "all-linear" names it. */
static inline bool weight_is_linear(const model_weight *weight) {
    weight_role role = weight->spec.role;
    return role == WEIGHT_DENSE || (role != WEIGHT_EXPERTS && weight_is_layer_matrix(weight));
}

static inline bool weight_is_looked_up(const model_weight *weight) {
    return weight->spec.role == WEIGHT_TOKENS || weight->spec.role == WEIGHT_POSITIONS;
}

static inline bool weight_takes_lora(const model_weight *weight) {
    weight_role role = weight->spec.role;
    return weight_is_linear(weight) || weight_is_looked_up(weight) || role == WEIGHT_HEAD ||
           role == WEIGHT_OUTPUT;
}

static inline bool weight_is_head(const weight_table *table, const model_weight *weight) {
    return weight->spec.role == (table->config->tied ? WEIGHT_TOKENS : WEIGHT_HEAD);
}

static inline model_weight *weight_table_embedding(const weight_table *table) {
    return table->uses.items[0];
}

static inline model_weight *weight_table_head(const weight_table *table) { return table->head; }

/* The matrix or gain of the module that a weight belongs to, or else the weight itself. */
const model_weight *weight_table_main(const weight_table *table, const model_weight *weight);

/* Whether a matrix is held as [in, out]. */
static inline bool weight_is_transposed(const weight_table *table, const model_weight *weight) {
    return weight_is_layer_matrix(weight) ? table->config->family->transposed_linear
                                          : weight_is_looked_up(weight);
}

/* ---- An adapter's tensors ---- */

typedef enum { LORA_A, LORA_B, ADAPTER_COPY, ADAPTER_PARTS } adapter_part;

typedef struct {
    char text[2 * WEIGHT_NAME_BYTES];
} tensor_name;

typedef struct {
    model_weight *weight;
    adapter_part part;
    tensor_name key; /* in peft's file, where it has this shape */
    int rank;
    int64_t shape[WEIGHT_MAX_RANK];
    tensor_name stored; /* the key, unless the tensor is `shared` or the task has changed */
    bool shared;        /* the head uses the embedding's copy, or its factor transposed */
} adapter_tensor;

static inline bool adapter_tensor_is_frozen(const adapter_tensor *tensor, bool freezes_b) {
    return tensor->part == ADAPTER_COPY ? tensor->weight->copy == COPY_FROZEN
                                        : tensor->part == LORA_B && freezes_b;
}

/* Describes a part, whether or not the adapter has it. Factors are f32. */
adapter_tensor weight_adapter_tensor(const weight_table *table, model_weight *weight,
                                     adapter_part part);

/* Gives each tensor that the adapter has in turn, from a `place` of 0. False after the last. */
bool weight_table_next_adapter_tensor(const weight_table *table, int *place,
                                      adapter_tensor *tensor);

/* The name in a file of one expert's part of a stack. */
tensor_name weight_part_name(const weight_spec *stack, int expert);

/* Where the store has a weight: with no regard to an adapter, and as graphs read it. */
const char *weight_base_name(const weight_table *table, const model_weight *weight);
tensor_name weight_current_name(const weight_table *table, model_weight *weight);

#endif
