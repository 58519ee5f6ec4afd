/* A decoder of your own. Given as a function over flat tokens, it becomes a pli_model, which
 * generates, scores, trains and takes adapters as the built-in ones do. Part of pliant_lm.h. */
#ifndef PLIANT_LM_CUSTOM_H
#define PLIANT_LM_CUSTOM_H

#include "pliant_kv.h"
#include "pliant_lm_generate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* One call of the model: some more tokens of any number of rows, with no padding. Pliant owns it,
 * and later releases may add fields. */
typedef struct {
    pli_graph *graph;
    pli_value *ids, *positions; /* [tokens] */
    pli_value *offsets;         /* [rows + 1]: row r has tokens offsets[r] to offsets[r + 1] */
    pli_kv *kv;                 /* which has been advanced; tokens may mix only through it */
} pli_model_step;

typedef struct {
    size_t size;
    int vocabulary, width;
    int context; /* the most tokens of a record, unless a call asks for more */

    /* From the tokens' embeddings, f32[tokens, width], to the input of the head, of that type too.
     * With no head, to the logits, [tokens, vocabulary]. It is called for each graph that the
     * model builds, as long as the model lives, and must read the same weights each time. */
    pli_value *(*forward)(const pli_model_step *step, pli_value *x, void *context);
    void *forward_context;

    /* Module names. Each has NAME.weight, [vocabulary, width]. A head runs only on the tokens that
     * need it, and fused with the loss. It may be NULL. */
    const char *embedding, *head;
    bool tied; /* the head uses the embedding's weight */

    pli_optional_int eos; /* default: as the folder's files say, or none */
    double dropout;       /* the rate of pli_model_dropout in training */

    /* In place of `head`, for one that is more than a product: from rows of the result of
     * `forward`, which may then have any constant width, to their logits. It gets only the tokens
     * that need them, so it must not use those of the step. */
    pli_value *(*logits)(const pli_model_step *step, pli_value *hidden, void *context);

    /* Tensors of your own, which those functions read with pli_state when the model generates or
     * scores. They are neither trained nor saved. The store must outlive the model. */
    pli_store *store;
} pli_model_definition;

/* Such a model, with the weights in a folder's safetensors files, such as pli_model_save writes.
 * The folder's tokenizer and generation settings are used if it has any. With from_scratch it needs
 * no weights, and may be NULL. The definition is copied. */
PLI_API pli_model *pli_model_define(const pli_model_definition *definition, const char *folder,
                                    const pli_model_options *options);

/* ---- Within `forward`. A name has at most 72 bytes. Results are f32. ---- */

/* x [tokens, ..., in] times MODULE.weight [out, in], plus MODULE.bias. The weight follows the
 * model's options, so it may be packed or quantised, and it takes LoRA. */
PLI_API pli_value *pli_model_linear(const pli_model_step *step, const char *module, pli_value *x,
                                    int64_t out, bool bias);

/* Rows of MODULE.weight [rows, width], for indices [tokens]. */
PLI_API pli_value *pli_model_look_up(const pli_model_step *step, const char *module, int64_t rows,
                                     int64_t width, pli_value *indices);

/* How a weight starts when it is made from scratch. */
typedef enum { PLI_START_RANDOM, PLI_START_ONES, PLI_START_ZEROS } pli_start;

/* Any other weight, of rank 1 to 3, by its whole name, as in "norm.weight". */
PLI_API pli_value *pli_model_parameter(const pli_model_step *step, const char *name, int rank,
                                       const int64_t *shape, pli_start start);

/* Dropout of x [tokens, ...], in training only. Its masks do not depend on the batching. */
PLI_API pli_value *pli_model_dropout(const pli_model_step *step, pli_value *x);

#ifdef __cplusplus
}
#endif
#endif
