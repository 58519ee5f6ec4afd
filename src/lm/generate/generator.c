/* The continuous batch: choosing each request's next token, and reporting what is new. */
#include "lm/generate/generator.h"

#include "base/memory.h"
#include "base/options.h"
#include "lm/generate/beams.h"
#include "lm/generate/continuation.h"

#include <inttypes.h>
#include <search.h>

typedef struct {
    batch_job base;
    generation_rules rules;
    arena memory; /* holds the rules; only the request's last job has it */
    uint64_t seed;
    int sequence;        /* the index of its first output among the request's sequences */
    beam_search *search; /* NULL for one beam */
    continuation *outputs;
    int output_count, reported_outputs;
    size_t reported_tokens, reported_bytes; /* of the next output */
    bool listed;                            /* whether it is in the generator's `requests` */
} request_job;

/* ---- A request in the batch ---- */

static pli_status sample(token_sampler *sampler, request_job *request, float *logits) {
    const generation_rules *rules = &request->rules;
    pli_tokens *row = request->base.rows;
    token_sampler_penalize(sampler, logits, rules->repetition_penalty, row->ids, row->count);
    token_bans_apply(&rules->bans, logits, sampler->vocabulary, row, request->base.given);
    double draw = token_sampler_draw(request->seed, request->outputs->count);
    int32_t id;
    pli_status status =
        pli_sample_row(logits, sampler->vocabulary, &rules->sampling, draw, sampler->scratch, &id);
    if (status == PLI_OK) return pli_tokens_append(row, &id, 1);
    return token_sampler_has_no_choice(sampler, logits) ? token_bans_fail(row->count)
                                                        : token_sampler_fail(row->count);
}

static pli_status advance(scheduler *batch, batch_job *job, float *logits, size_t rows) {
    (void)rows;
    token_sampler *sampler = &((pli_generator *)batch)->sampler;
    request_job *request = (request_job *)job;
    TRY(request->search ? beam_search_step(request->search, batch, job, sampler, logits)
                        : sample(sampler, request, logits));
    if (request->search && !job->finished) return PLI_OK;
    for (int i = 0; i < request->output_count; i++) {
        const pli_tokens *row = &job->rows[i];
        size_t known = job->given + request->outputs[i].count;
        TRY(continuation_extend(&request->outputs[i], row->ids + known, row->count - known));
    }
    job->finished = request->outputs->ended;
    return PLI_OK;
}

static int compare_indices(const void *left, const void *right) {
    const batch_job *a = left, *b = right;
    return (a->index > b->index) - (a->index < b->index);
}

static void release(scheduler *batch, batch_job *job) {
    request_job *request = (request_job *)job;
    if (request->listed) tdelete(job, &((pli_generator *)batch)->requests, compare_indices);
    beam_search_free(request->search);
    for (int i = 0; i < request->output_count; i++) continuation_free(&request->outputs[i]);
    mem_free(request->outputs);
    arena_free(&request->memory);
}

static pli_status check_prompt(size_t count, const generation_rules *rules) {
    if (count == 0) return FAIL(PLI_ERROR_ARGUMENT, "the prompt is empty: it has no tokens");
    if (!rules->max_includes_prompt || (int64_t)count < rules->max_tokens) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the prompt has %zu tokens, and the model's max_length is %" PRId64
                "; set the most tokens to generate",
                count, rules->max_tokens);
}

static pli_status check_window(const model_config *config, int64_t given,
                               const generation_rules *rules) {
    int64_t most = rules->max_tokens - (rules->max_includes_prompt ? given : 0);
    if (most > rules->context - given) most = rules->context - given;
    /* The first new token comes from the prompt's forward pass, and the last is never run. */
    if (!config->stray_window || most < 2 || given + most - 1 <= config->stray_window)
        return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%" PRId64 " tokens would pass config.json's sliding_window of %d, which "
                "transformers applies to a %s model only while it decodes; generate fewer, or "
                "remove that key",
                given + most, config->stray_window, config->family->model_type);
}

static pli_status begin(pli_generator *generator, request_job *request) {
    const pli_model *model = generator->batch.model;
    batch_job *job = &request->base;
    TRY(check_prompt(job->given, &request->rules));
    TRY(check_window(&model->config, (int64_t)job->given, &request->rules));
    int count = job->width > 1 ? request->rules.sequences : 1;
    request->outputs = mem_zeroed((size_t)count, sizeof *request->outputs);
    if (!request->outputs) return PLI_ERROR_MEMORY;
    while (request->output_count < count)
        TRY(continuation_start(&request->outputs[request->output_count++], &request->rules,
                               model->tokenizer, job->rows->ids, job->given));
    job->finished = request->outputs->ended;
    if (job->width > 1) request->search = beam_search_new(&request->rules);
    if (job->width > 1 && !request->search) return PLI_ERROR_MEMORY;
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

bool generator_job_is_drained(const batch_job *job) {
    const request_job *request = (const request_job *)job;
    return job->failure.status != PLI_OK || request->reported_outputs == request->output_count;
}

const pli_request_update *generator_update(pli_generator *generator, batch_job *job) {
    request_job *request = (request_job *)job;
    const continuation *output = &request->outputs[request->reported_outputs];
    const int32_t *ids = job->rows[output->count ? request->reported_outputs : 0].ids + job->given;
    const char *text = output->detokenizer ? text_string(&output->text) : NULL;
    bool failed = job->failure.status != PLI_OK, sampled = request->rules.sampling.temperature > 0;
    int sequence = request->sequence + request->reported_outputs;
    generator->result = (pli_generation){.index = job->index,
                                         .ids = ids,
                                         .count = output->count,
                                         .text = text,
                                         .text_length = output->text.length,
                                         .stop = output->stop,
                                         .sequence = sequence,
                                         .sequences = request->rules.sequences,
                                         .sampled = sampled,
                                         .seed = sampled ? request->seed : 0};
    generator->update = (pli_request_update){
        .request = job->index,
        .ids = ids + request->reported_tokens,
        .count = output->count - request->reported_tokens,
        .text = text ? text + request->reported_bytes : NULL,
        .text_length = output->clear - request->reported_bytes,
        .result = job->finished && !failed ? &generator->result : NULL,
        .error = failed ? job->failure.message : NULL,
        .status = job->failure.status,
        .sequence = sequence,
    };
    request->reported_outputs += job->finished;
    request->reported_tokens = job->finished ? 0 : output->count;
    request->reported_bytes = job->finished ? 0 : output->clear;
    return &generator->update;
}

/* ---- The generator ---- */

pli_generator *generator_new(pli_model *model, batch_limits limits) {
    static const job_kind generating = {.advance = advance, .release = release};
    pli_generator *generator = mem_zeroed(1, sizeof *generator);
    if (generator) generator->updated.kind = LIST_UPDATED;
    if (generator && scheduler_start(&generator->batch, model, limits, &generating) == PLI_OK &&
        token_sampler_init(&generator->sampler, model->config.vocabulary, &generator->memory) ==
            PLI_OK)
        return generator;
    pli_generator_free(generator);
    return NULL;
}

static pli_status read_limits(const pli_model *model, const pli_generator_options *given,
                              batch_limits *limits) {
    pli_generator_options options;
    TRY(model_check_idle(model, "pli_generator_new"));
    TRY(options_read(&options, sizeof options, given, "pli_generator_options"));
    *limits = (batch_limits){options.batch_size, options.chunk, options.context, false};
    return batch_limits_resolve(limits, model);
}

pli_generator *pli_generator_new(pli_model *model, const pli_generator_options *options) {
    batch_limits limits;
    return read_limits(model, options, &limits) == PLI_OK ? generator_new(model, limits) : NULL;
}

void pli_generator_free(pli_generator *generator) {
    if (!generator) return;
    scheduler_end(&generator->batch);
    arena_free(&generator->memory);
    mem_free(generator);
}

/* The last job of a request, or NULL. */
static batch_job *find_request(pli_generator *generator, int64_t index) {
    batch_job **found = tfind(&(batch_job){.index = index}, &generator->requests, compare_indices);
    return found ? *found : NULL;
}

/* Frees the job whose last update the caller has had. A failure ends its whole request. */
static pli_status enter(pli_generator *generator) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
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
    if (!generator || (count > 0 && !ids))
        return FAIL(PLI_ERROR_ARGUMENT, "the %s is NULL", generator ? "prompt" : "generator");
    pli_request_options chosen;
    TRY(options_read(&chosen, sizeof chosen, options, "pli_request_options"));
    const scheduler *batch = &generator->batch;
    generation_rules rules;
    arena memory = {0};
    pli_status status =
        generation_rules_read(&rules, batch->model, &chosen, batch->limits.context, &memory);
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

static int compare_arrivals(const void *left, const void *right) {
    const batch_job *a = *(batch_job *const *)left, *b = *(batch_job *const *)right;
    return (a->arrival > b->arrival) - (a->arrival < b->arrival);
}

pli_status pli_generator_step(pli_generator *generator) {
    TRY(enter(generator));
    scheduler *batch = &generator->batch;
    TRY(scheduler_step(batch));
    /* In order of arrival, each job is appended to the list with no search. */
    if (batch->part_count > 0)
        qsort(batch->owners, batch->part_count, sizeof(batch_job *), compare_arrivals);
    for (size_t i = 0; i < batch->part_count; i++)
        if (!earlier_sibling(batch->owners[i])) job_list_add(&generator->updated, batch->owners[i]);
    return PLI_OK;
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
        const request_job *request = (const request_job *)job;
        if (!job->finished && request->outputs->count == request->reported_tokens) continue;
        const pli_request_update *update = generator_update(generator, job);
        if (generator_job_is_drained(job)) generator->delivered = job;
        return update;
    }
    return NULL;
}

pli_status pli_generator_get_info(const pli_generator *generator, pli_generator_info *info) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
    const scheduler *batch = &generator->batch;
    pli_generator_info ours = {.running = scheduler_running(batch),
                               .waiting = batch->waiting.count,
                               .shared_tokens = batch->shared_tokens,
                               .prefill_tokens = batch->throughput.prefill_tokens,
                               .decode_tokens = batch->throughput.decode_tokens,
                               .prefill_seconds = batch->throughput.prefill_seconds,
                               .decode_seconds = batch->throughput.decode_seconds};
    return options_write(info, &ours, sizeof ours, "pli_generator_info");
}
