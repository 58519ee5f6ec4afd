/* The scheduler of the continuous batch, which runs many jobs through a model at once. Jobs that
 * finish leave the batch, and waiting ones join it in order. What a job does with the model's
 * results is up to its kind. */
#ifndef PLIANT_LM_GENERATE_SCHEDULER_H
#define PLIANT_LM_GENERATE_SCHEDULER_H

#include "lm/generate/job.h"
#include "lm/generate/row_pool.h"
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

    /* These two may be NULL. The first may give decoding jobs draft tokens, whose logits `advance`
     * then gets too. The second is told when a job stops running, for good or for now. */
    pli_status (*propose)(scheduler *batch);
    void (*stop)(scheduler *batch, batch_job *job);
} job_kind;

typedef struct {
    int batch_size, chunk;
    int64_t context;
    /* Decoding waits for the prompts of all running jobs, so that more rows share each read of the
     * weights. That takes fewer steps in all, but leaves longer gaps between tokens. */
    bool prompts_first;
} batch_limits;

/* In bytes of the KV cache: see admission.h. */
typedef struct {
    int64_t cap;          /* 0 for none */
    int64_t peak;         /* that the running jobs are known to have needed */
    int64_t prefix_bytes; /* that retained rows may add to the peak */
} memory_limits;

typedef struct {
    int *rows;
    int64_t *tokens;
    size_t count, row_capacity, token_capacity;
} row_list;

struct scheduler {
    pli_model *model; /* NULL until the scheduler has started */
    const job_kind *kind;
    batch_limits limits;
    memory_limits memory;
    row_pool rows;
    bool recurrent; /* the model has recurrent layers, so a row rewinds only to a snapshot */
    size_t window;  /* the model's narrowest sliding window, or 0 */

    /* A step visits only the jobs that take part in it, or that wait for one of those. */
    job_list all; /* not yet removed */
    job_list waiting, prefilling, decoding;
    int64_t arrivals;

    /* The prefix cache. */
    page_index pages;
    job_list retained;        /* least recently used first */
    job_list pending_lookups; /* jobs whose source left; they look again before the next step */
    int64_t prefix_probes;
    uint64_t weights_version; /* of the model, when the cache's tokens were run */

    /* The jobs of the next step. After it, those that it ran. */
    batch_job **planned;
    size_t planned_count, planned_capacity;
    step_row *parts;
    size_t part_capacity;
    row_list measured;

    pli_throughput throughput;
    struct {
        int64_t prompt_tokens, shared_tokens, generated_tokens, evictions, preemptions;
    } counters; /* as in pli_generator_info */
};

static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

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

/* Goes through the running jobs, from NULL to NULL. */
const batch_job *scheduler_next_running(const scheduler *batch, const batch_job *job);

/* Of the running jobs, or NULL. */
batch_job *scheduler_youngest(const scheduler *batch);

static inline bool scheduler_is_decoding(const scheduler *batch, const batch_job *job) {
    return job->links[LIST_STAGE].list == &batch->decoding;
}

/* Whether a record of this many tokens is long: see model_config.long_after. */
static inline bool scheduler_is_long(const scheduler *batch, size_t tokens) {
    return batch->model->config.long_after && tokens > (size_t)batch->model->config.long_after;
}

/* Each takes a running job's cache rows, and makes it wait. The second is for one that has run, and
 * offers its tokens to the prefix cache. */
void scheduler_suspend(scheduler *batch, batch_job *job);
void scheduler_requeue(scheduler *batch, batch_job *job);

/* Takes a finished job out of the batch. */
void scheduler_retire(scheduler *batch, batch_job *job);

/* Frees a job that was added, whether it is finished or not. */
void scheduler_remove(scheduler *batch, batch_job *job);

/* See scheduler_step.c. After a failure, the jobs in `planned` have still advanced. */
pli_status scheduler_step(scheduler *batch);

/* Gives a running job `count` active rows, where cache row i is a fork of its row parents[i]. */
pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents);

#endif
