/* Finding the longest hit and forking its cache row, and retaining and evicting rows. A hit only
 * saves time, so nothing here fails: a job that cannot take a prefix computes it. */
#include "lm/generate/prefix_cache.h"

#include "base/memory.h"

#include <string.h>

enum {
    MIN_HIT_TOKENS = 8, /* a shorter hit is not worth the step that a job may have to wait for it */
    MAX_RETAINED = 4096,
};

/* A job that never runs: it holds the cache row of one that did. */
typedef struct {
    batch_job base;
    pli_tokens tokens;
    int row;
} retained_prefix;

static bool is_retained(const scheduler *batch, const batch_job *job) {
    return job->links[LIST_STAGE].list == &batch->retained;
}

/* Makes a retained prefix the most recently used. */
static void touch(scheduler *batch, batch_job *prefix) {
    job_unlink(prefix, LIST_STAGE);
    prefix->arrival = batch->arrivals++;
    job_list_add(&batch->retained, prefix);
}

static size_t rewind_point(const scheduler *batch, const batch_job *job, size_t most) {
    return (size_t)pli_kv_cache_rewind_point(batch->rows.cache, *job->cache_rows, (int64_t)most);
}

/* ---- Looking up ---- */

/* How many of a job's first `count` tokens can be shared. A beam search replaces its rows. */
static size_t shareable_tokens(const batch_job *job, size_t count) {
    return job->width > 1 ? smaller(count, job->given) : count;
}

/* How many of its first `common` tokens a source can give, now or once it has computed them. */
static size_t available_tokens(const scheduler *batch, const batch_job *source, size_t common) {
    if (source->cached < common && !is_retained(batch, source)) return common;
    return rewind_point(batch, source, common);
}

static size_t common_tokens(const batch_job *a, const batch_job *b, size_t start, size_t most) {
    size_t common = start;
    while (common < most && a->rows->ids[common] == b->rows->ids[common]) common++;
    return common;
}

static bool may_share(const batch_job *a, const batch_job *b) {
    return a->adapter == b->adapter && a->is_long == b->is_long &&
           memcmp(&a->salt, &b->salt, sizeof a->salt) == 0;
}

typedef struct {
    scheduler *batch;
    const batch_job *job;
    size_t most; /* tokens that a hit may cover */
    bool only_retained;
    batch_job *source; /* of the longest hit so far */
    size_t hit, common;
} prefix_search;

static void probe(void *context, const hashed_page *page) {
    prefix_search *search = context;
    batch_job *source = page->job;
    if (search->only_retained && page->kind == PAGE_RUNNING) return;
    search->batch->prefix_probes++;
    /* After its last listed page, a running job may have generated more. */
    size_t end = page->end, computed = shareable_tokens(source, source->cached);
    if (page == &source->pages.items[source->pages.count - 1] && computed > end) end = computed;
    size_t common = common_tokens(search->job, source, page->start, smaller(end, search->most));
    if (common <= search->hit) return;
    if (common > search->common) search->common = common;
    /* If the source is itself waiting for these tokens, the job waits for the same origin. */
    while (source->source && source->hit_tokens >= common) source = source->source;
    size_t hit = available_tokens(search->batch, source, common);
    /* A job waits only for an older one, so no wait is circular. The origin may be the job itself.
     */
    bool is_usable = hit <= source->cached || source->arrival < search->job->arrival;
    if (hit <= search->hit || !is_usable) return;
    search->source = source;
    search->hit = hit;
}

/* Searches the job's pages from the last, until no earlier one can give a longer hit. */
static void find_source(prefix_search *search) {
    const batch_job *job = search->job;
    for (size_t i = job->pages.count; i > 0; i--) {
        const hashed_page *page = &job->pages.items[i - 1];
        if (search->hit >= smaller(page->end, search->most)) break;
        if (page->start < search->most)
            page_index_search(&search->batch->pages, page, probe, search);
    }
    /* Hashes may collide, by chance or by design. */
    const batch_job *source = search->source;
    if (source &&
        (!may_share(job, source) || common_tokens(job, source, 0, search->hit) < search->hit))
        search->source = NULL;
}

static void stop_waiting(batch_job *job) {
    job->source = NULL;
    job_unlink(job, LIST_WAITERS);
}

static void take_hit(scheduler *batch, batch_job *job) {
    pli_kv_cache *cache = batch->rows.cache;
    batch_job *source = job->source;
    if (source->cached < job->hit_tokens) return;
    stop_waiting(job);
    size_t hit = available_tokens(batch, source, job->hit_tokens);
    if (hit <= job->cached ||
        pli_kv_cache_fork(cache, *source->cache_rows, *job->cache_rows) != PLI_OK)
        return;
    pli_kv_cache_rewind(cache, *job->cache_rows, (int64_t)hit);
    if (is_retained(batch, source)) touch(batch, source);
    if (!job->requeued) {
        batch->counters.shared_tokens += (int64_t)(hit - job->cached);
        job->reused += hit - job->cached;
    }
    job->cached = job->last_snapshot = hit;
}

void prefix_cache_lookup(scheduler *batch, batch_job *job) {
    stop_waiting(job);
    if (batch->kind->scoring || job->active > 1) return;
    if (page_index_hash(job, shareable_tokens(job, job->rows->count)) != PLI_OK) return;
    /* A hit never covers a token that must run for its logits. */
    prefix_search search = {batch, job, shareable_tokens(job, job_first_wanted(job)),
                            .hit = job->cached + MIN_HIT_TOKENS - 1};
    find_source(&search);
    for (size_t i = 0; i < job->pages.count; i++)
        page_index_add(&batch->pages, &job->pages.items[i], PAGE_RUNNING);
    job->branch_point = search.common;
    if (!search.source) return;
    job->source = search.source;
    job->hit_tokens = search.hit;
    job_list_add(&job->source->waiters, job);
    take_hit(batch, job);
}

static void unlist(scheduler *batch, batch_job *job) {
    stop_waiting(job);
    page_index_remove(&batch->pages, job, 0);
}

void prefix_cache_remove(scheduler *batch, batch_job *job) {
    unlist(batch, job);
    for (batch_job *waiter; (waiter = job->waiters.first);) {
        unlist(batch, waiter);
        job_list_add(&batch->pending_lookups, waiter);
    }
}

/* ---- Retaining and evicting ---- */

static void free_prefix(scheduler *batch, batch_job *prefix) {
    page_index_remove(&batch->pages, prefix, 0);
    job_unlink(prefix, LIST_STAGE);
    row_pool_give_back(&batch->rows, prefix->cache_rows, prefix->active);
    pli_tokens_free(prefix->rows);
    mem_free(prefix);
}

/* Whether a retained prefix gives all of the new one already, and so takes its turn instead. */
static bool is_duplicate(scheduler *batch, const batch_job *prefix) {
    prefix_search search = {batch, prefix, prefix->cached, true, .hit = prefix->cached - 1};
    find_source(&search);
    if (search.source) touch(batch, search.source);
    return search.source;
}

static bool fill_prefix(scheduler *batch, batch_job *prefix, const batch_job *job) {
    size_t length = prefix->cached;
    if (pli_tokens_append(prefix->rows, job->rows->ids, length) != PLI_OK ||
        page_index_hash(prefix, length) != PLI_OK || is_duplicate(batch, prefix) ||
        row_pool_fork(&batch->rows, *job->cache_rows, prefix->cache_rows) != PLI_OK)
        return false;
    prefix->active = 1;
    pli_kv_cache_rewind(batch->rows.cache, *prefix->cache_rows, (int64_t)length);
    for (size_t i = 0; i < prefix->pages.count; i++) {
        hashed_page *page = &prefix->pages.items[i];
        bool is_resumable = rewind_point(batch, prefix, page->end) > page->start;
        page_index_add(&batch->pages, page, is_resumable ? PAGE_RESUMABLE : PAGE_PASSED);
    }
    return true;
}

static void retain_up_to(scheduler *batch, const batch_job *job, size_t most) {
    if (batch->kind->scoring) return;
    size_t length = rewind_point(batch, job, shareable_tokens(job, most));
    retained_prefix *prefix = length < MIN_HIT_TOKENS ? NULL : mem_zeroed(1, sizeof *prefix);
    if (!prefix) return;
    prefix->base = (batch_job){.adapter = job->adapter,
                               .salt = job->salt,
                               .is_long = job->is_long,
                               .rows = &prefix->tokens,
                               .width = 1,
                               .cache_rows = &prefix->row,
                               .cached = length,
                               .waiters.kind = LIST_WAITERS};
    if (fill_prefix(batch, &prefix->base, job))
        touch(batch, &prefix->base);
    else
        free_prefix(batch, &prefix->base);
    while (batch->retained.count > MAX_RETAINED) prefix_cache_evict_page(batch);
}

void prefix_cache_retain(scheduler *batch, const batch_job *job) {
    retain_up_to(batch, job, job->cached);
}

void prefix_cache_evict_page(scheduler *batch) {
    batch_job *oldest = batch->retained.first;
    size_t last_page = (oldest->cached - 1) / PLI_KV_PAGE_TOKENS * PLI_KV_PAGE_TOKENS;
    oldest->cached = rewind_point(batch, oldest, last_page);
    if (oldest->cached < MIN_HIT_TOKENS) {
        batch->counters.evictions++;
        free_prefix(batch, oldest);
        return;
    }
    pli_kv_cache_rewind(batch->rows.cache, *oldest->cache_rows, (int64_t)oldest->cached);
    page_index_remove(&batch->pages, oldest, oldest->cached);
}

void prefix_cache_clear(scheduler *batch) {
    while (batch->retained.first) free_prefix(batch, batch->retained.first);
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

/* Retains a job's first `length` tokens, if the step from `start` is the last after which a sliding
 * window is sure to have them. */
static void retain_before_sliding(scheduler *batch, const batch_job *job, size_t start,
                                  size_t length) {
    size_t due = length > batch->window ? length : batch->window;
    if (batch->window && start < due && due <= job->cached) retain_up_to(batch, job, length);
}

void prefix_cache_advance(scheduler *batch, batch_job *job, size_t count) {
    size_t start = job->cached;
    if (is_snapshot_due(batch, job, start + count)) {
        take_snapshot(batch->rows.cache, *job->cache_rows);
        job->last_snapshot = start + count;
    }
    job->cached += count;
    if (job->branch_point > job->reused)
        retain_before_sliding(batch, job, start, job->branch_point);
    if (expects_more_turns(batch)) retain_before_sliding(batch, job, start, job->given);
    for (batch_job *waiter = job->waiters.first, *next; waiter; waiter = next) {
        next = waiter->links[LIST_WAITERS].next;
        take_hit(batch, waiter);
    }
}
