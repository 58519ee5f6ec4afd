/* The prefix cache: finding the longest hit, and forking its cache row. A hit only saves time, so
 * nothing here fails: a job that cannot take a prefix computes it.
 *
 * The running jobs are in a search tree, sorted by their prompts. The job with the longest common
 * prefix is a prompt's neighbour in that order, so a search for the prompt visits it. */
#include "lm/generate/prefix_cache.h"

#include <search.h>

/* A shorter hit is not worth the step that a job may have to wait for it. */
enum { MIN_HIT_TOKENS = 8 };

/* How many tokens of a job's first row can be shared: its prompt, and what it has generated unless
 * it is a beam search, whose rows are replaced. */
static size_t shareable_tokens(const batch_job *job) {
    return job->width == 1 && job->cached > job->given ? job->cached : job->given;
}

static bool can_rewind(const scheduler *batch, const batch_job *source, size_t length) {
    return pli_kv_cache_rewind_limit(batch->model->cache, *source->cache_rows) <= (int64_t)length;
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

/* Makes `source` the job's source if it offers a longer hit. A hit never covers the prompt's last
 * token, which must run for its logits. */
static void probe(scheduler *batch, batch_job *job, batch_job *source) {
    batch->prefix_probes++;
    size_t most = shareable_tokens(source) < job->given ? shareable_tokens(source) : job->given - 1;
    size_t common = common_tokens(job, source, most);
    if (common <= job->hit_tokens) return;
    /* If the source is itself waiting for these tokens, the job waits for the same origin. */
    while (source->source && source->hit_tokens >= common) source = source->source;
    if (source->arrival > job->arrival || !can_rewind(batch, source, common)) return;
    job->source = source;
    job->hit_tokens = common;
}

typedef struct {
    scheduler *batch;
    batch_job *job;
} prefix_lookup_key;

static int probe_and_compare(const void *key, const void *running) {
    const prefix_lookup_key *search = key;
    probe(search->batch, search->job, (batch_job *)running);
    return compare_prompts(search->job, running);
}

static void stop_waiting(batch_job *job) {
    job->source = NULL;
    job_unlink(job, LIST_WAITERS);
}

static void take_hit(scheduler *batch, batch_job *job) {
    pli_kv_cache *cache = batch->model->cache;
    const batch_job *source = job->source;
    if (source->cached < job->hit_tokens) return;
    stop_waiting(job);
    if (!can_rewind(batch, source, job->hit_tokens) ||
        pli_kv_cache_fork(cache, *source->cache_rows, *job->cache_rows) != PLI_OK)
        return;
    pli_kv_cache_rewind(cache, *job->cache_rows, (int64_t)job->hit_tokens);
    batch->shared_tokens += (int64_t)(job->hit_tokens - job->cached);
    job->cached = job->hit_tokens;
}

void prefix_cache_lookup(scheduler *batch, batch_job *job) {
    if (batch->kind->scoring) return;
    stop_waiting(job);
    job->hit_tokens = job->cached + MIN_HIT_TOKENS - 1;
    probe(batch, job, &batch->retained);
    (void)tfind(&(prefix_lookup_key){batch, job}, &batch->prompts, probe_and_compare);
    job->indexed = tsearch(job, &batch->prompts, compare_prompts) != NULL;
    if (!job->source) return;
    job_list_add(&job->source->waiters, job);
    take_hit(batch, job);
}

void prefix_cache_wake_waiters(scheduler *batch, const batch_job *source) {
    for (batch_job *job = source->waiters.first, *next; job; job = next) {
        next = job->links[LIST_WAITERS].next;
        take_hit(batch, job);
    }
}

void prefix_cache_retain(scheduler *batch, const batch_job *job) {
    batch_job *retained = &batch->retained;
    size_t count = job->cached < shareable_tokens(job) ? job->cached : shareable_tokens(job);
    if (batch->kind->scoring || count < MIN_HIT_TOKENS) return;
    retained->rows->count = 0;
    bool kept =
        pli_tokens_append(retained->rows, job->rows->ids, count) == PLI_OK &&
        pli_kv_cache_fork(batch->model->cache, *job->cache_rows, *retained->cache_rows) == PLI_OK;
    retained->given = retained->cached = kept ? count : 0;
}

static void unindex(scheduler *batch, batch_job *job) {
    stop_waiting(job);
    if (job->indexed) tdelete(job, &batch->prompts, compare_prompts);
    job->indexed = false;
}

void prefix_cache_remove(scheduler *batch, batch_job *job) {
    unindex(batch, job);
    for (batch_job *waiter; (waiter = job->waiters.first);) {
        unindex(batch, waiter);
        job_list_add(&batch->pending_lookups, waiter);
    }
}
