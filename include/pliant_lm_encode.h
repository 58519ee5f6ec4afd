/* Embedding, reranking and classifying: one result for each whole text. Part of pliant_lm.h.
 *
 * All three stream their records through steps that are filled by tokens, with no padding, and give
 * results in the order of the records. No result depends on batch_size, batch_tokens, threads or
 * the other records. A record that is refused ends the call, after the results of those before it.
 * docs/reference/encoders.md has the rules. */
#ifndef PLIANT_LM_ENCODE_H
#define PLIANT_LM_ENCODE_H

#include "pliant_lm_generate.h"

#ifdef __cplusplus
extern "C" {
#endif

/* It is valid until the callback returns. */
typedef struct {
    int64_t index;       /* of the record */
    const float *values; /* the embedding, the scores or the logits */
    size_t count;
    const char *label; /* from pli_classify, the name of the first of the greatest logits */
    size_t tokens;     /* that were run */
    bool truncated;
    const char *file; /* these two as in pli_record */
    int64_t line;
} pli_encoding;

typedef struct {
    size_t size;
    int batch_size;     /* the most records in a step; default: no limit */
    int batch_tokens;   /* the most tokens in a step, unless one record has more */
    int64_t max_length; /* the most tokens of a record; default: the folder's */
    bool truncate;      /* cut a longer record, and do not refuse it */

    /* What goes before each text or query: a text, or the name of one of the folder's prompts. With
     * neither, the folder's default prompt does, except in pli_classify. "" is no prompt. */
    const char *prompt, *prompt_name;

    /* These two are for pli_embed, and apply in this order after the folder's own modules. */
    int dimensions; /* how many values to keep; default: the folder's truncate_dim, else all */
    bool normalize; /* to a length of 1 */

    /* It ends the call by returning another status than PLI_OK. */
    pli_status (*on_result)(void *context, const pli_encoding *result);
    void *callback_context;
} pli_encode_options;

/* The embedding of each text or list of ids, as SentenceTransformer.encode gives it. Any model can
 * embed, a decoder too. In each of the three `throughput` may be NULL, and counts as prefill. */
PLI_API pli_status pli_embed(pli_model *model, pli_data *data, const pli_encode_options *options,
                             pli_throughput *throughput);

/* The score of each text for the query, as CrossEncoder.predict gives it. Most rerankers give one
 * value. If `query` is NULL, each record is a pair of a query and a text, or the ids of one. */
PLI_API pli_status pli_rerank(pli_model *model, const char *query, size_t query_length,
                              pli_data *data, const pli_encode_options *options,
                              pli_throughput *throughput);

/* The logits of a sequence classifier for each text, pair or list of ids. */
PLI_API pli_status pli_classify(pli_model *model, pli_data *data, const pli_encode_options *options,
                                pli_throughput *throughput);

typedef enum { PLI_TASK_EMBED, PLI_TASK_RERANK, PLI_TASK_CLASSIFY } pli_encoder_task;

typedef struct {
    size_t size;
    int64_t count;      /* the values in each result */
    int64_t max_length; /* the most tokens of a record */
} pli_encoder_info;

/* What a call with these options would give. It fails if that call would, before any record. */
PLI_API pli_status pli_model_get_encoder_info(const pli_model *model, pli_encoder_task task,
                                              const pli_encode_options *options,
                                              pli_encoder_info *info);

/* The name of a classifier's label, which the model owns, or NULL past the last. */
PLI_API const char *pli_model_label(const pli_model *model, int64_t index);

#ifdef __cplusplus
}
#endif
#endif
