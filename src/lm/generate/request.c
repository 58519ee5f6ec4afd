/* Choosing a request's next tokens, and reporting what is new. */
#include "lm/generate/request.h"

#include "base/memory.h"

#include <inttypes.h>
#include <string.h>

/* ---- Beginning and ending ---- */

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
    int64_t most = generation_rules_longest(rules, (size_t)given) - given;
    /* The first new token comes from the prompt's forward pass, and the last is never run. */
    if (!config->stray_window || most < 2 || given + most - 1 <= config->stray_window)
        return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%" PRId64 " tokens would pass config.json's sliding_window of %d, which "
                "transformers applies to a %s model only while it decodes; generate fewer, or "
                "remove that key",
                given + most, config->stray_window, config->family->model_type);
}

pli_status request_begin(request_job *request, const pli_model *model) {
    const generation_rules *rules = &request->rules;
    batch_job *job = &request->base;
    TRY(check_prompt(job->given, rules));
    TRY(check_window(&model->config, (int64_t)job->given, rules));
    int count = job->width > 1 ? rules->sequences : 1;
    request->outputs = mem_zeroed((size_t)count, sizeof *request->outputs);
    if (!request->outputs) return PLI_ERROR_MEMORY;
    while (request->output_count < count)
        TRY(continuation_start(&request->outputs[request->output_count++], rules, model->tokenizer,
                               job->rows->ids, job->given));
    if (rules->logprobs) request->logprobs.top_count = rules->top_logprobs;
    if (rules->prompt_logprobs && request->sequence == 0) {
        request->prompt_logprobs.top_count = rules->top_logprobs;
        job->unscored = job->given - 1;
    }
    job->finished = request->outputs->ended && !job->unscored;
    if (job->width > 1) request->search = beam_search_new(rules);
    return job->width > 1 && !request->search ? PLI_ERROR_MEMORY : PLI_OK;
}

void request_release(request_job *request) {
    beam_search_free(request->search);
    for (int i = 0; i < request->output_count; i++) continuation_free(&request->outputs[i]);
    mem_free(request->outputs);
    logprob_list_free(&request->logprobs);
    logprob_list_free(&request->prompt_logprobs);
    arena_free(&request->memory);
}

/* ---- Choosing tokens ---- */

static pli_status score_prompt_token(request_job *request, token_sampler *sampler, float *logits) {
    batch_job *job = &request->base;
    size_t position = job->given - job->unscored;
    TRY(token_sampler_normalize(sampler, logits, position));
    TRY(logprob_list_add(&request->prompt_logprobs, logits, sampler->vocabulary,
                         job->rows->ids[position]));
    job->unscored--;
    return PLI_OK;
}

static pli_status apply_mask(const request_job *request, token_sampler *sampler, float *logits) {
    const batch_job *job = &request->base;
    const pli_mask_query query = {.request = job->index,
                                  .sequence = request->sequence,
                                  .ids = job->rows->ids + job->given,
                                  .count = job->rows->count - job->given,
                                  .vocabulary = sampler->vocabulary,
                                  .mask = sampler->mask};
    token_sampler_reset_mask(sampler);
    TRY(request->rules.token_mask(request->rules.token_mask_context, &query));
    token_sampler_apply_mask(sampler, logits);
    return PLI_OK;
}

static pli_status choose(const request_job *request, token_sampler *sampler, float *logits,
                         bool masked, int32_t *id) {
    const generation_rules *rules = &request->rules;
    const pli_tokens *row = request->base.rows;
    size_t given = request->base.given;
    token_sampler_penalize(sampler, logits, &rules->penalties, row, given);
    token_bans_apply(&rules->bans, logits, sampler->vocabulary, row, given);
    if (masked) TRY(apply_mask(request, sampler, logits));
    double draw = token_sampler_draw(request->seed, row->count - given);
    if (pli_sample_row(logits, sampler->vocabulary, &rules->sampling, draw, sampler->scratch, id) ==
        PLI_OK)
        return PLI_OK;
    return token_sampler_has_no_choice(sampler, logits) ? token_bans_fail(row->count)
                                                        : token_sampler_fail(row->count);
}

pli_status request_guess(const request_job *request, token_sampler *sampler, float *logits,
                         int32_t *id) {
    return choose(request, sampler, logits, false, id);
}

static pli_status add_token(request_job *request, token_sampler *sampler, float *logits) {
    pli_tokens *row = request->base.rows;
    if (request->rules.logprobs) {
        memcpy(sampler->logprobs, logits, (size_t)sampler->vocabulary * sizeof *logits);
        TRY(token_sampler_normalize(sampler, sampler->logprobs, row->count));
    }
    int32_t id;
    TRY(choose(request, sampler, logits, request->rules.token_mask != NULL, &id));
    if (request->rules.logprobs)
        TRY(logprob_list_add(&request->logprobs, sampler->logprobs, sampler->vocabulary, id));
    TRY(pli_tokens_append(row, &id, 1));
    return continuation_extend(request->outputs, &id, 1);
}

static pli_status advance_search(request_job *request, scheduler *batch, token_sampler *sampler,
                                 float *logits) {
    batch_job *job = &request->base;
    TRY(beam_search_step(request->search, batch, job, sampler, logits));
    for (int i = 0; job->finished && i < request->output_count; i++)
        TRY(continuation_extend(&request->outputs[i], job->rows[i].ids + job->given,
                                job->rows[i].count - job->given));
    return PLI_OK;
}

pli_status request_advance(request_job *request, scheduler *batch, token_sampler *sampler,
                           float *logits, size_t count) {
    if (request->search) return advance_search(request, batch, sampler, logits);
    batch_job *job = &request->base;
    for (size_t i = 0; i < count && !job->finished; i++, logits += sampler->vocabulary) {
        /* The logits after a draft token count only if that is the token that was chosen. */
        if (job->draft_count && job->rows->ids[job->rows->count - 1] != job->draft[i]) break;
        TRY((job->unscored ? score_prompt_token : add_token)(request, sampler, logits));
        job->finished = request->outputs->ended && !job->unscored;
    }
    return PLI_OK;
}

/* ---- Reporting ---- */

static void describe_output(const request_job *request, pli_generation *result) {
    const batch_job *job = &request->base;
    const continuation *output = &request->outputs[request->reported_outputs];
    bool sampled = request->rules.sampling.temperature > 0;
    *result = (pli_generation){
        .index = job->index,
        .ids = job->rows[output->count ? request->reported_outputs : 0].ids + job->given,
        .count = output->count,
        .text = output->detokenizer ? text_string(&output->text) : NULL,
        .text_length = output->text.length,
        .stop = output->stop,
        .sequence = request->sequence + request->reported_outputs,
        .sequences = request->rules.sequences,
        .sampled = sampled,
        .seed = sampled ? request->seed : 0,
        .logprobs = logprob_list_view(&request->logprobs, 0, output->count),
        .prompt_logprobs = logprob_list_view(&request->prompt_logprobs, 0, job->given),
        .cached_tokens = (int64_t)job->reused,
    };
}

void request_report(request_job *request, pli_request_update *update, pli_generation *result) {
    const batch_job *job = &request->base;
    const continuation *output = &request->outputs[request->reported_outputs];
    size_t known = request->reported_tokens;
    bool failed = job->failure.status != PLI_OK;
    describe_output(request, result);
    *update = (pli_request_update){
        .request = job->index,
        .ids = result->ids + known,
        .count = result->count - known,
        .text = result->text ? result->text + request->reported_bytes : NULL,
        .text_length = output->clear - request->reported_bytes,
        .result = job->finished && !failed ? result : NULL,
        .error = failed ? job->failure.message : NULL,
        .status = job->failure.status,
        .sequence = result->sequence,
        .logprobs = logprob_list_view(&request->logprobs, known, result->count),
        .prompt_logprobs = known || job->unscored ? (pli_logprobs){0} : result->prompt_logprobs,
    };
    request->reported_outputs += job->finished;
    request->reported_tokens = job->finished ? 0 : output->count;
    request->reported_bytes = job->finished ? 0 : output->clear;
}

bool request_has_news(const request_job *request) {
    return request->base.finished || request->outputs->count > request->reported_tokens;
}

bool request_is_drained(const request_job *request) {
    return request->base.failure.status != PLI_OK ||
           request->reported_outputs == request->output_count;
}
