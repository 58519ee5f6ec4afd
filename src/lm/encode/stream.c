/* The loop of reading a window of records, tokenizing it on all threads, and running it in steps.
 * Rows are ragged, so sorting them would save nothing, and they run in the order they came. */
#include "lm/encode/stream.h"

#include "base/clock.h"
#include "base/pool.h"

/* A window is measured in bytes of text, and holds about four steps. Each record counts for a few
 * bytes more, so that empty ones fill it too. */
enum { WINDOW_BYTES_PER_TOKEN = 16, BYTES_PER_RECORD = 32 };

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
    return BYTES_PER_RECORD + (plan->query ? plan->query->length : 0) + plan->rules->prompt.length +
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
    return input_from_record(self->plan->rules, self->plan->query, &waiting->record,
                             &self->rows[index], &waiting->truncated);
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
static size_t step_end(const stream *self, size_t first) {
    size_t end = first + 1, tokens = self->rows[first].ids.count;
    while (end < self->count && end - first < self->plan->batch_size &&
           (tokens += self->rows[end].ids.count) <= self->plan->batch_tokens)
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

static pli_status run_step(stream *self, size_t first, size_t end) {
    double start = clock_seconds();
    encoder_results results;
    TRY(encoder_step_run(self->model, self->plan->head, self->rows + first, end - first, &results));
    self->work->prefill_seconds += clock_seconds() - start;
    for (size_t i = first; i < end; i++)
        self->work->prefill_tokens += (int64_t)self->rows[i].ids.count;
    pli_status status =
        deliver(self, first, end, self->plan->wants_scores ? &results.scores : &results.values);
    pli_tensor_free(&results.values);
    pli_tensor_free(&results.scores);
    return status;
}

/* The window's last step may have room left, so it waits for the next window if one is at hand. */
static pli_status run_window(stream *self) {
    if (!self->count) return PLI_OK;
    if (!self->work->records) TRY(encoder_step_prepare(self->model, self->plan->head));
    size_t first = 0;
    for (size_t end; first < self->count; first = end) {
        end = step_end(self, first);
        if (end == self->count && !self->ended && !should_not_wait(self)) break;
        TRY(run_step(self, first, end));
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
    model->busy = true;
    pli_status status = run_all(&self);
    model->busy = false;
    drop(&self, 0, self.count);
    mem_free(self.records);
    mem_free(self.rows);
    pool_free(self.pool);
    return status;
}
