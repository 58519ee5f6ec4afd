/* The prefix cache: finding the longest hit, and forking its cache row. A hit only saves time, so
 * nothing here fails: a job that cannot take a prefix computes it.
 *
 * The running jobs are in a search tree, sorted by their prompts. The job with the longest common
 * prefix is a prompt's neighbour in that order, so a search for the prompt visits it. */
#include "lm/generate/prefix_cache.h"

#include "base/memory.h"

#include <search.h>

/* A shorter hit is not worth the step that a job may have to wait for it. */
enum { MIN_HIT_TOKENS = 8 };

/* How many tokens of a job's first row can be shared: its prompt, and what it has generated unless
 * it is a beam search, whose rows are replaced. */
static size_t shareable_tokens(const batch_job *job) {
    return job->width == 1 && job->cached > job->given ? job->cached : job->given;
}

/* How many of its first `common` tokens a source can give, now or once it has computed them. */
static size_t available_tokens(const scheduler *batch, const batch_job *source, size_t common) {
    if (source->cached < common) return common;
    return (size_t)pli_kv_cache_rewind_point(batch->model->cache, *source->cache_rows,
                                             (int64_t)common);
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

/* Makes `source` the job's source if it offers a longer hit. A hit never covers a token that must
 * run for its logits. */
static void probe(scheduler *batch, batch_job *job, batch_job *source) {
    batch->prefix_probes++;
    size_t most = job_first_wanted(job);
    if (shareable_tokens(source) < most) most = shareable_tokens(source);
    size_t common = common_tokens(job, source, most);
    if (common <= job->hit_tokens || source->is_long != job->is_long) return;
    if (common > job->branch_point) job->branch_point = common;
    /* If the source is itself waiting for these tokens, the job waits for the same origin. */
    while (source->source && source->hit_tokens >= common) source = source->source;
    size_t hit = available_tokens(batch, source, common);
    if (source->arrival > job->arrival || hit <= job->hit_tokens) return;
    job->source = source;
    job->hit_tokens = hit;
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
    size_t hit = available_tokens(batch, source, job->hit_tokens);
    if (hit <= job->cached ||
        pli_kv_cache_fork(cache, *source->cache_rows, *job->cache_rows) != PLI_OK)
        return;
    pli_kv_cache_rewind(cache, *job->cache_rows, (int64_t)hit);
    batch->shared_tokens += (int64_t)(hit - job->cached);
    job->cached = job->last_snapshot = job->reused = hit;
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

/* ---- Snapshots ---- */

/* A server's prompt takes snapshots this far before its end. The next turn of a chat often renders
 * the last few tokens differently, and another question replaces a few dozen. Each costs a step. A
 * run over records takes none, since nothing says that a record will be continued. */
static const size_t TAILS[] = {8, 64};

static bool expects_more_turns(const scheduler *batch) { return !batch->limits.prompts_first; }

static bool is_worth_a_snapshot(const batch_job *job, size_t length) {
    return length > job->cached && length >= job->last_snapshot + MIN_HIT_TOKENS;
}

static size_t nearer_stop(const batch_job *job, size_t stop, size_t other) {
    return is_worth_a_snapshot(job, other) && other < stop ? other : stop;
}

size_t prefix_cache_next_stop(const scheduler *batch, const batch_job *job) {
    if (!batch->recurrent || batch->kind->scoring) return SIZE_MAX;
    size_t stop = nearer_stop(job, SIZE_MAX, job->branch_point);
    for (int i = 0; expects_more_turns(batch) && i < COUNT_OF(TAILS); i++)
        if (job->given > TAILS[i]) stop = nearer_stop(job, stop, job->given - TAILS[i]);
    for (const batch_job *waiter = job->waiters.first; waiter;
         waiter = waiter->links[LIST_WAITERS].next)
        if (waiter->hit_tokens > job->cached && waiter->hit_tokens < stop)
            stop = waiter->hit_tokens;
    return stop;
}

/* Past the limit, the older snapshot that is nearest its predecessor goes, since it saves least. */
static void take_snapshot(pli_kv_cache *cache, int row) {
    pli_kv_cache_snapshot(cache, row);
    int64_t at = pli_kv_cache_rewind_point(cache, row, pli_kv_cache_length(cache, row) - 1);
    int64_t least_gap = INT64_MAX, least_useful = 0;
    int count = 1;
    for (int64_t before; at > 0; at = before, count++) {
        before = pli_kv_cache_rewind_point(cache, row, at - 1);
        if (at - before < least_gap) least_gap = at - before, least_useful = at;
    }
    if (count > PREFIX_SNAPSHOTS) pli_kv_cache_drop_snapshot(cache, row, least_useful);
}

/* A server also takes one where a chunk ends anyway, since that costs no step. */
static bool is_snapshot_due(const scheduler *batch, const batch_job *job, size_t length) {
    if (!batch->recurrent || length > job->given) return false;
    return length == prefix_cache_next_stop(batch, job) ||
           (expects_more_turns(batch) && is_worth_a_snapshot(job, length));
}

void prefix_cache_advance(scheduler *batch, batch_job *job, size_t count) {
    if (is_snapshot_due(batch, job, job->cached + count)) {
        take_snapshot(batch->model->cache, *job->cache_rows);
        job->last_snapshot = job->cached + count;
    }
    job->cached += count;
    for (batch_job *waiter = job->waiters.first, *next; waiter; waiter = next) {
        next = waiter->links[LIST_WAITERS].next;
        take_hit(batch, waiter);
    }
}

/* ---- Leaving ---- */

void prefix_cache_retain(scheduler *batch, const batch_job *job) {
    batch_job *retained = &batch->retained;
    size_t count = job->cached < shareable_tokens(job) ? job->cached : shareable_tokens(job);
    if (batch->kind->scoring || count < MIN_HIT_TOKENS) return;
    retained->rows->count = 0;
    bool kept =
        pli_tokens_append(retained->rows, job->rows->ids, count) == PLI_OK &&
        pli_kv_cache_fork(batch->model->cache, *job->cache_rows, *retained->cache_rows) == PLI_OK;
    retained->is_long = job->is_long;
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
