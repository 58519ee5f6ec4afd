/* Each turn takes in new jobs, drops cancelled ones, encodes some texts and runs one step of the
 * continuous batch. The lock guards what connections see, and is never held while the model runs.
 */
#include "lm/serve/engine.h"

#include "base/clock.h"
#include "lm/generate/generator.h"
#include "lm/models/ownership.h"

#include <errno.h>
#include <math.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* One turn encodes about this much, so that a large job holds up neither the others nor its own
 * cancellation. Each input counts for a few bytes more than it has. */
enum { ENCODED_BYTES_PER_TURN = 16384, BYTES_PER_INPUT = 32 };

/* A connection that wakes takes a core from the model, whose other threads then wait for that one.
 * So tokens gather for longer when more streams have some. */
static const double GATHER_SECONDS_PER_STREAM = 0.003, MOST_GATHER_SECONDS = 0.05;

struct engine {
    pli_model *model;
    pli_generator *generator;
    int max_requests;
    pthread_t thread;
    engine_job *jobs; /* these three are only the thread's */
    bool step_has_failed;
    double flushed_at;

    pthread_mutex_t lock;
    pthread_cond_t has_arrivals;
    engine_job *arrivals;
    bool is_draining, is_stopping;
    engine_counts counts;
};

#define LOCKED(self, ...)                    \
    do {                                     \
        pthread_mutex_lock(&(self)->lock);   \
        __VA_ARGS__;                         \
        pthread_mutex_unlock(&(self)->lock); \
    } while (0)

static void append_jobs(engine_job **list, engine_job *jobs) {
    while (*list) list = &(*list)->next;
    *list = jobs;
}

static void unlink_job(engine *self, engine_job *job) {
    engine_job **link = &self->jobs;
    while (*link && *link != job) link = &(*link)->next;
    *link = job->next;
    job->next = NULL;
}

/* Needs the lock. */
static void release_place(engine_job *job) {
    job->engine->counts.places -= job->holds_place;
    job->holds_place = false;
}

/* ---- The engine's thread ---- */

static void publish_counts(engine *self) {
    pli_generator_info info = {.size = sizeof info};
    if (self->generator && pli_generator_get_info(self->generator, &info) == PLI_OK)
        LOCKED(self, self->counts.generator = info);
}

/* The job's own thread may free it as soon as the lock is released. */
static void finish(engine *self, engine_job *job, pli_status status) {
    held_error_keep(&job->failure, status);
    for (size_t i = 0; i < job_choice_count(job); i++)
        if (job->is_running[i])
            pli_generator_cancel(self->generator, job->first_request + (int64_t)i);
    publish_counts(self);
    unlink_job(self, job);
    pthread_mutex_lock(&self->lock);
    if (job->is_cancelled) {
        self->counts.cancelled++;
    } else {
        self->counts.finished++;
        histogram_add(&self->counts.duration, clock_seconds() - job->began);
    }
    release_place(job);
    job->state = JOB_DONE;
    eventfd_write(job->wake, 1);
    pthread_mutex_unlock(&self->lock);
}

/* Each choice is a request of its own, so that all of them stream at once. */
static pli_status start(engine *self, engine_job *job) {
    for (size_t i = 0; i < job_choice_count(job); i++) {
        const pli_tokens *prompt = &job->inputs[i / job->samples].ids;
        pli_request_options options = job->request;
        options.seed += options.has_seed ? i % job->samples : 0;
        int64_t request;
        TRY(pli_generator_submit(self->generator, prompt->ids, prompt->count, &options, &request));
        job->first_request = request - (int64_t)i;
        job->is_running[i] = true;
        job->unfinished++;
    }
    LOCKED(self, job->state = JOB_RUNNING);
    if (job->streams) eventfd_write(job->wake, 1);
    return PLI_OK;
}

static pli_status append_logprobs(logprob_rows *rows, const int32_t *ids,
                                  const pli_logprobs *more) {
    size_t top = (size_t)more->top_count;
    if (!mem_reserve(&rows->items, &rows->capacity, rows->count + more->count * (1 + top),
                     sizeof *rows->items))
        return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < more->count; i++) {
        rows->items[rows->count++] = (pli_top_logprob){ids[i], more->values[i]};
        for (size_t j = 0; j < top; j++) rows->items[rows->count++] = more->top[i * top + j];
    }
    return PLI_OK;
}

/* A stream keeps each update apart, so that its chunks do not depend on when they are taken. */
static pli_status append_news(engine_job *job, size_t choice, const pli_request_update *update) {
    news_list *list = &job->news;
    size_t place = job->streams ? list->count : choice;
    if (!mem_reserve(&list->items, &list->capacity, place + 1, sizeof *list->items))
        return PLI_ERROR_MEMORY;
    while (list->count <= place) list->items[list->count++] = (choice_news){0};
    choice_news *news = &list->items[place];
    const pli_tokens *prompt = &job->inputs[choice / job->samples].ids;
    news->choice = choice;
    TRY(pli_tokens_append(&news->ids, update->ids, update->count));
    TRY(append_logprobs(&news->logprobs, update->ids, &update->logprobs));
    TRY(append_logprobs(&news->prompt_logprobs, prompt->ids + 1, &update->prompt_logprobs));
    text_append(&news->text, update->text, update->text_length);
    TRY(buffer_status(&news->text));
    news->has_ended = update->result != NULL;
    if (update->result) news->stop = update->result->stop;
    if (update->result) news->cached_tokens = update->result->cached_tokens;
    return PLI_OK;
}

static void flush(engine_job *job) {
    if (job->needs_flush) eventfd_write(job->wake, 1);
    job->needs_flush = false;
}

static void deliver(engine *self, engine_job *job, const pli_request_update *update) {
    size_t index = (size_t)(update->request - job->first_request);
    job->is_running[index] = !update->result && !update->error;
    job->unfinished -= !job->is_running[index];
    if (update->error) {
        finish(self, job, FAIL(update->status, "%s", update->error));
        return;
    }
    pthread_mutex_lock(&self->lock);
    pli_status status = append_news(job, index, update);
    if (status != PLI_OK) { /* so that nobody takes an item that is incomplete */
        news_list_free(&job->news);
        job->news = (news_list){0};
    }
    bool is_first = !job->has_token;
    if (is_first) histogram_add(&self->counts.first_token, clock_seconds() - job->began);
    job->has_token = true;
    pthread_mutex_unlock(&self->lock);
    job->needs_flush = job->streams;
    if (status != PLI_OK || !job->unfinished)
        finish(self, job, status);
    else if (is_first)
        flush(job);
}

static void flush_streams_if_due(engine *self) {
    int streams = 0;
    for (const engine_job *job = self->jobs; job; job = job->next) streams += job->needs_flush;
    double now = clock_seconds();
    if (now - self->flushed_at < fmin(streams * GATHER_SECONDS_PER_STREAM, MOST_GATHER_SECONDS))
        return;
    for (engine_job *job = self->jobs; job; job = job->next) flush(job);
    self->flushed_at = now;
}

static engine_job *job_of_request(const engine *self, int64_t request) {
    engine_job *job = self->jobs;
    while (job && (uint64_t)(request - job->first_request) >= job_choice_count(job))
        job = job->next;
    return job;
}

/* A step that runs out of memory drops the prefix cache, so it may fit the next time. After that,
 * each failure costs one request, and the others go on. */
static void take_step(engine *self) {
    pli_status status = pli_generator_step(self->generator);
    if (status != PLI_OK && self->step_has_failed) {
        engine_job *job = job_of_request(self, generator_costliest_request(self->generator));
        if (job) finish(self, job, status);
    }
    self->step_has_failed = status != PLI_OK;
}

static void generate(engine *self) {
    take_step(self);
    publish_counts(self);
    for (const pli_request_update *update; (update = pli_generator_next_update(self->generator));) {
        engine_job *job = job_of_request(self, update->request);
        if (job) deliver(self, job, update);
    }
    flush_streams_if_due(self);
}

static pli_status take_encoding(void *context, const pli_encoding *result) {
    engine_job *job = context;
    if (!job->values) job->values = mem_zeroed(job->input_count, result->count * sizeof(float));
    if (!job->values) return PLI_ERROR_MEMORY;
    job->width = result->count;
    memcpy(job->values + job->encoded++ * job->width, result->values, job->width * sizeof(float));
    job->tokens += (int64_t)result->tokens;
    return PLI_OK;
}

static pli_status run_encoder(engine *self, engine_job *job, pli_data *data) {
    pli_encode_options options = job->encoding;
    options.on_result = take_encoding;
    options.callback_context = job;
    pli_throughput work = {.size = sizeof work};
    /* An open generator keeps the model busy for the sake of its cache, which encoding leaves be.
     */
    bool was_busy = self->model->busy;
    self->model->busy = false;
    pli_status status =
        job->task == JOB_EMBEDS
            ? pli_embed(self->model, data, &options, &work)
            : pli_rerank(self->model, job->query.bytes, job->query.length, data, &options, &work);
    self->model->busy = was_busy;
    LOCKED(self, self->counts.encoded_tokens += work.prefill_tokens,
           self->counts.encode_seconds += work.prefill_seconds);
    return status;
}

/* Encodes the job's next inputs, until `bytes` reaches the share of a turn. */
static pli_status encode_some(engine *self, engine_job *job, size_t *bytes) {
    pli_data *data = pli_data_new();
    pli_status status = data ? PLI_OK : PLI_ERROR_MEMORY;
    for (size_t i = job->encoded;
         status == PLI_OK && i < job->input_count && *bytes < ENCODED_BYTES_PER_TURN; i++) {
        const job_input *input = &job->inputs[i];
        *bytes += BYTES_PER_INPUT + job->query.length + input->text.length +
                  input->ids.count * sizeof *input->ids.ids;
        status = input->text.bytes ? pli_data_add_text(data, input->text.bytes, input->text.length)
                                   : pli_data_add_ids(data, input->ids.ids, input->ids.count);
    }
    if (status == PLI_OK) status = run_encoder(self, job, data);
    pli_data_free(data);
    return status;
}

/* A job that is left unfinished goes behind the others. */
static void encode(engine *self) {
    size_t bytes = 0;
    for (engine_job *job = self->jobs, *next; job && bytes < ENCODED_BYTES_PER_TURN; job = next) {
        next = job->next;
        if (job->task == JOB_GENERATES) continue;
        pli_status status = encode_some(self, job, &bytes);
        if (status != PLI_OK || job->encoded == job->input_count) {
            finish(self, job, status);
        } else {
            unlink_job(self, job);
            append_jobs(&self->jobs, job);
        }
    }
}

/* False once the engine is to stop. */
static bool await_jobs(engine *self) {
    pthread_mutex_lock(&self->lock);
    while (!self->jobs && !self->arrivals && !self->is_stopping)
        pthread_cond_wait(&self->has_arrivals, &self->lock);
    append_jobs(&self->jobs, self->arrivals);
    self->arrivals = NULL;
    pthread_mutex_unlock(&self->lock);
    return self->jobs != NULL;
}

static void *run(void *argument) {
    engine *self = argument;
    while (await_jobs(self)) {
        for (engine_job *job = self->jobs, *next; job; job = next) {
            next = job->next;
            pli_status status = job->state == JOB_QUEUED ? start(self, job) : PLI_OK;
            if (status != PLI_OK || job->is_cancelled) finish(self, job, status);
        }
        encode(self);
        if (self->generator) generate(self);
    }
    return NULL;
}

/* ---- Other threads ---- */

static void set_served(const engine *self, bool is_served) {
    pli_model *draft = self->generator ? self->generator->speculator.draft.model : NULL;
    pli_model *const models[] = {self->model, draft};
    for (int i = 0; i < COUNT_OF(models) && models[i]; i++) {
        models[i]->is_served = is_served;
        models[i]->server_thread = self->thread;
    }
}

engine *engine_start(pli_model *model, pli_generator *generator, int max_requests) {
    engine *self = mem_alloc(sizeof *self);
    if (!self) return NULL;
    *self = (engine){.model = model,
                     .generator = generator,
                     .max_requests = max_requests,
                     .lock = PTHREAD_MUTEX_INITIALIZER,
                     .has_arrivals = PTHREAD_COND_INITIALIZER};
    int error = pthread_create(&self->thread, NULL, run, self);
    if (error) {
        pli_fail(PLI_ERROR_MEMORY, "cannot start a thread: %s", strerror(error));
        mem_free(self);
        return NULL;
    }
    set_served(self, true);
    return self;
}

void engine_free(engine *self) {
    if (!self) return;
    LOCKED(self, self->is_stopping = true, pthread_cond_signal(&self->has_arrivals));
    pthread_join(self->thread, NULL);
    set_served(self, false);
    mem_free(self);
}

void engine_drain(engine *self) { LOCKED(self, self->is_draining = true); }

bool engine_is_draining(engine *self) {
    bool is_draining;
    LOCKED(self, is_draining = self->is_draining);
    return is_draining;
}

engine_counts engine_get_counts(engine *self) {
    engine_counts counts;
    LOCKED(self, counts = self->counts);
    return counts;
}

admission engine_admit(engine *self, engine_job *job) {
    pthread_mutex_lock(&self->lock);
    admission verdict = self->is_draining                           ? ENGINE_DRAINING
                        : self->counts.places >= self->max_requests ? ENGINE_FULL
                                                                    : ADMITTED;
    if (verdict == ADMITTED) {
        self->counts.places++;
        self->counts.open++;
        job->engine = self;
        job->holds_place = true;
        job->began = clock_seconds();
    }
    pthread_mutex_unlock(&self->lock);
    return verdict;
}

pli_status job_submit(engine_job *job) {
    engine *self = job->engine;
    job->is_running = mem_zeroed(job_choice_count(job), sizeof *job->is_running);
    if (!job->is_running) return PLI_ERROR_MEMORY;
    job->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (job->wake < 0) return FAIL(PLI_ERROR_IO, "cannot make an eventfd: %s", strerror(errno));
    job->state = JOB_QUEUED;
    LOCKED(self, append_jobs(&self->arrivals, job), pthread_cond_signal(&self->has_arrivals));
    return PLI_OK;
}

job_state job_get_state(const engine_job *job) {
    job_state state;
    LOCKED(job->engine, state = job->state);
    return state;
}

bool job_wait(const engine_job *job, int socket) {
    struct pollfd watched[] = {{.fd = job->wake, .events = POLLIN},
                               {.fd = socket, .events = POLLRDHUP}};
    poll(watched, COUNT_OF(watched), -1);
    eventfd_read(job->wake, &(eventfd_t){0});
    return !watched[1].revents;
}

news_list job_take_news(engine_job *job) {
    news_list taken;
    LOCKED(job->engine, taken = job->news, job->news = (news_list){0});
    return taken;
}

void news_list_free(news_list *list) {
    for (size_t i = 0; i < list->count; i++) {
        pli_tokens_free(&list->items[i].ids);
        text_free(&list->items[i].text);
        mem_free(list->items[i].logprobs.items);
        mem_free(list->items[i].prompt_logprobs.items);
    }
    mem_free(list->items);
}

void job_close(engine_job *job) {
    if (!job->engine) return;
    LOCKED(job->engine, release_place(job));
    if (job_get_state(job) != JOB_NEW) {
        job->is_cancelled = true;
        while (job_get_state(job) != JOB_DONE) job_wait(job, -1);
        close(job->wake);
    }
    news_list_free(&job->news);
    mem_free(job->is_running);
    mem_free(job->values);
    LOCKED(job->engine, job->engine->counts.open--);
    job->engine = NULL;
}
