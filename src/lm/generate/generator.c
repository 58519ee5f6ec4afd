/* The continuous batch: taking requests, and giving their updates in order. */
#include "lm/generate/generator.h"

#include "base/memory.h"
#include "base/options.h"
#include "lm/generate/admission.h"
#include "lm/load/served_adapter.h"

#include <inttypes.h>
#include <search.h>

/* ---- A request in the batch ---- */

static pli_status advance(scheduler *batch, batch_job *job, float *logits, size_t count) {
    pli_generator *generator = (pli_generator *)batch;
    return request_advance((request_job *)job, batch, &generator->sampler, logits, count);
}

static pli_status propose(scheduler *batch) {
    pli_generator *generator = (pli_generator *)batch;
    return speculator_propose(&generator->speculator, batch, &generator->sampler);
}

static void stop(scheduler *batch, batch_job *job) {
    draft_model_forget(&((pli_generator *)batch)->speculator.draft,
                       &((request_job *)job)->drafting);
}

static int compare_indices(const void *left, const void *right) {
    const batch_job *a = left, *b = right;
    return (a->index > b->index) - (a->index < b->index);
}

static void release(scheduler *batch, batch_job *job) {
    request_job *request = (request_job *)job;
    if (request->listed) tdelete(job, &((pli_generator *)batch)->requests, compare_indices);
    request_release(request);
}

static pli_status begin(pli_generator *generator, request_job *request) {
    batch_job *job = &request->base;
    job->adapter = request->rules.adapter;
    job->salt = request->rules.salt;
    const pli_model *model = served_model(generator->batch.model, job->adapter);
    TRY(request_begin(request, model));
    TRY(admission_check(&generator->batch, job,
                        generation_rules_longest(&request->rules, job->given)));
    if (model->no_tokenizer.status == PLI_ERROR_UNSUPPORTED && !generator->warned_of_no_text)
        pli_report(PLI_LOG_WARNING, "results have ids but no text: %s",
                   model->no_tokenizer.message);
    generator->warned_of_no_text = true;
    if (job->more_follow) return PLI_OK;
    request->listed = tsearch(job, &generator->requests, compare_indices) != NULL;
    return request->listed ? PLI_OK : mem_fail(sizeof *job);
}

static batch_job *earlier_sibling(const batch_job *job) {
    batch_job *previous = job->links[LIST_ALL].previous;
    return previous && previous->more_follow ? previous : NULL;
}

/* Removes a job, and the earlier jobs of the same request. */
static void remove_up_to(pli_generator *generator, batch_job *job) {
    for (batch_job *earlier; (earlier = earlier_sibling(job));)
        scheduler_remove(&generator->batch, earlier);
    scheduler_remove(&generator->batch, job);
}

pli_status generator_add(pli_generator *generator, int64_t index, const int32_t *ids, size_t count,
                         const generation_rules *rules, arena *memory, uint64_t seed) {
    scheduler *batch = &generator->batch;
    int jobs = rules->beams > 1 ? 1 : rules->sequences;
    for (int i = 0; i < jobs; i++) {
        batch_job *job = scheduler_new_job(batch, sizeof(request_job), rules->beams, ids, count);
        request_job *request = (request_job *)job;
        if (job) {
            job->index = index;
            job->more_follow = i + 1 < jobs;
            request->rules = *rules;
            request->seed = seed + (uint64_t)i;
            request->sequence = i;
        }
        pli_status status = job ? begin(generator, request) : pli_last_status();
        if (status != PLI_OK || !job) {
            if (job) scheduler_free_job(batch, job);
            if (i > 0) remove_up_to(generator, batch->all.last);
            return status;
        }
        if (memory && !job->more_follow) request->memory = *memory;
        scheduler_add(batch, job);
        if (job->finished && i == 0) job_list_add(&generator->updated, job);
    }
    return PLI_OK;
}

/* ---- The generator ---- */

static pli_status start(pli_generator *generator, pli_model *model, batch_limits limits,
                        const pli_generator_options *options) {
    static const job_kind generating = {
        .advance = advance, .release = release, .propose = propose, .stop = stop};
    generator->updated.kind = LIST_UPDATED;
    TRY(scheduler_start(&generator->batch, model, limits, &generating));
    TRY(admission_set_limits(&generator->batch, options));
    TRY(speculator_start(&generator->speculator, &generator->batch, options));
    return token_sampler_init(&generator->sampler, model->config.vocabulary, &generator->memory);
}

pli_generator *generator_new(pli_model *model, batch_limits limits,
                             const pli_generator_options *options) {
    pli_generator *generator = mem_zeroed(1, sizeof *generator);
    if (!generator || start(generator, model, limits, options) == PLI_OK) return generator;
    pli_generator_free(generator);
    return NULL;
}

pli_generator *pli_generator_new(pli_model *model, const pli_generator_options *options) {
    pli_generator_options chosen;
    if (model_check_idle(model, "pli_generator_new") != PLI_OK ||
        options_read(&chosen, sizeof chosen, options, "pli_generator_options") != PLI_OK)
        return NULL;
    batch_limits limits = {chosen.batch_size, chosen.chunk, chosen.context, false};
    return batch_limits_resolve(&limits, model) == PLI_OK ? generator_new(model, limits, &chosen)
                                                          : NULL;
}

void pli_generator_free(pli_generator *generator) {
    if (!generator) return;
    scheduler_end(&generator->batch);
    speculator_end(&generator->speculator);
    for (int i = 0; i < generator->adapters.count; i++)
        served_adapter_free(generator->adapters.items[i]);
    arena_free(&generator->memory);
    mem_free(generator);
}

/* The last job of a request, or NULL. */
static batch_job *find_request(pli_generator *generator, int64_t index) {
    batch_job **found = tfind(&(batch_job){.index = index}, &generator->requests, compare_indices);
    return found ? *found : NULL;
}

static pli_status check_usable(const pli_generator *generator) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
    if (!generator->stepping) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "a token mask cannot use the generator that calls it");
}

const pli_adapter *pli_generator_load_adapter(pli_generator *generator, const char *folder) {
    if (check_usable(generator) != PLI_OK) return NULL;
    if (!folder) pli_fail(PLI_ERROR_ARGUMENT, "pli_generator_load_adapter: the folder is NULL");
    pli_adapter *adapter = folder ? served_adapter_load(generator->batch.model, folder) : NULL;
    if (!adapter) return NULL;
    adapter->number = generator->adapters.count + 1;
    if (VEC_PUSH(&generator->memory, &generator->adapters, adapter)) return adapter;
    served_adapter_free(adapter);
    return NULL;
}

static pli_status read_rules(const pli_generator *generator, const pli_request_options *options,
                             generation_rules *rules, arena *memory) {
    bool is_known = !options->adapter;
    for (int i = 0; i < generator->adapters.count; i++)
        is_known |= options->adapter == generator->adapters.items[i];
    if (!is_known) return FAIL(PLI_ERROR_ARGUMENT, "the adapter is not one of this generator's");
    return generation_rules_read(rules, served_model(generator->batch.model, options->adapter),
                                 options, generator->batch.limits.context, memory);
}

/* Frees the job whose last update the caller has had. A failure ends its whole request. */
static pli_status enter(pli_generator *generator) {
    TRY(check_usable(generator));
    batch_job *job = generator->delivered;
    generator->delivered = NULL;
    if (!job) return PLI_OK;
    if (job->failure.status != PLI_OK) job = find_request(generator, job->index);
    if (job->more_follow) job_list_add(&generator->updated, job->links[LIST_ALL].next);
    remove_up_to(generator, job);
    return PLI_OK;
}

/* Submitting keeps the latest update valid, so that its tokens can be the next prompt. */
pli_status pli_generator_submit(pli_generator *generator, const int32_t *ids, size_t count,
                                const pli_request_options *options, int64_t *request) {
    TRY(check_usable(generator));
    if (count > 0 && !ids) return FAIL(PLI_ERROR_ARGUMENT, "the prompt is NULL");
    pli_request_options chosen;
    TRY(options_read(&chosen, sizeof chosen, options, "pli_request_options"));
    generation_rules rules;
    arena memory = {0};
    pli_status status = read_rules(generator, &chosen, &rules, &memory);
    if (status == PLI_OK)
        status =
            generator_add(generator, generator->submitted, ids, count, &rules, &memory, rules.seed);
    if (status != PLI_OK) {
        arena_free(&memory);
        return status;
    }
    if (request) *request = generator->submitted;
    generator->submitted++;
    return PLI_OK;
}

pli_status pli_generator_step(pli_generator *generator) {
    TRY(enter(generator));
    scheduler *batch = &generator->batch;
    generator->stepping = true;
    pli_status status = scheduler_step(batch);
    generator->stepping = false;
    /* In order of arrival, each job is appended to the list with no search. */
    if (batch->planned_count > 0)
        qsort(batch->planned, batch->planned_count, sizeof(batch_job *), job_compare_arrivals);
    for (size_t i = 0; i < batch->planned_count; i++)
        if (!earlier_sibling(batch->planned[i]))
            job_list_add(&generator->updated, batch->planned[i]);
    return status;
}

static size_t tokens_of(const batch_job *job) { return job->rows->count * (size_t)job->active; }

int64_t generator_costliest_request(const pli_generator *generator) {
    const scheduler *batch = &generator->batch;
    const batch_job *chosen = NULL;
    for (const batch_job *job = NULL; (job = scheduler_next_running(batch, job));)
        if (!chosen || tokens_of(job) >= tokens_of(chosen)) chosen = job;
    if (!chosen) chosen = batch->waiting.first;
    return chosen ? chosen->index : -1;
}

pli_status pli_generator_cancel(pli_generator *generator, int64_t request) {
    TRY(enter(generator));
    batch_job *job = find_request(generator, request);
    if (!job)
        return FAIL(PLI_ERROR_ARGUMENT, "request %" PRId64 " %s", request,
                    request >= 0 && request < generator->submitted ? "has already ended"
                                                                   : "was never submitted");
    remove_up_to(generator, job);
    return PLI_OK;
}

const pli_request_update *pli_generator_next_update(pli_generator *generator) {
    if (enter(generator) != PLI_OK) return NULL;
    for (batch_job *job; (job = generator->updated.first); job_unlink(job, LIST_UPDATED)) {
        request_job *request = (request_job *)job;
        if (!request_has_news(request)) continue;
        request_report(request, &generator->update, &generator->result);
        if (request_is_drained(request)) generator->delivered = job;
        return &generator->update;
    }
    return NULL;
}

pli_status pli_generator_get_info(const pli_generator *generator, pli_generator_info *info) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
    const scheduler *batch = &generator->batch;
    pli_kv_cache_info cache = {.size = sizeof cache};
    TRY(pli_kv_cache_get_info(batch->rows.cache, &cache));
    pli_generator_info ours = {.running = scheduler_running(batch),
                               .waiting = batch->waiting.count,
                               .shared_tokens = batch->counters.shared_tokens,
                               .prefill_tokens = batch->throughput.prefill_tokens,
                               .decode_tokens = batch->throughput.decode_tokens,
                               .prefill_seconds = batch->throughput.prefill_seconds,
                               .decode_seconds = batch->throughput.decode_seconds,
                               .draft_tokens = batch->throughput.draft_tokens,
                               .accepted_tokens = batch->throughput.accepted_tokens,
                               .context = batch->limits.context,
                               .prompt_tokens = batch->counters.prompt_tokens,
                               .generated_tokens = batch->counters.generated_tokens,
                               .cache_bytes = cache.live_bytes,
                               .cache_limit = batch->memory.cap,
                               .cached_prefixes = batch->retained.count,
                               .evictions = batch->counters.evictions,
                               .preemptions = batch->counters.preemptions};
    return options_write(info, &ours, sizeof ours, "pli_generator_info");
}
