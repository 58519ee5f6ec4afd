/* The loop of admitting records, running a step and delivering results. */
#include "lm/scheduler.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/data.h"
#include "lm/step.h"

#include <inttypes.h>

enum {
    DEFAULT_BATCH_SIZE = 16,
    DEFAULT_CHUNK = 512,
    STEP_TOKENS = 512,      /* given tokens in one step, unless the chunk is larger */
    STEP_LOGITS = 16 << 20, /* in one step of scoring, which has a vocabulary of them per token */
};

typedef struct {
    pli_model *model;
    pli_data *data;
    const batch_job *job;
    batch_limits limits;

    batch_row *oldest, **end; /* every row not yet delivered */
    int running;              /* those of them that are not finished */
    bool exhausted;
    held_error refusal; /* of the record that ended the input */

    /* The next step. */
    step_row *parts;
    batch_row **owners;
    size_t part_count, part_capacity, owner_capacity;

    pli_throughput throughput;
} scheduler;

static size_t smaller(size_t a, size_t b) { return a < b ? a : b; }

pli_status batch_limits_resolve(batch_limits *limits, const pli_model *model) {
    const model_config *config = &model->config;
    const char *key = config->family->keys->positions;
    if (limits->batch_size < 0 || limits->chunk < 0 || limits->context < 0 ||
        limits->context > INT32_MAX)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "batch_size (%d), chunk (%d) and context (%" PRId64 ") must be from 0 to %d",
                    limits->batch_size, limits->chunk, limits->context, INT32_MAX);
    if (limits->context > config->positions) {
        if (!config->frequencies)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "a context of %" PRId64 " is more than the model's %d positions (%s)",
                        limits->context, config->positions, key);
        pli_report(PLI_LOG_WARNING,
                   "a context of %" PRId64 " is more than the model was made for (%s is %d)",
                   limits->context, key, config->positions);
    }
    if (!limits->batch_size) limits->batch_size = DEFAULT_BATCH_SIZE;
    if (!limits->chunk) limits->chunk = DEFAULT_CHUNK;
    if (!limits->context) limits->context = config->positions;
    return PLI_OK;
}

/* ---- Joining and leaving ---- */

static void free_row(scheduler *batch, batch_row *row) {
    batch->job->release(row);
    kv_pages_release(&batch->model->cache, &row->pages);
    pli_tokens_free(&row->tokens);
    mem_free(row);
}

static pli_status check_tokens(const scheduler *batch, const int32_t *ids, size_t count) {
    if ((int64_t)count > batch->limits.context)
        return FAIL(PLI_ERROR_ARGUMENT, "the %s has %zu tokens, more than the context of %" PRId64,
                    batch->job->scoring ? "text" : "prompt", count, batch->limits.context);
    return model_check_ids(batch->model, ids, count);
}

static pli_status add_row(scheduler *batch, const pli_record *record) {
    const batch_job *job = batch->job;
    size_t count = job->scoring ? record->count : record->prompt_count;
    TRY(check_tokens(batch, record->ids, count));
    batch_row *row = mem_zeroed(1, job->row_bytes);
    if (!row) return PLI_ERROR_MEMORY;
    row->index = record->index;
    row->given = count;
    pli_status status = pli_tokens_append(&row->tokens, record->ids, count);
    if (status == PLI_OK) status = job->begin(job->context, row);
    if (status != PLI_OK) {
        free_row(batch, row);
        return status;
    }
    *batch->end = row;
    batch->end = &row->next;
    batch->running += !row->finished;
    return PLI_OK;
}

/* A refusal waits for the rows before it, so that the output does not depend on the batch size. */
static void admit_next(scheduler *batch) {
    const pli_model *model = batch->model;
    const pli_record *record;
    pli_status status =
        data_next(batch->data, model->tokenizer, model->no_tokenizer.message, &record);
    if (status == PLI_OK) data_warn_if_empty(batch->data);
    if (record) {
        status = add_row(batch, record);
        if (status != PLI_OK) data_blame(batch->data, status);
    }
    held_error_keep(&batch->refusal, status);
    batch->exhausted = !record || status != PLI_OK;
}

static void drop_oldest(scheduler *batch) {
    batch_row *row = batch->oldest;
    batch->oldest = row->next;
    if (!batch->oldest) batch->end = &batch->oldest;
    free_row(batch, row);
}

static pli_status deliver(scheduler *batch) {
    while (batch->oldest) {
        TRY(batch->job->deliver(batch->job->context, batch->oldest));
        if (!batch->oldest->finished) break;
        batch->throughput.records++;
        drop_oldest(batch);
    }
    return PLI_OK;
}

/* ---- One step ---- */

static bool is_decoding(const batch_row *row) { return row->cached >= row->given; }

/* Nothing follows a scored record's last token, so that one is never run. */
static size_t tokens_waiting(const scheduler *batch, const batch_row *row) {
    return row->tokens.count - row->cached - batch->job->scoring;
}

static pli_status add_part(scheduler *batch, batch_row *row, size_t count) {
    size_t needed = batch->part_count + 1;
    if (!mem_reserve(&batch->parts, &batch->part_capacity, needed, sizeof *batch->parts) ||
        !mem_reserve(&batch->owners, &batch->owner_capacity, needed, sizeof(batch_row *)))
        return PLI_ERROR_MEMORY;
    TRY(kv_pages_reserve(&batch->model->cache, &row->pages, row->cached + count));
    batch->owners[batch->part_count] = row;
    batch->parts[batch->part_count++] = (step_row){
        .ids = row->tokens.ids,
        .start = row->cached,
        .count = count,
        .pages = &row->pages,
        .wants_logits = row->cached + count == row->tokens.count,
        .wants_logprobs = batch->job->scoring,
    };
    return PLI_OK;
}

static size_t step_budget(const scheduler *batch) {
    size_t budget = batch->limits.chunk > STEP_TOKENS ? (size_t)batch->limits.chunk : STEP_TOKENS;
    size_t scored = (size_t)(STEP_LOGITS / batch->model->config.vocabulary) + 1;
    return batch->job->scoring ? smaller(budget, scored) : budget;
}

/* Given tokens go first, and decoding rows join the step that takes the last of them. The batch
 * thus fills up before it decodes, and its rows share each reading of the weights. */
static pli_status plan(scheduler *batch) {
    size_t budget = step_budget(batch);
    bool caught_up = true;
    batch->part_count = 0;
    for (batch_row *row = batch->oldest; row; row = row->next) {
        if (row->finished || is_decoding(row)) continue;
        size_t waiting = tokens_waiting(batch, row);
        size_t count = smaller(waiting, smaller(budget, (size_t)batch->limits.chunk));
        if (count > 0) TRY(add_part(batch, row, count));
        budget -= count;
        caught_up &= count == waiting;
    }
    for (batch_row *row = batch->oldest; row && caught_up; row = row->next)
        if (!row->finished && is_decoding(row)) TRY(add_part(batch, row, 1));
    return PLI_OK;
}

static pli_status hand_out(scheduler *batch, const step_results *results) {
    const batch_job *job = batch->job;
    float *values = job->scoring ? results->logprobs.data : results->logits.data;
    for (size_t i = 0; i < batch->part_count; i++) {
        const step_row *part = &batch->parts[i];
        batch_row *row = batch->owners[i];
        row->cached += part->count;
        if (!part->wants_logits && !part->wants_logprobs) continue;
        size_t count = job->scoring ? part->count : (size_t)batch->model->config.vocabulary;
        TRY(job->advance(job->context, row, values, count));
        values += count;
        if (!row->finished) continue;
        kv_pages_release(&batch->model->cache, &row->pages);
        batch->running--;
    }
    return PLI_OK;
}

static void account(scheduler *batch, double seconds) {
    int64_t prefilled = 0, decoded = 0;
    for (size_t i = 0; i < batch->part_count; i++) {
        const step_row *part = &batch->parts[i];
        *(part->start < batch->owners[i]->given ? &prefilled : &decoded) += (int64_t)part->count;
    }
    double each = seconds / (double)(prefilled + decoded);
    batch->throughput.prefill_tokens += prefilled;
    batch->throughput.decode_tokens += decoded;
    batch->throughput.prefill_seconds += each * (double)prefilled;
    batch->throughput.decode_seconds += each * (double)decoded;
}

static pli_status run_step(scheduler *batch) {
    const pli_model *model = batch->model;
    double start = clock_seconds();
    step_results results;
    TRY(plan(batch));
    TRY(step_run(model->runner, model->program, batch->parts, batch->part_count, &results));
    pli_status status = hand_out(batch, &results);
    pli_tensor_free(&results.logits);
    pli_tensor_free(&results.logprobs);
    account(batch, clock_seconds() - start);
    return status;
}

static pli_status run_all(scheduler *batch) {
    while (!batch->exhausted || batch->oldest) {
        if (!batch->exhausted && batch->running < batch->limits.batch_size)
            admit_next(batch);
        else
            TRY(run_step(batch));
        TRY(deliver(batch));
    }
    return held_error_raise(&batch->refusal);
}

pli_status batch_run(pli_model *model, pli_data *data, batch_limits limits, const batch_job *job,
                     pli_throughput *throughput) {
    if (model->busy) return FAIL(PLI_ERROR_ARGUMENT, "the model is already generating or scoring");
    TRY(pli_model_prepare(model));
    scheduler batch = {.model = model, .data = data, .job = job, .limits = limits};
    batch.end = &batch.oldest;
    size_t bytes = sizeof batch.throughput;
    if (throughput) TRY(options_write(throughput, &batch.throughput, bytes, "pli_throughput"));

    model->busy = true;
    pli_status status = run_all(&batch);
    while (batch.oldest) drop_oldest(&batch);
    mem_free(batch.parts);
    mem_free(batch.owners);
    model->busy = false;

    if (throughput) TRY(options_write(throughput, &batch.throughput, bytes, "pli_throughput"));
    return status;
}
