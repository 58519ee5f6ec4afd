/* Runs many jobs through a model at once. Jobs that finish leave the batch, and waiting ones join
 * it in order. What a job does with the model's results is up to its kind. */
#ifndef PLIANT_LM_SCHEDULER_H
#define PLIANT_LM_SCHEDULER_H

#include "lm/step.h"

typedef struct scheduler scheduler;

/* The start of a kind's own struct, which comes from mem_zeroed. */
typedef struct batch_job {
    struct batch_job *next; /* in the order of arrival */
    int64_t index;
    pli_tokens *rows; /* the tokens of each of its rows, of which beams have several */
    int width;        /* how many rows it has */
    int active;       /* how many of them are in use: one, until the given tokens have been run */
    size_t given;     /* tokens that it came with */
    size_t cached;    /* tokens of each row that have been run */
    bool finished;
    held_error failure; /* that finished it */

    int first_row;           /* in the cache, or NO_ROW unless it is running */
    struct batch_job *donor; /* an older job, which has yet to run the start of this one */
    size_t shared;           /* how many tokens that is */
} batch_job;

enum { NO_ROW = -1 };

typedef struct {
    bool scoring; /* run all tokens for log-probabilities, not a prompt for logits */

    /* Takes a step's values: the log-probabilities of the `count` tokens up to job->cached, or the
     * logits of `count` rows, which it may overwrite, to append a token to each. An error finishes
     * the job. */
    pli_status (*advance)(scheduler *batch, batch_job *job, float *values, size_t count);

    void (*release)(batch_job *job);
} job_kind;

typedef struct {
    int batch_size, chunk;
    int64_t context;
    /* Decoding waits for the prompts of all running jobs, so that more rows share each reading of
     * the weights: fewer steps in all, and longer gaps between tokens. */
    bool prompts_first;
} batch_limits;

struct scheduler {
    pli_model *model; /* NULL unless it has started */
    const job_kind *kind;
    batch_limits limits;

    batch_job *oldest, **end; /* every job not yet removed */
    int running, waiting;

    /* What the latest job to leave had run stays in the cache's first row, for others to share. */
    batch_job departed;
    pli_tokens departed_tokens;

    /* The next step. */
    step_row *parts;
    batch_job **owners;
    size_t part_count, part_capacity, owner_capacity;

    pli_throughput throughput;
    int64_t shared_tokens;
};

/* Checks the limits, and replaces each zero with its default. */
pli_status batch_limits_resolve(batch_limits *limits, const pli_model *model);

/* The most given tokens in one step, over all rows. */
size_t batch_prompt_tokens(int chunk);

/* The model is busy until the end, which frees all jobs, and is harmless after a failed start. */
pli_status scheduler_start(scheduler *batch, pli_model *model, batch_limits limits,
                           const job_kind *kind);
void scheduler_end(scheduler *batch);

/* A zeroed job of `bytes`, with a copy of the tokens in its first row. Add it, or else free it. */
batch_job *scheduler_new_job(const scheduler *batch, size_t bytes, int width, const int32_t *ids,
                             size_t count);
void scheduler_free_job(const scheduler *batch, batch_job *job);
void scheduler_add(scheduler *batch, batch_job *job);

/* Frees a job that was added, whether it is finished or not. */
void scheduler_remove(scheduler *batch, batch_job *job);

pli_status scheduler_step(scheduler *batch);

/* Makes the cache's row i of a running job what its row parents[i] was, for `count` active rows. */
pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents);

#endif
