/* Starting and ending a scheduler, and how jobs join and leave it. */
#include "lm/generate/scheduler.h"

#include "base/memory.h"
#include "lm/generate/prefix_cache.h"
#include "lm/models/ownership.h"

#include <inttypes.h>
#include <string.h>

enum {
    DEFAULT_BATCH_SIZE = 16,
    DEFAULT_CHUNK = 512,
    STEP_TOKENS = 512, /* prefill tokens in one step, unless the chunk is larger */
};

size_t batch_prompt_tokens(int chunk) { return chunk > STEP_TOKENS ? (size_t)chunk : STEP_TOKENS; }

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
                         .retained.kind = LIST_STAGE};
    TRY(model_check_owner(model, kind->scoring ? "scoring" : "generating"));
    if (model->busy) return FAIL(PLI_ERROR_ARGUMENT, "the model is already generating or scoring");
    TRY(model_check_language_model(model));
    TRY(pli_model_prepare(model));
    pli_kv_cache_info cache = {.size = sizeof cache};
    TRY(pli_kv_cache_get_info(model->cache, &cache));
    batch->recurrent = cache.recurrent_layers > 0;
    batch->window = (size_t)cache.window;
    batch->rows.cache = model->cache;
    batch->weights_version = model->weights_version;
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
    prefix_cache_clear(batch);
    row_pool_free(&batch->rows);
    pli_kv_cache_set_budget(batch->model->cache, 0);
    if (batch->memory.prefix_bytes) pli_kv_cache_trim(batch->model->cache);
    mem_free(batch->planned);
    mem_free(batch->parts);
    mem_free(batch->measured.rows);
    mem_free(batch->measured.tokens);
    batch->model->busy = false;
    batch->model = NULL;
}

pli_status scheduler_branch(scheduler *batch, batch_job *job, int count, const int *parents) {
    int *children = job->cache_rows + job->width;
    for (int i = 0; i < count; i++) {
        pli_status status = row_pool_fork(&batch->rows, job->cache_rows[parents[i]], &children[i]);
        if (status == PLI_OK) continue;
        row_pool_give_back(&batch->rows, children, i);
        return status;
    }
    row_pool_give_back(&batch->rows, job->cache_rows, job->active);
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

batch_job *scheduler_new_job(scheduler *batch, size_t bytes, int width, const int32_t *ids,
                             size_t count) {
    batch_job *job = check_tokens(batch, ids, count) == PLI_OK ? mem_zeroed(1, bytes) : NULL;
    if (!job) return NULL;
    job->rows = mem_zeroed((size_t)width, sizeof *job->rows);
    job->width = job->rows ? width : 0;
    job->cache_rows = mem_zeroed(2 * (size_t)width, sizeof *job->cache_rows);
    job->active = 1;
    job->given = count;
    job->is_long = scheduler_is_long(batch, count);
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

const batch_job *scheduler_next_running(const scheduler *batch, const batch_job *job) {
    if (job && job->links[LIST_STAGE].next) return job->links[LIST_STAGE].next;
    if (!job && batch->prefilling.first) return batch->prefilling.first;
    return job && scheduler_is_decoding(batch, job) ? NULL : batch->decoding.first;
}

batch_job *scheduler_youngest(const scheduler *batch) {
    batch_job *prefilling = batch->prefilling.last, *decoding = batch->decoding.last;
    return !decoding || (prefilling && prefilling->arrival > decoding->arrival) ? prefilling
                                                                                : decoding;
}

static void stop_running(scheduler *batch, batch_job *job) {
    prefix_cache_remove(batch, job);
    row_pool_give_back(&batch->rows, job->cache_rows, job->active);
    job_unlink(job, LIST_STAGE);
    if (batch->kind->stop) batch->kind->stop(batch, job);
}

void scheduler_suspend(scheduler *batch, batch_job *job) {
    stop_running(batch, job);
    job->cached = job->last_snapshot = job->branch_point = job->draft_count = 0;
    job->is_long = scheduler_is_long(batch, job->rows->count);
    job_list_add(&batch->waiting, job);
}

void scheduler_requeue(scheduler *batch, batch_job *job) {
    prefix_cache_retain(batch, job);
    scheduler_suspend(batch, job);
    job->requeued = true;
}

void scheduler_retire(scheduler *batch, batch_job *job) {
    prefix_cache_retain(batch, job);
    stop_running(batch, job);
}

void scheduler_remove(scheduler *batch, batch_job *job) {
    const job_list *stage = job->links[LIST_STAGE].list;
    if (stage && stage != &batch->waiting) scheduler_retire(batch, job);
    scheduler_free_job(batch, job);
}
