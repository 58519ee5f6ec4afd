/* Runs many jobs through a model at once. Jobs that finish leave the batch, and waiting ones join
 * it in order. What a job does with the model's results is up to its kind. */
#ifndef PLIANT_LM_GENERATE_SCHEDULER_H
#define PLIANT_LM_GENERATE_SCHEDULER_H

#include "lm/generate/job.h"
#include "lm/models/step.h"

typedef struct scheduler scheduler;

typedef struct {
    bool scoring; /* run all tokens for log-probabilities, not a prompt for logits */

    /* Takes a step's values: the log-probabilities of the `count` tokens up to job->cached, or the
     * logits of `count` rows, which it may overwrite, to append a token to each. An error finishes
     * the job. */
    pli_status (*advance)(scheduler *batch, batch_job *job, float *values, size_t count);

    void (*release)(scheduler *batch, batch_job *job);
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

    /* A step visits only the jobs that take part in it, or that wait for one of those. */
    job_list all; /* not yet removed */
    job_list waiting, prefilling, decoding;
    int64_t arrivals;

    /* Rows of the cache keep their numbers, and an emptied one waits here for the next job. There
     * is room for all of them, so that giving one back cannot fail. */
    int *spare_rows;
    size_t spare_count, spare_capacity;

    void *prompts; /* the prefix cache's index of the running jobs: see prefixes.c */
    int64_t donors_considered;
    job_list orphans; /* their donors have left, and they seek others before the next step */

    /* What the latest job to leave had run stays in a row of the cache, for others to share. */
    batch_job departed;
    pli_tokens departed_tokens;
    int departed_row;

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
batch_job *scheduler_new_job(scheduler *batch, size_t bytes, int width, const int32_t *ids,
                             size_t count);
void scheduler_free_job(scheduler *batch, batch_job *job);
void scheduler_add(scheduler *batch, batch_job *job);

static inline int scheduler_running(const scheduler *batch) {
    return batch->prefilling.count + batch->decoding.count;
}

/* Frees a job that was added, whether it is finished or not. */
void scheduler_remove(scheduler *batch, batch_job *job);

pli_status scheduler_step(scheduler *batch);

/* Makes the cache's row i of a running job what its row parents[i] was, for `count` active rows. */
pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents);

#endif
