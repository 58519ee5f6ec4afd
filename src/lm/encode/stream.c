/* The loop of reading a window of records, tokenizing it on all threads, and running it in steps.
 * Rows are ragged, so sorting them would save nothing, and they run in the order they came.
 *
 * A small model's kernels are too short to share well: threads wait for each other, and pass
 * activations between their caches. So while there are steps enough, each thread runs its own. */
#include "lm/encode/stream.h"

#include "base/clock.h"
#include "base/pool.h"
#include "lm/models/arithmetic.h"

#include <stdatomic.h>

/* A window is measured in bytes of text, and holds about eight steps. Each record counts for a few
 * bytes more, so that empty ones fill it too. */
enum { WINDOW_BYTES_PER_TOKEN = 32, BYTES_PER_RECORD = 32 };

/* A thread that runs a step alone reads all the layers' weights, and needs scratch of its own. */
enum { MOST_WEIGHTS_ALONE = 128 << 20, LONGEST_ROW_ALONE = 1024 };

typedef struct {
    text_record record;
    bool truncated, failed;
} waiting_record;

typedef struct {
    const stream_plan *plan;
    pli_model *model;
    pli_data *data;
    thread_pool *pool;
    pli_throughput *work;
    bool runs_alone; /* each thread may run steps of its own */

    waiting_record *records;
    encoder_row *rows; /* one for each record */
    size_t record_capacity, row_capacity;
    size_t count, tokenized; /* the records that wait, and the first of them that have rows */

    bool ended; /* by the end of the data, or by the refusal */
    held_error refusal;
} stream;

static void drop(stream *self, size_t start, size_t end) {
    if (start == end) return;
    for (size_t i = start; i < end; i++) {
        text_record_free(&self->records[i].record);
        encoder_row_free(&self->rows[i]);
    }
    size_t after = self->count - end;
    memmove(self->records + start, self->records + end, after * sizeof *self->records);
    memmove(self->rows + start, self->rows + end, after * sizeof *self->rows);
    self->tokenized = self->count = start + after;
}

/* ---- Filling the window ---- */

static pli_status read_record(stream *self, bool *found) {
    size_t count = self->count;
    if (!mem_reserve(&self->records, &self->record_capacity, count + 1, sizeof *self->records) ||
        !mem_reserve(&self->rows, &self->row_capacity, count + 1, sizeof *self->rows))
        return PLI_ERROR_MEMORY;
    self->records[count] = (waiting_record){0};
    self->rows[count] = (encoder_row){0};
    TRY(data_next_texts(self->data, self->plan->shape, &self->records[count].record, found));
    self->count += *found;
    data_warn_if_empty(self->data);
    return PLI_OK;
}

static size_t bytes_of(const stream_plan *plan, const text_record *record) {
    const span *query = plan->rules->query;
    return BYTES_PER_RECORD + (query ? query->length : 0) + plan->rules->prompt.length +
           text_record_text(record, 0).length + text_record_text(record, 1).length +
           record->ids.count * sizeof *record->ids.ids;
}

/* The writer of a pipe may be waiting for the results so far. */
static bool should_not_wait(const stream *self) {
    return self->count > 0 && data_would_wait(self->data);
}

static void read_window(stream *self) {
    size_t bytes = 0, room = self->plan->batch_tokens * WINDOW_BYTES_PER_TOKEN;
    while (!self->ended && bytes < room && !should_not_wait(self)) {
        bool found = false;
        held_error_keep(&self->refusal, read_record(self, &found));
        self->ended = !found;
        if (found) bytes += bytes_of(self->plan, &self->records[self->count - 1].record);
    }
}

static pli_status tokenize(const stream *self, size_t index) {
    waiting_record *waiting = &self->records[index];
    return input_from_record(self->plan->rules, &waiting->record, &self->rows[index],
                             &waiting->truncated);
}

static void tokenize_task(void *context, int64_t task, int thread) {
    (void)thread;
    const stream *self = context;
    size_t index = self->tokenized + (size_t)task;
    self->records[index].failed = tokenize(self, index) != PLI_OK;
}

/* An error's message stays on its thread, so this thread tokenizes a failed record again. */
static void tokenize_window(stream *self) {
    double start = clock_seconds();
    pool_run(self->pool, (int64_t)(self->count - self->tokenized), tokenize_task, self);
    for (; self->tokenized < self->count; self->tokenized++) {
        const waiting_record *waiting = &self->records[self->tokenized];
        pli_status status = waiting->failed ? tokenize(self, self->tokenized) : PLI_OK;
        if (status == PLI_OK) continue;
        held_error_keep(&self->refusal, data_blame_record(self->data, &waiting->record, status));
        self->ended = true;
        drop(self, self->tokenized, self->count);
        break;
    }
    self->work->prefill_seconds += clock_seconds() - start;
}

/* ---- Running it ---- */

/* Where the step that begins at `first` ends. */
static size_t step_end(const stream *self, size_t first, size_t most_tokens) {
    size_t end = first + 1, tokens = self->rows[first].ids.count;
    while (end < self->count && end - first < self->plan->batch_size &&
           (tokens += self->rows[end].ids.count) <= most_tokens)
        end++;
    return end;
}

static pli_status deliver(stream *self, size_t first, size_t end, const pli_tensor *results) {
    size_t width = (size_t)results->shape[1];
    for (size_t i = first; i < end; i++) {
        const waiting_record *waiting = &self->records[i];
        float *values = (float *)results->data + (i - first) * width;
        pli_encoding result = {.index = waiting->record.index,
                               .values = values,
                               .count = width,
                               .tokens = self->rows[i].ids.count,
                               .truncated = waiting->truncated,
                               .file = waiting->record.file,
                               .line = waiting->record.line};
        TRY(self->plan->deliver(self->plan->context, &result, values));
        self->work->records++;
    }
    return PLI_OK;
}

static void free_results(encoder_results *results) {
    pli_tensor_free(&results->values);
    pli_tensor_free(&results->scores);
}

typedef struct {
    size_t first, end;
    encoder_results results;
    atomic_bool is_done;
} step;

static pli_status compute(const stream *self, pli_runner *runner, step *one) {
    return encoder_step_run(self->model, runner, self->plan->head, self->rows + one->first,
                            one->end - one->first, &one->results);
}

static pli_status finish(stream *self, step *one) {
    for (size_t i = one->first; i < one->end; i++)
        self->work->prefill_tokens += (int64_t)self->rows[i].ids.count;
    pli_status status =
        deliver(self, one->first, one->end,
                self->plan->wants_scores ? &one->results.scores : &one->results.values);
    free_results(&one->results);
    return status;
}

static pli_status run_shared_step(stream *self, size_t first, size_t end) {
    double start = clock_seconds();
    step one = {.first = first, .end = end};
    TRY(compute(self, self->model->runner, &one));
    self->work->prefill_seconds += clock_seconds() - start;
    return finish(self, &one);
}

/* The window's last step may have room left, so it waits for the next window if one is at hand. */
static bool should_wait(const stream *self, size_t end) {
    return end == self->count && !self->ended && !should_not_wait(self);
}

/* ---- A step on each thread ---- */

typedef struct {
    stream *self;
    step *steps;
    size_t count, capacity, finished;
    atomic_size_t next;
    pli_status status; /* of the last delivery */
} step_queue;

static bool suits_one_thread(const pli_model *model) {
    int64_t weights = 0;
    for (int i = 0; i < model->weights.weights.count; i++) {
        const model_weight *weight = model->weights.weights.items[i];
        if (weight->spec.layer >= 0) weights += weight_elements(weight);
    }
    return weights <= MOST_WEIGHTS_ALONE && strcmp(arithmetic_isa(model), "cuda") != 0;
}

/* Lists the steps from `first`, as many for each thread. */
static pli_status list_steps(step_queue *queue, size_t first) {
    const stream *self = queue->self;
    for (size_t end; first < self->count; first = end) {
        end = step_end(self, first, self->plan->thread_tokens);
        if (should_wait(self, end) || self->rows[first].ids.count > LONGEST_ROW_ALONE) break;
        if (!mem_reserve(&queue->steps, &queue->capacity, queue->count + 1, sizeof *queue->steps))
            return PLI_ERROR_MEMORY;
        queue->steps[queue->count++] = (step){.first = first, .end = end};
    }
    queue->count -= queue->count % (size_t)pool_threads(self->pool);
    return PLI_OK;
}

static pli_status start_runners(pli_model *model) {
    while (model->thread_runners.count < pli_runner_threads(model->runner)) {
        pli_runner_options options = {.size = sizeof options, .threads = 1};
        pli_runner *runner = pli_runner_new(&options);
        if (!runner || pli_runner_attach(runner, model->weights.store) != PLI_OK ||
            !VEC_PUSH(&model->memory, &model->thread_runners, runner)) {
            pli_runner_free(runner);
            return pli_last_status();
        }
    }
    return PLI_OK;
}

static void finish_done_steps(step_queue *queue) {
    while (queue->status == PLI_OK && queue->finished < queue->count &&
           queue->steps[queue->finished].is_done)
        queue->status = finish(queue->self, &queue->steps[queue->finished++]);
    if (queue->status != PLI_OK) queue->next = queue->count;
}

/* Thread 0 is the caller's, and delivers results between its own steps. */
static void queue_task(void *context, int64_t task, int thread) {
    (void)task;
    step_queue *queue = context;
    pli_runner *runner = queue->self->model->thread_runners.items[thread];
    for (size_t index; (index = queue->next++) < queue->count;) {
        step *one = &queue->steps[index];
        one->is_done = compute(queue->self, runner, one) == PLI_OK;
        if (!one->is_done) queue->next = queue->count;
        if (thread == 0) finish_done_steps(queue);
    }
}

/* Moves `first` past the steps that it finishes. One that fails is left to the shared runner, which
 * gives its error on this thread. */
static pli_status run_steps_alone(stream *self, size_t *first) {
    step_queue queue = {.self = self};
    queue.status = list_steps(&queue, *first);
    if (queue.status == PLI_OK && queue.count) queue.status = start_runners(self->model);
    if (queue.status == PLI_OK && queue.count) {
        double start = clock_seconds();
        pool_run(self->pool, pool_threads(self->pool), queue_task, &queue);
        self->work->prefill_seconds += clock_seconds() - start;
        finish_done_steps(&queue);
        if (queue.finished) *first = queue.steps[queue.finished - 1].end;
        self->runs_alone = queue.finished == queue.count;
    }
    for (size_t i = queue.finished; i < queue.count; i++) free_results(&queue.steps[i].results);
    mem_free(queue.steps);
    return queue.status;
}

/* ---- The whole stream ---- */

static pli_status run_window(stream *self) {
    if (!self->count) return PLI_OK;
    if (!self->work->records) TRY(encoder_step_prepare(self->model, self->plan->head));
    size_t first = 0;
    for (size_t end;; first = end) {
        if (self->runs_alone) TRY(run_steps_alone(self, &first));
        if (first == self->count) break;
        end = step_end(self, first, self->plan->batch_tokens);
        if (should_wait(self, end)) break;
        TRY(run_shared_step(self, first, end));
    }
    drop(self, 0, first);
    return PLI_OK;
}

static pli_status run_all(stream *self) {
    while (!self->ended) {
        read_window(self);
        tokenize_window(self);
        TRY(run_window(self));
    }
    return held_error_raise(&self->refusal);
}

pli_status stream_run(pli_model *model, pli_data *data, const stream_plan *plan,
                      pli_throughput *work) {
    stream self = {.plan = plan,
                   .model = model,
                   .data = data,
                   .pool = pool_new(pli_runner_threads(model->runner)),
                   .work = work};
    if (!self.pool) return PLI_ERROR_MEMORY;
    self.runs_alone = pool_threads(self.pool) > 1 && suits_one_thread(model);
    model->busy = true;
    pli_status status = run_all(&self);
    model->busy = false;
    drop(&self, 0, self.count);
    mem_free(self.records);
    mem_free(self.rows);
    pool_free(self.pool);
    return status;
}
