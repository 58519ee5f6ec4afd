/* Generating from records: each is a request, and all have the same rules. */
#include "base/options.h"
#include "lm/generator.h"
#include "lm/records.h"

typedef struct {
    pli_generate_options options;
    generation_rules rules;
    pli_generator *generator;
} generation;

static pli_status add(void *context, const pli_record *record) {
    generation *self = context;
    return generator_add(self->generator, record->index, record->ids, record->prompt_count,
                         &self->rules, NULL, self->options.seed + (uint64_t)record->index);
}

static pli_status deliver(void *context, batch_job *job) {
    generation *self = context;
    const pli_generate_options *options = &self->options;
    const pli_request_update *update = generator_update(self->generator, job);
    if (options->on_text && update->text_length > 0)
        TRY(options->on_text(options->callback_context, job->index, update->text,
                             update->text_length));
    if (!update->result || !options->on_result) return PLI_OK;
    return options->on_result(options->callback_context, update->result);
}

static pli_request_options for_each_record(const pli_generate_options *options) {
    return (pli_request_options){.max_tokens = options->max_tokens,
                                 .repetition_penalty = options->repetition_penalty,
                                 .temperature = options->temperature,
                                 .top_k = options->top_k,
                                 .top_p = options->top_p,
                                 .stops = options->stops,
                                 .stop_count = options->stop_count,
                                 .ignore_eos = options->ignore_eos,
                                 .beams = options->beams};
}

static pli_status generate(generation *self, pli_model *model, pli_data *data, arena *memory,
                           pli_throughput *throughput) {
    batch_limits limits = {self->options.batch_size, self->options.chunk, self->options.context,
                           true};
    TRY(batch_limits_resolve(&limits, model));
    pli_request_options request = for_each_record(&self->options);
    TRY(generation_rules_read(&self->rules, model, &request, limits.context, memory));
    self->generator = generator_new(model, limits);
    if (!self->generator) return pli_last_status();
    return records_run(&self->generator->batch, data, &(record_handler){self, add, deliver},
                       throughput);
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
