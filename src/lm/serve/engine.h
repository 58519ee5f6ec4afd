/* The one thread that runs the model, and the jobs that connections give it. It never waits for a
 * connection: results gather in the job until its own thread takes them. */
#ifndef PLIANT_LM_SERVE_ENGINE_H
#define PLIANT_LM_SERVE_ENGINE_H

#include "lm/common/held_error.h"
#include "lm/common/span.h"
#include "lm/serve/metrics.h"

typedef struct engine engine;

/* A prompt, or something to embed or rerank. */
typedef struct {
    span text; /* NULL if ids were given */
    pli_tokens ids;
} job_input;

/* A row for each token: the token itself, and then the likeliest in its place. */
typedef struct {
    pli_top_logprob *items;
    size_t count, capacity;
} logprob_rows;

/* What one choice has gained in a step if its job streams, and else all of it. */
typedef struct {
    size_t choice;
    pli_tokens ids;
    text_buffer text;
    logprob_rows logprobs, prompt_logprobs; /* the second lacks the prompt's first token */
    bool has_ended;
    pli_stop_reason stop;
    int64_t cached_tokens;
} choice_news;

typedef struct {
    choice_news *items;
    size_t count, capacity;
} news_list;

void news_list_free(news_list *list);

typedef enum { JOB_NEW, JOB_QUEUED, JOB_RUNNING, JOB_DONE } job_state;

/* Starts as {0}. */
typedef struct engine_job {
    /* The caller sets these before it submits the job. */
    enum { JOB_GENERATES, JOB_EMBEDS, JOB_RERANKS } task;
    job_input *inputs;
    size_t input_count;
    pli_request_options request; /* sample j of each input uses seed + j */
    size_t samples;
    bool streams; /* Wake the caller as tokens come, and not only at the end. */
    pli_encode_options encoding;
    span query;

    /* The caller reads these once the job is done. */
    held_error failure;
    float *values; /* `width` for each input that was encoded */
    size_t width, encoded;
    int64_t tokens;

    /* The rest is the engine's. */
    engine *engine;
    struct engine_job *next;
    job_state state;
    bool holds_place, has_token, needs_flush;
    atomic_bool is_cancelled;
    int wake; /* an eventfd */
    double began;
    news_list news;
    bool *is_running; /* for each choice */
    size_t unfinished;
    int64_t first_request;
} engine_job;

static inline size_t job_choice_count(const engine_job *job) {
    return job->task == JOB_GENERATES ? job->input_count * job->samples : 0;
}

/* `generator` is NULL for a model that only encodes. */
engine *engine_start(pli_model *model, pli_generator *generator, int max_requests);

/* Every job must be closed first. */
void engine_free(engine *self);

/* No job is admitted from now on. */
void engine_drain(engine *self);
bool engine_is_draining(engine *self);

engine_counts engine_get_counts(engine *self);

typedef enum { ADMITTED, ENGINE_FULL, ENGINE_DRAINING } admission;

/* Takes a place for a job, before anything is spent on it. */
admission engine_admit(engine *self, engine_job *job);

pli_status job_submit(engine_job *job);
job_state job_get_state(const engine_job *job);

/* Waits until the job has changed. False if the peer of `socket`, which may be -1, hangs up first.
 */
bool job_wait(const engine_job *job, int socket);

/* All that has gathered, which the caller frees. A job that does not stream must be done. */
news_list job_take_news(engine_job *job);

/* Gives up the job's place, cancels it if it is unfinished, and frees what the engine made for it.
 * The job need not have been admitted. */
void job_close(engine_job *job);

#endif
