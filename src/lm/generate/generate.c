/* Generating from records: each is a request, and all have the same rules. */
#include "base/options.h"
#include "lm/generate/generator.h"
#include "lm/generate/records.h"

typedef struct {
    pli_generate_options options;
    generation_rules rules;
    pli_generator *generator;
} generation;

static pli_status add(void *context, const pli_record *record) {
    generation *self = context;
    uint64_t seed = self->rules.seed + (uint64_t)record->index * (uint64_t)self->rules.sequences;
    return generator_add(self->generator, record->index, record->ids, record->prompt_count,
                         &self->rules, NULL, seed);
}

static pli_status deliver(void *context, batch_job *job) {
    generation *self = context;
    const pli_generate_options *options = &self->options;
    request_job *request = (request_job *)job;
    do {
        pli_request_update update;
        pli_generation result;
        request_report(request, &update, &result);
        if (options->on_text && update.text_length > 0)
            TRY(options->on_text(options->callback_context, job->index, update.text,
                                 update.text_length));
        if (!update.result || !options->on_result) continue;
        result.file = job->file, result.line = job->line;
        TRY(options->on_result(options->callback_context, &result));
    } while (job->finished && !request_is_drained(request));
    return PLI_OK;
}

static pli_status for_each_record(const pli_generate_options *options, pli_request_options *each) {
    TRY(options_read(each, sizeof *each, options->request, "pli_request_options"));
    if (each->adapter)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_generate: an adapter is only for its own generator");
    if (options->max_tokens.set) each->max_tokens = options->max_tokens;
    if (options->repetition_penalty.set) each->repetition_penalty = options->repetition_penalty;
    if (options->temperature.set) each->temperature = options->temperature;
    if (options->top_k.set) each->top_k = options->top_k;
    if (options->top_p.set) each->top_p = options->top_p;
    if (options->stops || options->stop_count) {
        each->stops = options->stops;
        each->stop_count = options->stop_count;
    }
    if (options->ignore_eos) each->ignore_eos = true;
    if (options->seed) each->seed = options->seed;
    if (options->beams) each->beams = options->beams;
    return PLI_OK;
}

static pli_status generate(generation *self, pli_model *model, pli_data *data, arena *memory,
                           pli_throughput *throughput) {
    batch_limits limits = {self->options.batch_size, self->options.chunk, self->options.context,
                           true};
    TRY(batch_limits_resolve(&limits, model));
    pli_request_options request;
    TRY(for_each_record(&self->options, &request));
    TRY(generation_rules_read(&self->rules, model, &request, limits.context, memory));
    /* Nothing says that a record will be continued, so prefixes get no memory of their own. */
    const pli_generator_options serving = {.prefix_cache_bytes = PLI_SET(0),
                                           .draft_model = self->options.draft_model,
                                           .prompt_lookup = self->options.prompt_lookup,
                                           .max_draft_tokens = self->options.max_draft_tokens};
    self->generator = generator_new(model, limits, &serving);
    if (!self->generator) return pli_last_status();
    return records_run(&self->generator->batch, data,
                       &(record_handler){self, add, deliver, DATA_TO_CONTINUE}, throughput);
}

pli_status pli_generate(pli_model *model, pli_data *data, const pli_generate_options *options,
                        pli_throughput *throughput) {
    if (!model || !data) return FAIL(PLI_ERROR_ARGUMENT, "pli_generate: the model or data is NULL");
    generation self = {0};
    TRY(options_read(&self.options, sizeof self.options, options, "pli_generate_options"));
    arena memory = {0};
    pli_status status = generate(&self, model, data, &memory, throughput);
    pli_generator_free(self.generator);
    arena_free(&memory);
    return status;
}
