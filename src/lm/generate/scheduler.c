/* Admitting jobs, planning a step, and dispatching its results. */
#include "lm/generate/scheduler.h"

#include "base/clock.h"
#include "base/memory.h"
#include "lm/generate/prefix_cache.h"

#include <inttypes.h>
#include <string.h>

enum {
    DEFAULT_BATCH_SIZE = 16,
    DEFAULT_CHUNK = 512,
    STEP_TOKENS = 512, /* prefill tokens in one step, unless the chunk is larger */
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
        if (model_config_limits_positions(config))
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
                         .all.kind = LIST_ALL,
                         .waiting.kind = LIST_STAGE,
                         .prefilling.kind = LIST_STAGE,
                         .decoding.kind = LIST_STAGE,
                         .pending_lookups.kind = LIST_WAITERS,
                         .retained = {.rows = &batch->retained_tokens,
                                      .width = 1,
                                      .cache_rows = &batch->retained_row,
                                      .waiters.kind = LIST_WAITERS}};
    if (model->busy) return FAIL(PLI_ERROR_ARGUMENT, "the model is already generating or scoring");
    TRY(model_check_language_model(model));
    TRY(pli_model_prepare(model));
    pli_kv_cache_info cache = {.size = sizeof cache};
    TRY(pli_kv_cache_get_info(model->cache, &cache));
    batch->recurrent = cache.recurrent_layers > 0;
    TRY(pli_kv_cache_add_rows(model->cache, 1));
    batch->model = model;
    model->busy = true;
    return PLI_OK;
}

void scheduler_end(scheduler *batch) {
    if (!batch->model) return;
    while (batch->all.last) {
        prefix_cache_remove(batch, batch->all.last);
        scheduler_free_job(batch, batch->all.last);
    }
    for (int row = pli_kv_cache_rows(batch->model->cache); row > 0; row--)
        pli_kv_cache_drop_row(batch->model->cache, row - 1);
    pli_tokens_free(&batch->retained_tokens);
    mem_free(batch->spare_rows);
    mem_free(batch->parts);
    mem_free(batch->owners);
    batch->model->busy = false;
    batch->model = NULL;
}

/* ---- Rows of the cache ---- */

static pli_status allocate_row(scheduler *batch, int *row) {
    if (batch->spare_count > 0) {
        *row = batch->spare_rows[--batch->spare_count];
        return PLI_OK;
    }
    *row = pli_kv_cache_rows(batch->model->cache);
    if (!mem_reserve(&batch->spare_rows, &batch->spare_capacity, (size_t)*row, sizeof *row))
        return PLI_ERROR_MEMORY;
    return pli_kv_cache_add_rows(batch->model->cache, 1);
}

static void free_rows(scheduler *batch, const int *rows, int count) {
    for (int i = 0; i < count; i++) {
        pli_kv_cache_reset(batch->model->cache, rows[i]);
        batch->spare_rows[batch->spare_count++] = rows[i];
    }
}

pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents) {
    int *children = job->cache_rows + job->width, taken = 0;
    pli_status status = PLI_OK;
    while (status == PLI_OK && taken < count) {
        status = allocate_row(batch, &children[taken]);
        if (status != PLI_OK) break;
        status = pli_kv_cache_fork(batch->model->cache, job->cache_rows[parents[taken]],
                                   children[taken]);
        taken++;
    }
    if (status != PLI_OK) {
        free_rows(batch, children, taken);
        return status;
    }
    free_rows(batch, job->cache_rows, job->active);
    memcpy(job->cache_rows, children, (size_t)count * sizeof *children);
    job->active = count;
    return PLI_OK;
}

/* ---- Joining and leaving ---- */

static pli_status check_tokens(const scheduler *batch, const int32_t *ids, size_t count) {
    if (count > (size_t)batch->limits.context)
        return FAIL(PLI_ERROR_ARGUMENT, "the %s has %zu tokens, more than the context of %" PRId64,
                    batch->kind->scoring ? "text" : "prompt", count, batch->limits.context);
    return model_check_ids(batch->model, ids, count);
}

static bool is_long(const scheduler *batch, size_t tokens) {
    return batch->model->config.long_after && tokens > (size_t)batch->model->config.long_after;
}

batch_job *scheduler_new_job(scheduler *batch, size_t bytes, int width, const int32_t *ids,
                             size_t count) {
    batch_job *job = check_tokens(batch, ids, count) == PLI_OK ? mem_zeroed(1, bytes) : NULL;
    if (!job) return NULL;
    job->rows = mem_zeroed((size_t)width, sizeof *job->rows);
    job->width = job->rows ? width : 0;
    job->cache_rows = mem_zeroed(2 * (size_t)width, sizeof *job->cache_rows);
    job->given = count;
    job->is_long = is_long(batch, count);
    job->waiters.kind = LIST_WAITERS;
    if (job->rows && job->cache_rows && pli_tokens_append(job->rows, ids, count) == PLI_OK)
        return job;
    scheduler_free_job(batch, job);
    return NULL;
}

void scheduler_free_job(scheduler *batch, batch_job *job) {
    batch->kind->release(batch, job);
    for (job_list_kind kind = 0; kind < LIST_KINDS; kind++) job_unlink(job, kind);
    for (int i = 0; i < job->width; i++) pli_tokens_free(&job->rows[i]);
    mem_free(job->rows);
    mem_free(job->cache_rows);
    mem_free(job);
}

void scheduler_add(scheduler *batch, batch_job *job) {
    job->arrival = batch->arrivals++;
    job_list_add(&batch->all, job);
    if (!job->finished) job_list_add(&batch->waiting, job);
}

static pli_status admit(scheduler *batch) {
    while (batch->pending_lookups.first) prefix_cache_lookup(batch, batch->pending_lookups.first);
    while (batch->waiting.first && scheduler_running(batch) < batch->limits.batch_size) {
        batch_job *job = batch->waiting.first;
        TRY(allocate_row(batch, job->cache_rows));
        job->active = 1;
        job_list_add(&batch->prefilling, job);
        prefix_cache_lookup(batch, job);
    }
    return PLI_OK;
}

static void leave(scheduler *batch, batch_job *job) {
    prefix_cache_retain(batch, job);
    prefix_cache_remove(batch, job);
    free_rows(batch, job->cache_rows, job->active);
    job->active = 0;
    job_unlink(job, LIST_STAGE);
}

void scheduler_remove(scheduler *batch, batch_job *job) {
    if (job->active) leave(batch, job);
    scheduler_free_job(batch, job);
}

/* ---- One step ---- */

static bool is_decoding(const batch_job *job) {
    return job->cached >= job->given && job->cached + 1 == job->rows->count;
}

static size_t logits_among(const scheduler *batch, const batch_job *job, size_t count) {
    size_t end = job->cached + count, first = job_first_wanted(job);
    return batch->kind->scoring || end <= first ? 0 : smaller(count, end - first);
}

static pli_status add_parts(scheduler *batch, batch_job *job, size_t count) {
    size_t needed = batch->part_count + (size_t)job->active;
    if (!mem_reserve(&batch->parts, &batch->part_capacity, needed, sizeof *batch->parts) ||
        !mem_reserve(&batch->owners, &batch->owner_capacity, needed, sizeof(batch_job *)))
        return PLI_ERROR_MEMORY;
    for (int i = 0; i < job->active; i++) {
        batch->owners[batch->part_count] = job;
        batch->parts[batch->part_count++] = (step_row){
            .cache_row = job->cache_rows[i],
            .ids = job->rows[i].ids + job->cached,
            .count = count,
            .record_length = job->rows[i].count,
            .logit_count = logits_among(batch, job, count),
            .wants_logprobs = batch->kind->scoring,
        };
    }
    return PLI_OK;
}

size_t batch_prompt_tokens(int chunk) { return chunk > STEP_TOKENS ? (size_t)chunk : STEP_TOKENS; }

static size_t step_budget(const scheduler *batch) {
    size_t budget = batch_prompt_tokens(batch->limits.chunk);
    return batch->kind->scoring ? smaller(budget, step_max_scored_tokens(batch->model)) : budget;
}

static pli_status plan_prompts(scheduler *batch, bool *all_done) {
    size_t budget = step_budget(batch), logit_budget = step_max_logit_tokens(batch->model);
    batch_job *job = batch->prefilling.first;
    for (*all_done = true; job && budget > 0; job = job->links[LIST_STAGE].next) {
        /* Nothing follows a scored record's last token, so that one is never run. */
        size_t left = job->rows->count - job->cached - batch->kind->scoring;
        size_t rows = (size_t)job->active, share = (budget + rows - 1) / rows;
        size_t count = job->source ? 0 : smaller(left, smaller(share, (size_t)batch->limits.chunk));
        count = smaller(count, prefix_cache_next_stop(batch, job) - job->cached);
        if (job->unscored) {
            count = smaller(count, logit_budget);
            logit_budget -= count;
        }
        if (count > 0) TRY(add_parts(batch, job, count));
        budget -= smaller(budget, count * rows);
        *all_done &= count == left;
    }
    *all_done &= !job;
    return PLI_OK;
}

static pli_status plan(scheduler *batch) {
    bool prompts_done;
    batch->part_count = 0;
    TRY(plan_prompts(batch, &prompts_done));
    if (batch->limits.prompts_first && !prompts_done) return PLI_OK;
    for (batch_job *job = batch->decoding.first; job; job = job->links[LIST_STAGE].next)
        TRY(add_parts(batch, job, 1));
    return PLI_OK;
}

/* Passes each job its results. Returns how many of the step's tokens were prefill. */
static int64_t dispatch_results(scheduler *batch, const step_results *results) {
    bool scoring = batch->kind->scoring;
    float *values = scoring ? results->logprobs.data : results->logits.data;
    int64_t given = 0;
    for (size_t i = 0; i < batch->part_count;) {
        const step_row *part = &batch->parts[i];
        batch_job *job = batch->owners[i];
        size_t count = scoring ? part->count : part->logit_count;
        i += (size_t)job->active;
        if (!is_decoding(job)) given += (int64_t)part->count * job->active;
        prefix_cache_advance(batch, job, part->count);
        if (count == 0) continue;
        size_t floats =
            scoring ? count : count * (size_t)job->active * (size_t)batch->model->config.vocabulary;
        held_error_keep(&job->failure, batch->kind->advance(batch, job, values, count));
        job->finished |= job->failure.status != PLI_OK;
        values += floats;
    }
    return given;
}

/* A record that has become long needs other keys for all its tokens, so it is prefilled again. */
static void restart_as_long(scheduler *batch, batch_job *job) {
    for (int i = 0; i < job->active; i++)
        pli_kv_cache_reset(batch->model->cache, job->cache_rows[i]);
    job->cached = job->last_snapshot = 0;
    job->is_long = true;
    job_list_add(&batch->prefilling, job);
}

/* Moves each job of the step on to its next stage. */
static void move_on(scheduler *batch) {
    for (size_t i = 0; i < batch->part_count; i++) {
        batch_job *job = batch->owners[i];
        if (job->finished && job->active)
            leave(batch, job);
        else if (!job->finished && job->is_long != is_long(batch, job->rows->count))
            restart_as_long(batch, job);
        else if (!job->finished && is_decoding(job))
            job_list_add(&batch->decoding, job);
    }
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
    int64_t prefilled = dispatch_results(batch, &results);
    pli_tensor_free(&results.logits);
    pli_tensor_free(&results.logprobs);
    move_on(batch);
    account(batch, prefilled, clock_seconds() - start);
    return PLI_OK;
}
