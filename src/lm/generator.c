/* The continuous batch: choosing each request's next token, and reporting what is new. */
#include "lm/generator.h"

#include "base/memory.h"
#include "base/options.h"
#include "lm/beams.h"
#include "lm/continuation.h"

#include <inttypes.h>

typedef struct {
    batch_job base;
    generation_rules rules;
    arena memory;
    uint64_t seed;
    beam_search *search; /* NULL for one beam */
    continuation output;
    size_t reported_tokens, reported_bytes;
} request_job;

/* ---- A request in the batch ---- */

static pli_status sample(token_sampler *sampler, request_job *request, float *logits) {
    const sampling_rules *rules = &request->rules.sampling;
    pli_tokens *row = request->base.rows;
    token_sampler_penalize(sampler, logits, rules->penalty, row->ids, row->count);
    double draw = token_sampler_draw(request->seed, request->output.count);
    int32_t id = token_sampler_choose(sampler, logits, rules, draw);
    return id < 0 ? token_sampler_fail(row->count) : pli_tokens_append(row, &id, 1);
}

static pli_status advance(scheduler *batch, batch_job *job, float *logits, size_t rows) {
    (void)rows;
    token_sampler *sampler = &((pli_generator *)batch)->sampler;
    request_job *request = (request_job *)job;
    TRY(request->search ? beam_search_step(request->search, batch, job, sampler, logits)
                        : sample(sampler, request, logits));
    if (request->search && !job->finished) return PLI_OK;
    size_t known = job->given + request->output.count;
    TRY(continuation_extend(&request->output, job->rows->ids + known, job->rows->count - known));
    job->finished = request->output.ended;
    return PLI_OK;
}

static void release(batch_job *job) {
    request_job *request = (request_job *)job;
    beam_search_free(request->search);
    continuation_free(&request->output);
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

static pli_status begin(pli_generator *generator, request_job *request) {
    const pli_model *model = generator->batch.model;
    batch_job *job = &request->base;
    TRY(check_prompt(job->given, &request->rules));
    TRY(continuation_start(&request->output, &request->rules, model->tokenizer, job->rows->ids,
                           job->given));
    job->finished = request->output.ended;
    if (job->width > 1) request->search = beam_search_new(&request->rules);
    if (job->width > 1 && !request->search) return PLI_ERROR_MEMORY;
    if (model->no_tokenizer.status == PLI_ERROR_UNSUPPORTED && !generator->warned_of_no_text)
        pli_report(PLI_LOG_WARNING, "results have ids but no text: %s",
                   model->no_tokenizer.message);
    generator->warned_of_no_text = true;
    return PLI_OK;
}

pli_status generator_add(pli_generator *generator, int64_t index, const int32_t *ids, size_t count,
                         const generation_rules *rules, arena *memory, uint64_t seed) {
    scheduler *batch = &generator->batch;
    batch_job *job = scheduler_new_job(batch, sizeof(request_job), rules->beams, ids, count);
    if (!job) return pli_last_status();
    request_job *request = (request_job *)job;
    job->index = index;
    request->rules = *rules;
    request->seed = seed;
    pli_status status = begin(generator, request);
    if (status != PLI_OK) {
        scheduler_free_job(batch, job);
        return status;
    }
    if (memory) request->memory = *memory;
    scheduler_add(batch, job);
    return PLI_OK;
}

const pli_request_update *generator_update(pli_generator *generator, batch_job *job) {
    request_job *request = (request_job *)job;
    const continuation *output = &request->output;
    const int32_t *ids = job->rows->ids + job->given;
    const char *text = output->detokenizer ? text_string(&output->text) : NULL;
    bool failed = job->failure.status != PLI_OK;
    generator->result =
        (pli_generation){job->index, ids, output->count, text, output->text.length, output->stop};
    generator->update = (pli_request_update){
        .request = job->index,
        .ids = ids + request->reported_tokens,
        .count = output->count - request->reported_tokens,
        .text = text ? text + request->reported_bytes : NULL,
        .text_length = output->clear - request->reported_bytes,
        .result = job->finished && !failed ? &generator->result : NULL,
        .error = failed ? job->failure.message : NULL,
        .status = job->failure.status,
    };
    request->reported_tokens = output->count;
    request->reported_bytes = output->clear;
    return &generator->update;
}

/* ---- The generator ---- */

pli_generator *generator_new(pli_model *model, batch_limits limits) {
    static const job_kind generating = {.advance = advance, .release = release};
    pli_generator *generator = mem_zeroed(1, sizeof *generator);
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

/* Frees the request whose last update the caller has had. */
static pli_status enter(pli_generator *generator) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
    if (generator->delivered) scheduler_remove(&generator->batch, generator->delivered);
    generator->delivered = NULL;
    return PLI_OK;
}

/* It leaves the latest update alone, so that its tokens can be the next prompt. */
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
        status = generator_add(generator, generator->submitted, ids, count, &rules, &memory,
                               chosen.seed);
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
    return scheduler_step(&generator->batch);
}

pli_status pli_generator_cancel(pli_generator *generator, int64_t request) {
    TRY(enter(generator));
    batch_job *job = generator->batch.oldest;
    while (job && job->index != request) job = job->next;
    if (!job)
        return FAIL(PLI_ERROR_ARGUMENT, "request %" PRId64 " %s", request,
                    request >= 0 && request < generator->submitted ? "has already ended"
                                                                   : "was never submitted");
    scheduler_remove(&generator->batch, job);
    return PLI_OK;
}

const pli_request_update *pli_generator_next_update(pli_generator *generator) {
    if (enter(generator) != PLI_OK) return NULL;
    for (batch_job *job = generator->batch.oldest; job; job = job->next) {
        const request_job *request = (const request_job *)job;
        if (job->finished) generator->delivered = job;
        if (job->finished || request->output.count > request->reported_tokens)
            return generator_update(generator, job);
    }
    return NULL;
}

pli_status pli_generator_get_info(const pli_generator *generator, pli_generator_info *info) {
    if (!generator) return FAIL(PLI_ERROR_ARGUMENT, "the generator is NULL");
    const scheduler *batch = &generator->batch;
    pli_generator_info ours = {.running = batch->running,
                               .waiting = batch->waiting,
                               .shared_tokens = batch->shared_tokens,
                               .prefill_tokens = batch->throughput.prefill_tokens,
                               .decode_tokens = batch->throughput.decode_tokens,
                               .prefill_seconds = batch->throughput.prefill_seconds,
                               .decode_seconds = batch->throughput.decode_seconds};
    return options_write(info, &ours, sizeof ours, "pli_generator_info");
}
