/* Admitting jobs, planning a step, and handing out its results. */
#include "lm/scheduler.h"

#include "base/clock.h"
#include "base/memory.h"
#include "lm/prefixes.h"

#include <inttypes.h>

enum {
    DEFAULT_BATCH_SIZE = 16,
    DEFAULT_CHUNK = 512,
    STEP_TOKENS = 512,      /* given tokens in one step, unless the chunk is larger */
    STEP_LOGITS = 16 << 20, /* in one step of scoring, which has a vocabulary of them per token */
};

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

pli_status scheduler_start(scheduler *batch, pli_model *model, batch_limits limits,
                           const job_kind *kind) {
    *batch = (scheduler){.kind = kind,
                         .limits = limits,
                         .end = &batch->oldest,
                         .departed = {.rows = &batch->departed_tokens, .width = 1}};
    if (model->busy) return FAIL(PLI_ERROR_ARGUMENT, "the model is already generating or scoring");
    TRY(pli_model_prepare(model));
    TRY(pli_kv_cache_add_rows(model->cache, 1));
    batch->model = model;
    model->busy = true;
    return PLI_OK;
}

void scheduler_end(scheduler *batch) {
    if (!batch->model) return;
    for (batch_job *job = batch->oldest, *next; job; job = next) {
        next = job->next;
        scheduler_free_job(batch, job);
    }
    for (int row = pli_kv_cache_rows(batch->model->cache); row > 0; row--)
        pli_kv_cache_drop_row(batch->model->cache, row - 1);
    pli_tokens_free(&batch->departed_tokens);
    mem_free(batch->parts);
    mem_free(batch->owners);
    batch->model->busy = false;
    batch->model = NULL;
}

/* ---- Joining and leaving ---- */

static pli_status check_tokens(const scheduler *batch, const int32_t *ids, size_t count) {
    if (count > (size_t)batch->limits.context)
        return FAIL(PLI_ERROR_ARGUMENT, "the %s has %zu tokens, more than the context of %" PRId64,
                    batch->kind->scoring ? "text" : "prompt", count, batch->limits.context);
    return model_check_ids(batch->model, ids, count);
}

batch_job *scheduler_new_job(const scheduler *batch, size_t bytes, int width, const int32_t *ids,
                             size_t count) {
    batch_job *job = check_tokens(batch, ids, count) == PLI_OK ? mem_zeroed(1, bytes) : NULL;
    if (!job) return NULL;
    job->rows = mem_zeroed((size_t)width, sizeof *job->rows);
    job->width = job->rows ? width : 0;
    job->active = 1;
    job->given = count;
    job->first_row = NO_ROW;
    if (job->rows && pli_tokens_append(job->rows, ids, count) == PLI_OK) return job;
    scheduler_free_job(batch, job);
    return NULL;
}

void scheduler_free_job(const scheduler *batch, batch_job *job) {
    batch->kind->release(job);
    for (int i = 0; i < job->width; i++) pli_tokens_free(&job->rows[i]);
    mem_free(job->rows);
    mem_free(job);
}

void scheduler_add(scheduler *batch, batch_job *job) {
    *batch->end = job;
    batch->end = &job->next;
    batch->waiting += !job->finished;
}

/* Jobs join in order, so their rows are in the cache in that order too. */
static pli_status admit(scheduler *batch) {
    pli_kv_cache *cache = batch->model->cache;
    for (batch_job *job = batch->oldest; job; job = job->next) {
        if (job->donor) prefix_collect(batch, job);
        if (job->finished || job->first_row != NO_ROW) continue;
        if (batch->running == batch->limits.batch_size) break;
        TRY(pli_kv_cache_add_rows(cache, job->width));
        job->first_row = pli_kv_cache_rows(cache) - job->width;
        batch->waiting--;
        batch->running++;
        prefix_find(batch, job);
    }
    return PLI_OK;
}

static void leave(scheduler *batch, batch_job *job) {
    prefix_keep(batch, job);
    for (int i = 0; i < job->width; i++) pli_kv_cache_drop_row(batch->model->cache, job->first_row);
    job->first_row = NO_ROW;
    job->donor = NULL;
    batch->running--;
    for (batch_job *later = job->next; later; later = later->next) {
        if (later->first_row != NO_ROW) later->first_row -= job->width;
        if (later->donor == job) prefix_find(batch, later);
    }
}

void scheduler_remove(scheduler *batch, batch_job *job) {
    if (job->first_row != NO_ROW)
        leave(batch, job);
    else
        batch->waiting -= !job->finished;
    batch_job **link = &batch->oldest;
    while (*link != job) link = &(*link)->next;
    *link = job->next;
    if (!job->next) batch->end = link;
    scheduler_free_job(batch, job);
}

pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents) {
    int rows = pli_kv_cache_rows(batch->model->cache);
    int *sources = mem_resize(NULL, (size_t)rows, sizeof *sources);
    if (!sources) return PLI_ERROR_MEMORY;
    for (int i = 0; i < rows; i++) sources[i] = i;
    for (int i = 0; i < count; i++) sources[job->first_row + i] = job->first_row + parents[i];
    pli_status status = pli_kv_cache_reorder(batch->model->cache, rows, sources);
    if (status == PLI_OK) job->active = count;
    mem_free(sources);
    return status;
}

/* ---- One step ---- */

static bool is_decoding(const batch_job *job) { return job->cached >= job->given; }

static pli_status add_parts(scheduler *batch, batch_job *job, size_t count) {
    size_t needed = batch->part_count + (size_t)job->active;
    if (!mem_reserve(&batch->parts, &batch->part_capacity, needed, sizeof *batch->parts) ||
        !mem_reserve(&batch->owners, &batch->owner_capacity, needed, sizeof(batch_job *)))
        return PLI_ERROR_MEMORY;
    for (int i = 0; i < job->active; i++) {
        batch->owners[batch->part_count] = job;
        batch->parts[batch->part_count++] = (step_row){
            .cache_row = job->first_row + i,
            .ids = job->rows[i].ids + job->cached,
            .count = count,
            .wants_logits = job->cached + count == job->rows[i].count,
            .wants_logprobs = batch->kind->scoring,
        };
    }
    return PLI_OK;
}

size_t batch_prompt_tokens(int chunk) { return chunk > STEP_TOKENS ? (size_t)chunk : STEP_TOKENS; }

static size_t step_budget(const scheduler *batch) {
    size_t budget = batch_prompt_tokens(batch->limits.chunk);
    size_t scored = (size_t)(STEP_LOGITS / batch->model->config.vocabulary) + 1;
    return batch->kind->scoring ? smaller(budget, scored) : budget;
}

static pli_status plan(scheduler *batch) {
    size_t budget = step_budget(batch);
    bool decoding = true;
    batch->part_count = 0;
    for (batch_job *job = batch->oldest; job; job = job->next) {
        if (job->first_row == NO_ROW || is_decoding(job)) continue;
        /* Nothing follows a scored record's last token, so that one is never run. */
        size_t left = job->given - job->cached - batch->kind->scoring;
        size_t count = job->donor ? 0 : smaller(left, smaller(budget, (size_t)batch->limits.chunk));
        if (count > 0) TRY(add_parts(batch, job, count));
        budget -= count;
        decoding &= count == left || !batch->limits.prompts_first;
    }
    for (batch_job *job = batch->oldest; job && decoding; job = job->next)
        if (job->first_row != NO_ROW && is_decoding(job)) TRY(add_parts(batch, job, 1));
    return PLI_OK;
}

/* Returns how many of the step's tokens were given ones. */
static int64_t hand_out(scheduler *batch, const step_results *results) {
    bool scoring = batch->kind->scoring;
    float *values = scoring ? results->logprobs.data : results->logits.data;
    int64_t given = 0;
    for (size_t i = 0; i < batch->part_count;) {
        const step_row *part = &batch->parts[i];
        batch_job *job = batch->owners[i];
        size_t count = scoring ? part->count : (size_t)job->active;
        i += (size_t)job->active;
        if (!is_decoding(job)) given += (int64_t)part->count;
        job->cached += part->count;
        if (!part->wants_logits && !part->wants_logprobs) continue;
        held_error_keep(&job->failure, batch->kind->advance(batch, job, values, count));
        job->finished |= job->failure.status != PLI_OK;
        values += scoring ? count : count * (size_t)batch->model->config.vocabulary;
    }
    return given;
}

static void account(scheduler *batch, int64_t prefilled, double seconds) {
    int64_t tokens = 0;
    for (size_t i = 0; i < batch->part_count; i++) tokens += (int64_t)batch->parts[i].count;
    double each = seconds / (double)tokens;
    batch->throughput.prefill_tokens += prefilled;
    batch->throughput.decode_tokens += tokens - prefilled;
    batch->throughput.prefill_seconds += each * (double)prefilled;
    batch->throughput.decode_seconds += each * (double)(tokens - prefilled);
}

pli_status scheduler_step(scheduler *batch) {
    double start = clock_seconds();
    TRY(admit(batch));
    TRY(plan(batch));
    if (batch->part_count == 0) return PLI_OK;
    step_results results;
    TRY(step_run(batch->model, batch->parts, batch->part_count, &results));
    int64_t prefilled = hand_out(batch, &results);
    pli_tensor_free(&results.logits);
    pli_tensor_free(&results.logprobs);
    for (batch_job *job = batch->oldest; job; job = job->next)
        if (job->finished && job->first_row != NO_ROW) leave(batch, job);
    account(batch, prefilled, clock_seconds() - start);
    return PLI_OK;
}
