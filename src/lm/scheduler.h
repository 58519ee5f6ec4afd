/* Runs many records through a model at once. Rows that finish leave the batch, waiting records join
 * it, and results come out in the order of the records. */
#ifndef PLIANT_LM_SCHEDULER_H
#define PLIANT_LM_SCHEDULER_H

#include "lm/model.h"

/* The start of a job's own kind of row. */
typedef struct batch_row {
    struct batch_row *next; /* in the order of the records */
    int64_t index;
    pli_tokens tokens;
    size_t given;  /* tokens that came from the record */
    size_t cached; /* tokens that have been run */
    page_list pages;
    bool finished;
} batch_row;

typedef struct {
    int batch_size, chunk;
    int64_t context;
} batch_limits;

/* What generating and scoring do differently. Each function receives the job's `context`. */
typedef struct {
    size_t row_bytes;
    bool scoring; /* run whole records for log-probabilities, not prompts for logits */
    void *context;

    /* Sets up a zeroed row that has its tokens. It may finish the row at once. */
    pli_status (*begin)(void *context, batch_row *row);

    /* Takes a step's values for a row: the log-probabilities of the `count` tokens up to
     * row->cached, or the logits of a next token to append, which it may overwrite. */
    pli_status (*advance)(void *context, batch_row *row, float *values, size_t count);

    /* Hands on what there is of the oldest row: after each step, and lastly when it is finished. */
    pli_status (*deliver)(void *context, batch_row *row);

    void (*release)(batch_row *row);
} batch_job;

/* Checks the limits, and replaces each zero with its default. */
pli_status batch_limits_resolve(batch_limits *limits, const pli_model *model);

pli_status batch_run(pli_model *model, pli_data *data, batch_limits limits, const batch_job *job,
                     pli_throughput *throughput);

#endif
