/* One step: choosing its tokens, running them, and passing each job its results. */
#include "base/clock.h"
#include "base/memory.h"
#include "lm/generate/admission.h"
#include "lm/generate/prefix_cache.h"
#include "lm/load/served_adapter.h"

#include <stdlib.h>

/* ---- Planning ---- */

static pli_status add_to_plan(scheduler *batch, batch_job *job, size_t count) {
    if (!mem_reserve(&batch->planned, &batch->planned_capacity, batch->planned_count + 1,
                     sizeof(batch_job *)))
        return PLI_ERROR_MEMORY;
    batch->planned[batch->planned_count++] = job;
    job->step_tokens = count;
    return PLI_OK;
}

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
        if (count > 0) TRY(add_to_plan(batch, job, count));
        budget -= smaller(budget, count * rows);
        *all_done &= count == left;
    }
    *all_done &= !job;
    return PLI_OK;
}

static void repeat_lookups(scheduler *batch) {
    while (batch->pending_lookups.first) prefix_cache_lookup(batch, batch->pending_lookups.first);
}

static pli_status plan(scheduler *batch) {
    bool prompts_done;
    batch->planned_count = 0;
    TRY(plan_prompts(batch, &prompts_done));
    if (batch->limits.prompts_first && !prompts_done) return PLI_OK;
    if (batch->kind->propose) TRY(batch->kind->propose(batch));
    for (batch_job *job = batch->decoding.first; job; job = job->links[LIST_STAGE].next)
        TRY(add_to_plan(batch, job, job->rows->count - job->cached));
    return PLI_OK;
}

/* A trainer may have updated the weights since the last step. */
static void drop_stale_tokens(scheduler *batch) {
    if (batch->weights_version == batch->model->weights_version || batch->kind->scoring) return;
    while (scheduler_running(batch) > 0) scheduler_requeue(batch, scheduler_youngest(batch));
    prefix_cache_clear(batch);
    batch->weights_version = batch->model->weights_version;
}

static pli_status plan_what_fits(scheduler *batch) {
    drop_stale_tokens(batch);
    repeat_lookups(batch);
    TRY(admission_admit(batch));
    for (bool preempted = true; preempted;) {
        repeat_lookups(batch);
        TRY(plan(batch));
        if (batch->planned_count == 0) break;
        TRY(admission_make_room(batch, &preempted));
    }
    return PLI_OK;
}

/* ---- One call of the model ---- */

static size_t logit_count(const scheduler *batch, const batch_job *job) {
    size_t end = job->cached + job->step_tokens, first = job_first_wanted(job);
    if (batch->kind->scoring || end <= first) return 0;
    return smaller(job->step_tokens, end - first) + job->draft_count;
}

static pli_status add_parts(scheduler *batch, const batch_job *job, size_t *count) {
    if (!mem_reserve(&batch->parts, &batch->part_capacity, *count + (size_t)job->active,
                     sizeof *batch->parts))
        return PLI_ERROR_MEMORY;
    /* Recurrent layers undo a wrong draft by going back to where it began. */
    if (job->draft_count) TRY(pli_kv_cache_snapshot(batch->rows.cache, *job->cache_rows));
    for (int i = 0; i < job->active; i++)
        batch->parts[(*count)++] = (step_row){
            .cache_row = job->cache_rows[i],
            .ids = job->draft_count ? job->draft : job->rows[i].ids + job->cached,
            .count = job->step_tokens + job->draft_count,
            .record_length = job->rows[i].count,
            .logit_count = logit_count(batch, job),
            .wants_logprobs = batch->kind->scoring,
        };
    return PLI_OK;
}

/* Keeps the draft tokens that were right in the cache, and drops the others. The job had `known`
 * tokens before the step. */
static void settle_draft(scheduler *batch, batch_job *job, size_t known) {
    pli_kv_cache *cache = batch->rows.cache;
    int row = *job->cache_rows;
    size_t accepted = 0, added = job->rows->count - known;
    while (accepted < smaller(added, job->draft_count) &&
           job->rows->ids[known + accepted] == job->draft[1 + accepted])
        accepted++;
    batch->throughput.draft_tokens += (int64_t)job->draft_count;
    batch->throughput.accepted_tokens += (int64_t)accepted;
    job->cached = (size_t)pli_kv_cache_rewind_point(cache, row, (int64_t)job->rows->count - 1);
    pli_kv_cache_rewind(cache, row, (int64_t)job->cached);
    if (known - 1 != job->last_snapshot) pli_kv_cache_drop_snapshot(cache, row, (int64_t)known - 1);
    job->draft_count = 0;
}

typedef struct {
    int64_t prefilled, total; /* tokens that were run */
} step_tally;

/* Passes a job its results, which start at `values`. Returns where those of the next job do. */
static float *dispatch(scheduler *batch, batch_job *job, float *values, step_tally *tally) {
    bool scoring = batch->kind->scoring, decoding = scheduler_is_decoding(batch, job);
    size_t count = scoring ? job->step_tokens : logit_count(batch, job);
    size_t known = job->rows->count, rows = (size_t)job->active;
    tally->total += (int64_t)((job->step_tokens + job->draft_count) * rows);
    if (!decoding) tally->prefilled += (int64_t)(job->step_tokens * rows);
    prefix_cache_advance(batch, job, job->step_tokens);
    if (count == 0) return values;
    held_error_keep(&job->failure, batch->kind->advance(batch, job, values, count));
    job->finished |= job->failure.status != PLI_OK;
    size_t added = job->width > 1 ? rows : job->rows->count - known;
    batch->counters.generated_tokens += (int64_t)added;
    if (decoding) batch->throughput.decode_tokens += (int64_t)added;
    if (job->draft_count) settle_draft(batch, job, known);
    return values + (scoring ? count : count * rows * (size_t)batch->model->config.vocabulary);
}

/* Runs the planned jobs from *done on that have the same adapter. */
static pli_status run_group(scheduler *batch, size_t *done, step_tally *tally) {
    const pli_adapter *adapter = batch->planned[*done]->adapter;
    size_t end = *done, parts = 0;
    for (; end < batch->planned_count && batch->planned[end]->adapter == adapter; end++)
        TRY(add_parts(batch, batch->planned[end], &parts));
    step_results results;
    TRY(adapter ? step_run_hosted(&adapter->model, adapter->store, batch->model, batch->parts,
                                  parts, &results)
                : step_run(batch->model, batch->parts, parts, &results));
    float *values = batch->kind->scoring ? results.logprobs.data : results.logits.data;
    while (*done < end) values = dispatch(batch, batch->planned[(*done)++], values, tally);
    step_results_free(&results);
    return PLI_OK;
}

/* ---- The whole step ---- */

static int compare_adapters(const void *left, const void *right) {
    const batch_job *a = *(batch_job *const *)left, *b = *(batch_job *const *)right;
    int order = served_adapter_number(a->adapter) - served_adapter_number(b->adapter);
    return order ? order : job_compare_arrivals(left, right);
}

/* Moves a job on to its next stage. One that has become long needs other keys for all its tokens,
 * so it is prefilled again. */
static void move_on(scheduler *batch, batch_job *job) {
    if (job->finished)
        scheduler_retire(batch, job);
    else if (job->is_long != scheduler_is_long(batch, job->rows->count))
        scheduler_requeue(batch, job);
    else if (job->cached >= job->given && job->cached + 1 == job->rows->count)
        job_list_add(&batch->decoding, job);
}

static void account(pli_throughput *throughput, step_tally tally, double seconds) {
    if (tally.total == 0) return;
    double each = seconds / (double)tally.total;
    throughput->prefill_tokens += tally.prefilled;
    throughput->prefill_seconds += each * (double)tally.prefilled;
    throughput->decode_seconds += each * (double)(tally.total - tally.prefilled);
}

pli_status scheduler_step(scheduler *batch) {
    double start = clock_seconds();
    step_tally tally = {0};
    size_t done = 0;
    batch->planned_count = 0;
    pli_status status = plan_what_fits(batch);
    if (batch->planned_count > 0)
        qsort(batch->planned, batch->planned_count, sizeof(batch_job *), compare_adapters);
    while (status == PLI_OK && done < batch->planned_count)
        status = run_group(batch, &done, &tally);
    batch->planned_count = done;
    held_error failure;
    held_error_keep(&failure, status);
    for (size_t i = 0; i < done; i++) move_on(batch, batch->planned[i]);
    /* The step may then fit when it is taken again. */
    if (status == PLI_ERROR_MEMORY) {
        prefix_cache_clear(batch);
        pli_kv_cache_trim(batch->rows.cache);
    }
    account(&batch->throughput, tally, clock_seconds() - start);
    return held_error_raise(&failure);
}
