/* Choosing donors and forking their rows. Sharing only saves time, so nothing here fails: a job
 * that cannot take a prefix computes it. */
#include "lm/prefixes.h"

/* Fewer tokens are not worth the step that a job may have to wait for them. */
enum { LEAST_SHARED = 8 };

/* The tokens of a job's first row that will not change, and that it has run or is about to. */
static size_t settled_tokens(const batch_job *job) {
    return job->width == 1 && job->cached > job->given ? job->cached : job->given;
}

static bool can_rewind(const scheduler *batch, const batch_job *donor, size_t length) {
    return pli_kv_cache_rewind_limit(batch->model->cache, donor->first_row) <= (int64_t)length;
}

/* A prompt's last token is always run, for its logits. */
static void consider(const scheduler *batch, batch_job *job, batch_job *donor) {
    size_t most = settled_tokens(donor) < job->given ? settled_tokens(donor) : job->given - 1;
    size_t common = 0;
    while (common < most && donor->rows->ids[common] == job->rows->ids[common]) common++;
    if (common <= job->shared || !can_rewind(batch, donor, common)) return;
    job->donor = donor;
    job->shared = common;
}

void prefix_find(scheduler *batch, batch_job *job) {
    job->donor = NULL;
    job->shared = job->cached + LEAST_SHARED - 1;
    if (batch->kind->scoring) return;
    consider(batch, job, &batch->departed);
    for (batch_job *older = batch->oldest; older != job; older = older->next)
        if (older->first_row != NO_ROW) consider(batch, job, older);
    prefix_collect(batch, job);
}

void prefix_collect(scheduler *batch, batch_job *job) {
    pli_kv_cache *cache = batch->model->cache;
    const batch_job *donor = job->donor;
    if (!donor || donor->cached < job->shared) return;
    job->donor = NULL;
    if (!can_rewind(batch, donor, job->shared) ||
        pli_kv_cache_fork(cache, donor->first_row, job->first_row) != PLI_OK)
        return;
    pli_kv_cache_rewind(cache, job->first_row, (int64_t)job->shared);
    batch->shared_tokens += (int64_t)(job->shared - job->cached);
    job->cached = job->shared;
}

void prefix_keep(scheduler *batch, const batch_job *job) {
    batch_job *departed = &batch->departed;
    size_t count = job->cached < settled_tokens(job) ? job->cached : settled_tokens(job);
    if (batch->kind->scoring || count < LEAST_SHARED) return;
    departed->rows->count = 0;
    bool kept =
        pli_tokens_append(departed->rows, job->rows->ids, count) == PLI_OK &&
        pli_kv_cache_fork(batch->model->cache, job->first_row, departed->first_row) == PLI_OK;
    departed->given = departed->cached = kept ? count : 0;
}
