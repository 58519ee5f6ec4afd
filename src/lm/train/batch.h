/* Records laid out as the fields of a training batch: flat tokens, and each row's offset.
 */
#ifndef PLIANT_LM_TRAIN_BATCH_H
#define PLIANT_LM_TRAIN_BATCH_H

#include "lm/train/dataset.h"
#include "lm/train/epoch_order.h"

typedef enum {
    FIELD_IDS,
    FIELD_POSITIONS,
    FIELD_OFFSETS,
    FIELD_TARGETS,       /* negative for none */
    FIELD_ROW_RECORDS,   /* the index in the data set, which keys dropout */
    FIELD_TOKEN_RECORDS, /* the same for each token */
    FIELD_LENGTHS,       /* of each token's record */
    FIELD_PREDICTORS, /* which token predicts each target; padded batches have a target for all */
    /* A scored batch has these too. Its targets are those with a weight. */
    FIELD_WEIGHTS,
    FIELD_DIVISOR,           /* the batch's part of what the step's loss is divided by */
    FIELD_SCORED_PREDICTORS, /* as above, for the tokens that have no weight */
    FIELD_SCORED_TARGETS,
    FIELD_KEY_TOKENS, /* see network.key_tokens */
    FIELD_KEY_OFFSETS,
    /* Only batches of texts have the rest. Their predictors are rows, and their targets are classes
     * or places among the documents. Dropout is keyed by rows, and not by records. */
    FIELD_TYPES,
    FIELD_PROMPT_LENGTHS,
    FIELD_DOCUMENTS, /* the rows that are positives or negatives */
    FIELD_VALUES,    /* what a record's outputs should be, where it has no one class */
    FIELD_COUNT
} batch_field;

/* Values for each token but the first of each record. Record r has them from offsets[r]. */
typedef struct {
    const int64_t *offsets;
    const float *weights; /* of the cross-entropies */
    double *logprobs;
    bool is_sum; /* the loss is the weighted sum itself, and not its mean over the targets */
} token_scoring;

/* A token of a scored batch, as the token before it predicts it. */
typedef struct {
    int64_t place; /* in a token_scoring */
    int32_t id;
    int32_t first; /* the earliest prediction of the same token after the same prefix */
    int32_t slot;  /* of a first one: among the batch's targets, with or without a weight */
    float weight;  /* of a first one: the sum over all that repeat it */
} token_prediction;

/* Starts as {0}, and keeps its memory from one batch to the next. */
typedef struct {
    pli_batch batch;
    pli_field fields[FIELD_COUNT];
    int64_t sizes[FIELD_COUNT];
    char key[32];
    int32_t *block;
    size_t capacity;
    float *values;
    size_t value_capacity;
    int64_t value_shape[2];
    token_prediction *predictions; /* one for each key token */
    size_t prediction_capacity;
} token_batch;

/* A ragged batch. It leaves out each record's last token, and records with no targets. */
pli_status token_batch_pack(token_batch *out, const dataset *set, record_list records);

/* A ragged batch that scores every token. With `shares_prefixes`, a record leaves out the tokens
 * that it begins with if the record before it does too. */
pli_status token_batch_pack_scored(token_batch *out, const dataset *set, record_list records,
                                   const token_scoring *scoring, float divisor,
                                   bool shares_prefixes);

/* Copies a scored batch's log-probabilities from the statistics of its step. */
void token_batch_read_logprobs(const token_batch *batch, const pli_step_result *result,
                               const token_scoring *scoring);

/* A ragged batch of a classifier's or an embedder's records. */
pli_status token_batch_pack_texts(token_batch *out, const dataset *set, record_list records);

/* A padded batch of exactly `rows` rows of `bucket` tokens, under a key that gives this shape its
 * own program. */
pli_status token_batch_pad(token_batch *out, const dataset *set, record_list records, int64_t rows,
                           int64_t bucket);

void token_batch_free(token_batch *out);

/* A field in a step's graph, or NULL if the batch lacks it. */
pli_value *token_batch_field(pli_step *step, batch_field field);

/* FIELD_VALUES, as f32[targets, width]. */
pli_value *token_batch_values(pli_step *step, int width);

#endif
