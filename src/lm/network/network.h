/* A model as a graph over flat tokens, and the layers with weights from which its blocks are made.
 * Where the weights come from, and which keys the queries see, is up to the caller. */
#ifndef PLIANT_LM_NETWORK_NETWORK_H
#define PLIANT_LM_NETWORK_NETWORK_H

#include "lm/network/config.h"
#include "pliant_kv.h"

enum { WEIGHT_NAME_BYTES = 96, WEIGHT_MAX_RANK = 3 };

/* Where a module is, if not in a layer: in the base model, or in a head outside it. */
enum { NO_LAYER = -1, IN_HEAD = -2 };

typedef enum {
    WEIGHT_TOKENS,    /* the embedding, which may be the head too */
    WEIGHT_POSITIONS, /* any other table that is looked up */
    WEIGHT_HEAD,      /* a language model's; asked for even if it is tied */
    WEIGHT_LINEAR,    /* in a layer */
    WEIGHT_RESIDUAL,  /* the same, where the result is added to the layer's input */
    WEIGHT_VALUES,    /* the same, where the result is attention's values and nothing else */
    WEIGHT_EXPERTS,   /* the matrices of a layer's experts, one below the other */
    WEIGHT_DENSE,     /* a linear layer that is too small or too sensitive to be quantised */
    WEIGHT_OUTPUT,    /* the same, but no target of "all-linear": a classifier's last layer */
    WEIGHT_ROUTER,
    WEIGHT_GAIN,
    WEIGHT_BIAS,
    WEIGHT_PARAMETER, /* any other, such as the taps of a convolution */
} weight_role;

typedef struct {
    char module[WEIGHT_NAME_BYTES];    /* its name in PyTorch, by which an adapter knows it */
    char name[WEIGHT_NAME_BYTES + 16]; /* in files, ending in ".weight", ".bias" or the like */
    weight_role role;
    int layer, rank;
    int64_t shape[WEIGHT_MAX_RANK];
    /* A stack of experts is this many tensors in a file. The name of each has its number at the
     * offset `number_at`. */
    int stacked, number_at;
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
    double at[DROPOUT_PLACES];
} dropout_rates;

struct network {
    pli_graph *graph;
    const model_config *config;
    weight_source weights;
    pli_compute arithmetic; /* see arithmetic.h */
    pli_dtype kv_dtype;     /* of a cache, even if `kv` keeps none */
    bool imitates_cache;    /* `kv` keeps none, but keys and values are rounded as if it did */
    dropout_rates dropout;
    pli_value *row_keys, *token_keys; /* of attention's dropout, i64[rows], and of the rest */
    bool recompute;                   /* each layer, for its gradients */

    /* The step's rows. Row r has the tokens from offsets[r] to offsets[r + 1]. */
    pli_value *ids, *positions, *offsets;
    pli_value *types;   /* [tokens]: which text of a pair each is in; NULL for the first */
    pli_value *lengths; /* [tokens]: of each one's record, if the model has a long_after */
    pli_kv *kv;

    /* If set, a row's keys are not its own tokens but those that `key_tokens` lists, from
     * key_offsets[r]. Its own come last, after a prefix that it shares with other rows. */
    pli_value *key_tokens, *key_offsets;
};

/* Sets the step's rows, and appends them to a new cache of that lifetime. The lengths become
 * those of the rows. */
void network_start(network *net, pli_kv_lifetime lifetime, pli_value *ids, pli_value *offsets);

/* i64[tokens], after network_start. */
pli_value *network_row_of_each_token(const network *net);

/* ---- Weights. `layer` is a layer's number, NO_LAYER or IN_HEAD. ---- */

/* What begins the names of the base model's modules, in the class that transformers loads. */
const char *network_module_base(const model_config *config);

/* MODULE.weight, or MODULE.bias. It is a matrix, or with no columns a vector. */
weight_spec network_describe(const network *net, int layer, const char *module, weight_role role,
                             int64_t rows, int64_t columns);

/* The weight in the dtype that it is stored in. */
pli_value *network_declare(const network *net, weight_spec weight);

/* MODULE.NAME in f32, as in "linear_attn" and "A_log". */
pli_value *network_parameter(const network *net, int layer, const char *module, const char *name,
                             int rank, const int64_t *shape);

/* Whether a product with this weight takes bf16 operands. A quantised weight rounds its
 * activations by itself. */
bool network_runs_in_bf16(const network *net, const weight_spec *weight);

bool network_has_lora(const network *net, const weight_spec *weight);

/* ---- Layers, each with its adapter if it has one. Results are f32. ---- */

pli_value *network_linear(const network *net, int layer, const char *module, weight_role role,
                          pli_value *x, int64_t out, bool biased);

/* The family's norm over the last axis, or x itself if `module` is NULL. */
pli_value *network_norm(const network *net, int layer, const char *module, pli_value *x);

/* Rows of a table [rows, width]. Its row `padding` gets no gradient, and is -1 for none. */
pli_value *network_look_up(const network *net, weight_spec table, pli_value *indices, int padding);

/* Dropout of x [tokens, ...] by net->token_keys. `use` tells one use from the others, so that each
 * has its own random numbers. */
pli_value *network_drop(const network *net, dropout_place place, int64_t use, pli_value *x);

/* ---- Shapes ---- */

/* The tokens of x that `kept` lists, or all if it is NULL. */
static inline pli_value *only_tokens(pli_value *kept, pli_value *x) {
    return kept ? pli_gather(x, 0, kept) : x;
}

/* The network for a layer that takes only those tokens. */
static inline network network_at_tokens(const network *net, pli_value *kept) {
    network part = *net;
    if (net->token_keys) part.token_keys = only_tokens(kept, net->token_keys);
    return part;
}

/* `size` elements of the last axis, from `start`. */
pli_value *columns_of(pli_value *x, int64_t start, int64_t size);

/* [tokens, heads * size] as [tokens, heads, size]. */
pli_value *split_heads(pli_value *x, int64_t heads);

pli_value *times(pli_value *x, double factor);

#endif
