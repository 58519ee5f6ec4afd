/* Choosing donors and forking their rows. Sharing only saves time, so nothing here fails: a job
 * that cannot take a prefix computes it.
 *
 * The running jobs are in a search tree, sorted by their prompts. The one that has most in common
 * with a prompt is next to it in that order, so a search for the prompt meets it. */
#include "lm/generate/prefixes.h"

#include <search.h>

/* Fewer tokens are not worth the step that a job may have to wait for them. */
enum { LEAST_SHARED = 8 };

/* The tokens of a job's first row that will not change, and that it has run or is about to. */
static size_t settled_tokens(const batch_job *job) {
    return job->width == 1 && job->cached > job->given ? job->cached : job->given;
}

static bool can_rewind(const scheduler *batch, const batch_job *donor, size_t length) {
    return pli_kv_cache_rewind_limit(batch->model->cache, *donor->cache_rows) <= (int64_t)length;
}

static size_t common_tokens(const batch_job *a, const batch_job *b, size_t most) {
    size_t common = 0;
    while (common < most && a->rows->ids[common] == b->rows->ids[common]) common++;
    return common;
}

static int compare_prompts(const void *left, const void *right) {
    const batch_job *a = left, *b = right;
    size_t shorter = a->given < b->given ? a->given : b->given, at = common_tokens(a, b, shorter);
    if (at < shorter) return a->rows->ids[at] < b->rows->ids[at] ? -1 : 1;
    if (a->given != b->given) return a->given < b->given ? -1 : 1;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

/* A prompt's last token is always run, for its logits. */
static void consider(scheduler *batch, batch_job *job, batch_job *donor) {
    batch->donors_considered++;
    size_t most = settled_tokens(donor) < job->given ? settled_tokens(donor) : job->given - 1;
    size_t common = common_tokens(job, donor, most);
    if (common <= job->shared) return;
    /* A donor that waits for the same tokens itself passes the job on to where they come from. */
    while (donor->donor && donor->shared >= common) donor = donor->donor;
    if (donor->arrival > job->arrival || !can_rewind(batch, donor, common)) return;
    job->donor = donor;
    job->shared = common;
}

typedef struct {
    scheduler *batch;
    batch_job *job;
} donor_search;

static int consider_on_the_way(const void *key, const void *running) {
    const donor_search *search = key;
    consider(search->batch, search->job, (batch_job *)running);
    return compare_prompts(search->job, running);
}

static void stop_waiting(batch_job *job) {
    job->donor = NULL;
    job_unlink(job, LIST_WAITERS);
}

static void collect(scheduler *batch, batch_job *job) {
    pli_kv_cache *cache = batch->model->cache;
    const batch_job *donor = job->donor;
    if (donor->cached < job->shared) return;
    stop_waiting(job);
    if (!can_rewind(batch, donor, job->shared) ||
        pli_kv_cache_fork(cache, *donor->cache_rows, *job->cache_rows) != PLI_OK)
        return;
    pli_kv_cache_rewind(cache, *job->cache_rows, (int64_t)job->shared);
    batch->shared_tokens += (int64_t)(job->shared - job->cached);
    job->cached = job->shared;
}

void prefix_find(scheduler *batch, batch_job *job) {
    if (batch->kind->scoring) return;
    stop_waiting(job);
    job->shared = job->cached + LEAST_SHARED - 1;
    consider(batch, job, &batch->departed);
    (void)tfind(&(donor_search){batch, job}, &batch->prompts, consider_on_the_way);
    job->indexed = tsearch(job, &batch->prompts, compare_prompts) != NULL;
    if (!job->donor) return;
    job_list_add(&job->donor->waiters, job);
    collect(batch, job);
}

void prefix_hand_over(scheduler *batch, const batch_job *donor) {
    for (batch_job *job = donor->waiters.first, *next; job; job = next) {
        next = job->links[LIST_WAITERS].next;
        collect(batch, job);
    }
}

void prefix_keep(scheduler *batch, const batch_job *job) {
    batch_job *departed = &batch->departed;
    size_t count = job->cached < settled_tokens(job) ? job->cached : settled_tokens(job);
    if (batch->kind->scoring || count < LEAST_SHARED) return;
    departed->rows->count = 0;
    bool kept =
        pli_tokens_append(departed->rows, job->rows->ids, count) == PLI_OK &&
        pli_kv_cache_fork(batch->model->cache, *job->cache_rows, *departed->cache_rows) == PLI_OK;
    departed->given = departed->cached = kept ? count : 0;
}

static void withdraw(scheduler *batch, batch_job *job) {
    stop_waiting(job);
    if (job->indexed) tdelete(job, &batch->prompts, compare_prompts);
    job->indexed = false;
}

void prefix_forget(scheduler *batch, batch_job *job) {
    withdraw(batch, job);
    for (batch_job *waiter; (waiter = job->waiters.first);) {
        withdraw(batch, waiter);
        job_list_add(&batch->orphans, waiter);
    }
}
