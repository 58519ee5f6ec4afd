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
    FIELD_COUNT
} batch_field;

/* Starts as {0}, and keeps its memory from one batch to the next. */
typedef struct {
    pli_batch batch;
    pli_field fields[FIELD_COUNT];
    int64_t sizes[FIELD_COUNT];
    char key[32];
    int32_t *block;
    size_t capacity;
} token_batch;

/* A ragged batch. It leaves out each record's last token, and records with no targets. */
pli_status token_batch_pack(token_batch *out, const dataset *set, record_list records);

/* A padded batch of exactly `rows` rows of `bucket` tokens, under a key that gives this shape its
 * own program. */
pli_status token_batch_pad(token_batch *out, const dataset *set, record_list records, int64_t rows,
                           int64_t bucket);

void token_batch_free(token_batch *out);

/* A field in a step's graph, or NULL if the batch lacks it. */
pli_value *token_batch_field(pli_step *step, batch_field field);

#endif
