/* The scheduler of the continuous batch, which runs many jobs through a model at once. Jobs that
 * finish leave the batch, and waiting ones join it in order. What a job does with the model's
 * results is up to its kind. */
#ifndef PLIANT_LM_GENERATE_SCHEDULER_H
#define PLIANT_LM_GENERATE_SCHEDULER_H

#include "lm/generate/job.h"
#include "lm/models/step.h"

typedef struct scheduler scheduler;

typedef struct {
    bool scoring; /* whether it wants each token's log-probability, in place of next-token logits */

    /* Receives a step's results. For scoring, they are the log-probabilities of the `count` tokens
     * up to job->cached. Otherwise they are the logits of the last `count` tokens of each active
     * row, which it may overwrite. Once it has those of a row's last token, it appends one. An
     * error finishes the job. */
    pli_status (*advance)(scheduler *batch, batch_job *job, float *values, size_t count);

    void (*release)(scheduler *batch, batch_job *job);
} job_kind;

typedef struct {
    int batch_size, chunk;
    int64_t context;
    /* Decoding waits for the prompts of all running jobs, so that more rows share each read of the
     * weights. That takes fewer steps in all, but leaves longer gaps between tokens. */
    bool prompts_first;
} batch_limits;

struct scheduler {
    pli_model *model; /* NULL until the scheduler has started */
    const job_kind *kind;
    batch_limits limits;

    /* A step visits only the jobs that take part in it, or that wait for one of those. */
    job_list all; /* not yet removed */
    job_list waiting, prefilling, decoding;
    int64_t arrivals;

    /* The free list of cache rows, which keep their numbers. It has room for every row, so that
     * freeing one cannot fail. */
    int *spare_rows;
    size_t spare_count, spare_capacity;

    void *prompts; /* the prefix cache's index of the running jobs: see prefix_cache.c */
    int64_t prefix_probes;
    bool recurrent; /* the model has recurrent layers, so a prefix must end at a snapshot */
    job_list pending_lookups; /* jobs whose source left; they look again before the next step */

    /* The last job to leave keeps its tokens in a cache row, as a prefix for later jobs. */
    batch_job retained;
    pli_tokens retained_tokens;
    int retained_row;

    /* The rows of the next step, and the job that each belongs to. */
    step_row *parts;
    batch_job **owners;
    size_t part_count, part_capacity, owner_capacity;

    pli_throughput throughput;
    int64_t shared_tokens;
};

/* Checks the limits, and replaces each zero with its default. */
pli_status batch_limits_resolve(batch_limits *limits, const pli_model *model);

/* The most prefill tokens in one step, over all rows. */
size_t batch_prompt_tokens(int chunk);

/* The model is busy until scheduler_end, which frees all jobs and is safe to call after a failed
 * start. */
pli_status scheduler_start(scheduler *batch, pli_model *model, batch_limits limits,
                           const job_kind *kind);
void scheduler_end(scheduler *batch);

/* Makes a zeroed job of `bytes`, with the tokens in its first row. The caller adds or frees it. */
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

/* Gives a running job `count` active rows, where cache row i is a fork of its row parents[i]. */
pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents);

#endif
