/* Admission, eviction and preemption. */
#include "lm/generate/admission.h"

#include "base/memory.h"
#include "base/scalar.h"
#include "lm/generate/prefix_cache.h"

#include <inttypes.h>

#define DEFAULT_PREFIX_BYTES (INT64_C(1) << 30)
#define NO_LIMIT (INT64_MAX / 4)

/* ---- What a job may need ---- */

/* The most bytes of rows of this length that share nothing. Speculation takes one snapshot. */
static int64_t most_bytes(const scheduler *batch, int rows, int64_t length) {
    int64_t bytes = 0, chunk = int_max(batch->limits.chunk, 1 + PLI_MAX_DRAFT_TOKENS);
    pli_kv_sizes sizes = {sizeof sizes, rows, length, chunk, PREFIX_SNAPSHOTS + 1};
    if (length > 0) pli_kv_cache_estimate(batch->rows.cache, &sizes, &bytes);
    return bytes;
}

static int64_t longest_that_fits(const scheduler *batch) {
    int64_t low = 0, high = batch->limits.context;
    while (low < high) {
        int64_t middle = high - (high - low) / 2;
        if (most_bytes(batch, 1, middle) <= batch->memory.cap)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* What the rows may hold before prefixes are evicted. */
static int64_t soft_limit(const memory_limits *memory) {
    return int_min(memory->cap ? memory->cap : NO_LIMIT, memory->peak + memory->prefix_bytes);
}

/* With no limit to grow towards, the cache's storage follows its rows closely. The soft limit rises
 * with each new peak, and without slack each rise would copy all of the storage. */
static pli_status announce_budget(scheduler *batch) {
    const memory_limits *memory = &batch->memory;
    int64_t soft = soft_limit(memory);
    int64_t budget = memory->cap ? memory->cap : memory->prefix_bytes ? soft + soft / 8 : 0;
    return pli_kv_cache_set_budget(batch->rows.cache, budget);
}

pli_status admission_set_limits(scheduler *batch, const pli_generator_options *options) {
    const pli_optional_int *prefix = &options->prefix_cache_bytes;
    if (options->cache_bytes < 0 || (prefix->set && prefix->value < 0))
        return FAIL(PLI_ERROR_ARGUMENT, "cache_bytes and prefix_cache_bytes must be 0 or more");
    memory_limits *memory = &batch->memory;
    memory->cap = int_min(options->cache_bytes, NO_LIMIT);
    memory->prefix_bytes = prefix->set   ? int_min(prefix->value, NO_LIMIT)
                           : memory->cap ? memory->cap
                                         : DEFAULT_PREFIX_BYTES;
    int64_t fitting = memory->cap ? longest_that_fits(batch) : batch->limits.context;
    int64_t wanted = int_max(options->context, 1);
    if (fitting < wanted)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "a cache of %" PRId64 " bytes is too small: a context of %" PRId64
                    " needs %" PRId64,
                    memory->cap, wanted, most_bytes(batch, 1, wanted));
    batch->limits.context = fitting;
    return announce_budget(batch);
}

pli_status admission_check(const scheduler *batch, const batch_job *job, int64_t length) {
    int64_t bytes = batch->memory.cap ? most_bytes(batch, job->width, length) : 0;
    if (bytes <= batch->memory.cap) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%d beams of %" PRId64 " tokens may need %" PRId64
                " bytes, and the cache is limited to %" PRId64,
                job->width, length, bytes, batch->memory.cap);
}

/* ---- What the jobs have ---- */

static pli_status list_rows(row_list *list, const batch_job *job, size_t tokens) {
    size_t needed = list->count + (size_t)job->active;
    if (!mem_reserve(&list->rows, &list->row_capacity, needed, sizeof *list->rows) ||
        !mem_reserve(&list->tokens, &list->token_capacity, needed, sizeof *list->tokens))
        return PLI_ERROR_MEMORY;
    for (int i = 0; i < job->active; i++, list->count++) {
        list->rows[list->count] = job->cache_rows[i];
        list->tokens[list->count] = (int64_t)tokens;
    }
    return PLI_OK;
}

static pli_status measure_listed(scheduler *batch, int64_t *held, int64_t *added) {
    const row_list *list = &batch->measured;
    pli_kv_call call = {sizeof call, (int)list->count, list->rows, list->tokens, 0};
    return pli_kv_cache_measure(batch->rows.cache, &call, held, added);
}

/* The bytes that the running jobs hold, and that one more token for each would add. */
static pli_status measure_running(scheduler *batch, int64_t *held, int64_t *added) {
    batch->measured.count = 0;
    for (const batch_job *job = NULL; (job = scheduler_next_running(batch, job));)
        TRY(list_rows(&batch->measured, job, 1));
    return measure_listed(batch, held, added);
}

/* ---- Admitting ---- */

/* What a job adds from `length` on, until it has a page of new tokens. That margin keeps it from
 * being preempted at once. */
static int64_t growth_from(const scheduler *batch, const batch_job *job, size_t length) {
    int64_t end = int_min((int64_t)job->rows->count + PLI_KV_PAGE_TOKENS, batch->limits.context);
    return most_bytes(batch, job->width, end) - most_bytes(batch, job->width, (int64_t)length);
}

static pli_status count_committed(scheduler *batch, int64_t *bytes) {
    int64_t added;
    TRY(measure_running(batch, bytes, &added));
    *bytes += added;
    for (const batch_job *job = NULL; (job = scheduler_next_running(batch, job));)
        *bytes += growth_from(batch, job, job->source ? job->hit_tokens : job->cached);
    return PLI_OK;
}

/* Undoes the start of a job that has not run since. */
static void send_back(scheduler *batch, batch_job *job) {
    if (!job->requeued) {
        batch->counters.shared_tokens -= (int64_t)job->reused;
        job->reused = 0;
    }
    scheduler_suspend(batch, job);
}

pli_status admission_admit(scheduler *batch) {
    int64_t cap = batch->memory.cap, committed = cap; /* an upper bound, until it is counted */
    while (batch->waiting.first && scheduler_running(batch) < batch->limits.batch_size) {
        batch_job *job = batch->waiting.first;
        TRY(row_pool_take(&batch->rows, job->cache_rows, job->active));
        job_list_add(&batch->prefilling, job);
        prefix_cache_lookup(batch, job);
        /* What it shares is known only once it has started. Counting takes time in proportion to
         * all the running jobs, so it is done only if the job would not fit with nothing shared. */
        pli_status status = PLI_OK;
        if (cap) committed += growth_from(batch, job, 0);
        if (committed > cap) status = count_committed(batch, &committed);
        if (status != PLI_OK || (committed > cap && scheduler_running(batch) > 1)) {
            send_back(batch, job);
            return status;
        }
        if (!job->requeued) batch->counters.prompt_tokens += (int64_t)job->given;
    }
    return PLI_OK;
}

/* ---- Making room ---- */

/* What the planned step adds, and what all rows hold with that. */
static pli_status measure_step(scheduler *batch, int64_t *added, int64_t *total) {
    batch->measured.count = 0;
    for (size_t i = 0; i < batch->planned_count; i++) {
        const batch_job *job = batch->planned[i];
        TRY(list_rows(&batch->measured, job, job->step_tokens + job->draft_count));
    }
    pli_kv_cache_info cache = {.size = sizeof cache};
    TRY(pli_kv_cache_get_info(batch->rows.cache, &cache));
    TRY(measure_listed(batch, NULL, added));
    *total = cache.live_bytes + *added;
    return PLI_OK;
}

pli_status admission_make_room(scheduler *batch, bool *preempted) {
    memory_limits *memory = &batch->memory;
    *preempted = false;
    if (batch->kind->scoring) return PLI_OK;
    int64_t added, total, held;
    TRY(measure_step(batch, &added, &total));
    if (total <= soft_limit(memory)) return PLI_OK;
    TRY(measure_running(batch, &held, NULL));
    memory->peak = int_max(memory->peak, held + added);
    TRY(announce_budget(batch));
    for (;;) {
        bool is_over_cap = memory->cap && total > memory->cap;
        if (total <= soft_limit(memory) || batch->retained.count <= (is_over_cap ? 0 : 1)) {
            *preempted = is_over_cap && scheduler_running(batch) > 1;
            break;
        }
        prefix_cache_evict_page(batch);
        TRY(measure_step(batch, &added, &total));
    }
    if (*preempted) scheduler_requeue(batch, scheduler_youngest(batch));
    batch->counters.preemptions += *preempted;
    return PLI_OK;
}
