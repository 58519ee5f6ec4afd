/* Generation: choosing each row's next token, turning it into text, and knowing when to stop. */
#include "base/memory.h"
#include "base/options.h"
#include "lm/generation_rules.h"
#include "lm/scheduler.h"

#include <inttypes.h>

typedef struct {
    const pli_model *model;
    pli_generate_options options;
    generation_rules rules;
    int64_t context;
    token_sampler sampler;
    bool warned_of_no_text;
} generator;

typedef struct {
    batch_row base;
    pli_detokenizer *detokenizer; /* NULL if the model has no tokenizer */
    text_buffer text;
    size_t clear; /* bytes of the text that are no part of a stop string */
    size_t streamed;
    pli_stop_reason stop;
} generated_row;

const char *pli_stop_reason_name(pli_stop_reason reason) {
    static const char *const names[] = {[PLI_STOP_EOS] = "eos",
                                        [PLI_STOP_TEXT] = "text",
                                        [PLI_STOP_LENGTH] = "length",
                                        [PLI_STOP_CONTEXT] = "context"};
    return (unsigned)reason < (unsigned)COUNT_OF(names) ? names[reason] : "unknown";
}

static size_t new_tokens(const batch_row *row) { return row->tokens.count - row->given; }

static void stop(generated_row *row, pli_stop_reason reason) {
    row->base.finished = true;
    row->stop = reason;
}

static void stop_if_full(const generator *self, generated_row *row) {
    size_t total = row->base.tokens.count;
    size_t counted = self->rules.max_includes_prompt ? total : new_tokens(&row->base);
    if ((int64_t)counted >= self->rules.max_tokens)
        stop(row, PLI_STOP_LENGTH);
    else if ((int64_t)total >= self->context)
        stop(row, PLI_STOP_CONTEXT);
}

/* Some decoders drop the space that starts a text, which a continuation must keep. */
static pli_status start_text(const pli_tokenizer *tokenizer, generated_row *row) {
    row->detokenizer = pli_detokenizer_new(tokenizer);
    if (!row->detokenizer) return pli_last_status();
    const char *discarded;
    size_t length;
    for (size_t i = 0; i < row->base.given; i++)
        TRY(pli_detokenizer_push(row->detokenizer, row->base.tokens.ids[i], &discarded, &length));
    return PLI_OK;
}

static pli_status begin(void *context, batch_row *base) {
    generator *self = context;
    generated_row *row = (generated_row *)base;
    if (base->given == 0) return FAIL(PLI_ERROR_ARGUMENT, "the prompt is empty: it has no tokens");
    if (self->rules.max_includes_prompt && (int64_t)base->given >= self->rules.max_tokens)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the prompt has %zu tokens, and the model's max_length is %" PRId64
                    "; set the most tokens to generate",
                    base->given, self->rules.max_tokens);
    stop_if_full(self, row);
    if (self->model->tokenizer) return start_text(self->model->tokenizer, row);
    const held_error *why = &self->model->no_tokenizer;
    if (why->status == PLI_ERROR_UNSUPPORTED && !self->warned_of_no_text)
        pli_report(PLI_LOG_WARNING, "results have ids but no text: %s", why->message);
    self->warned_of_no_text = true;
    return PLI_OK;
}

static pli_status add_text(const generator *self, generated_row *row, int32_t id) {
    const char *piece;
    size_t length;
    TRY(pli_detokenizer_push(row->detokenizer, id, &piece, &length));
    text_append(&row->text, piece, length);
    if (row->base.finished) {
        TRY(pli_detokenizer_finish(row->detokenizer, &piece, &length));
        text_append(&row->text, piece, length);
    }
    if (row->text.failed) return mem_fail(row->text.length + length);
    if (stop_strings_scan(&self->rules.stops, &row->text, &row->clear)) stop(row, PLI_STOP_TEXT);
    if (row->base.finished) row->clear = row->text.length;
    return PLI_OK;
}

static pli_status advance(void *context, batch_row *base, float *logits, size_t count) {
    (void)count;
    generator *self = context;
    generated_row *row = (generated_row *)base;
    const generation_rules *rules = &self->rules;
    token_sampler_penalize(&self->sampler, logits, rules->sampling.penalty, base->tokens.ids,
                           base->tokens.count);
    double draw = token_sampler_draw(self->options.seed + (uint64_t)base->index, new_tokens(base));
    int32_t id = token_sampler_choose(&self->sampler, logits, &rules->sampling, draw);
    if (id < 0)
        return FAIL(PLI_ERROR_FORMAT,
                    "the logits after %zu tokens are not finite: the weights are damaged, or "
                    "overflow in f16",
                    base->tokens.count);
    TRY(pli_tokens_append(&base->tokens, &id, 1));
    stop_if_full(self, row);
    for (size_t i = 0; i < rules->eos_count; i++)
        if (rules->eos[i] == id) stop(row, PLI_STOP_EOS);
    return row->detokenizer ? add_text(self, row, id) : PLI_OK;
}

static pli_status deliver(void *context, batch_row *base) {
    const pli_generate_options *options = &((const generator *)context)->options;
    generated_row *row = (generated_row *)base;
    if (options->on_text && row->clear > row->streamed)
        TRY(options->on_text(options->callback_context, base->index,
                             row->text.bytes + row->streamed, row->clear - row->streamed));
    row->streamed = row->clear;
    if (!base->finished || !options->on_result) return PLI_OK;
    pli_generation result = {.index = base->index,
                             .ids = base->tokens.ids + base->given,
                             .count = new_tokens(base),
                             .text = row->detokenizer ? text_string(&row->text) : NULL,
                             .text_length = row->text.length,
                             .stop = row->stop};
    return options->on_result(options->callback_context, &result);
}

static void release(batch_row *base) {
    generated_row *row = (generated_row *)base;
    pli_detokenizer_free(row->detokenizer);
    text_free(&row->text);
}

pli_status pli_generate(pli_model *model, pli_data *data, const pli_generate_options *options,
                        pli_throughput *throughput) {
    if (!model || !data) return FAIL(PLI_ERROR_ARGUMENT, "pli_generate: the model or data is NULL");
    generator self = {.model = model};
    TRY(options_read(&self.options, sizeof self.options, options, "pli_generate_options"));
    batch_limits limits = {self.options.batch_size, self.options.chunk, self.options.context};
    TRY(batch_limits_resolve(&limits, model));
    self.context = limits.context;
    batch_job job = {.row_bytes = sizeof(generated_row),
                     .context = &self,
                     .begin = begin,
                     .advance = advance,
                     .deliver = deliver,
                     .release = release};
    arena memory = {0};
    pli_status status = generation_rules_read(&self.rules, model, &self.options, &memory);
    if (status == PLI_OK)
        status = token_sampler_init(&self.sampler, model->config.vocabulary, &memory);
    if (status == PLI_OK) status = batch_run(model, data, limits, &job, throughput);
    arena_free(&memory);
    return status;
}
