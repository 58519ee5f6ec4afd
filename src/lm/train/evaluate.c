/* The loss of a data set's targets. It runs as scoring does, so no weight is widened or copied, and
 * memory follows the batch and not the file. */
#include "base/memory.h"
#include "base/options.h"
#include "lm/data/data.h"
#include "lm/generate/records.h"
#include "lm/train/dataset.h"

#include <math.h>
#include <string.h>

typedef struct {
    scheduler batch;
    pli_evaluate_options options;
    pli_evaluation total; /* until the end, its loss is a sum */
} evaluator;

typedef struct {
    batch_job base;
    pli_record_loss result; /* its loss too is a sum until it is delivered */
    bool is_target[];
} evaluation_job;

/* Tokens after the last target change no loss, so they are not run. */
static size_t needed_tokens(const pli_record *record, size_t count) {
    while (count > 0 && !record->targets[count - 1]) count--;
    return count;
}

static pli_status add(void *context, const pli_record *record) {
    evaluator *self = context;
    size_t most = (size_t)self->batch.limits.context, count = record->count;
    if (count > most) {
        self->total.truncated_records += self->options.truncate;
        count = self->options.truncate ? needed_tokens(record, most) : count;
    } else {
        count = needed_tokens(record, count);
    }
    evaluation_job *job = (evaluation_job *)scheduler_new_job(
        &self->batch, sizeof *job + count * sizeof(bool), 1, record->ids, count);
    if (!job) return pli_last_status();
    if (count) memcpy(job->is_target, record->targets, count * sizeof(bool));
    job->result =
        (pli_record_loss){.index = record->index, .file = record->file, .line = record->line};
    job->base.index = record->index;
    job->base.finished = count < 2;
    scheduler_add(&self->batch, &job->base);
    return PLI_OK;
}

/* NOLINTNEXTLINE(readability-non-const-parameter): job_kind fixes the type */
static pli_status advance(scheduler *batch, batch_job *base, float *logprobs, size_t count) {
    (void)batch;
    evaluation_job *job = (evaluation_job *)base;
    const bool *is_target = job->is_target + base->cached - count + 1;
    for (size_t i = 0; i < count; i++) {
        if (!is_target[i]) continue;
        job->result.loss -= logprobs[i];
        job->result.targets++;
    }
    base->finished = base->cached + 1 == base->given;
    return PLI_OK;
}

static double mean(double sum, int64_t count) { return count ? sum / (double)count : NAN; }

static pli_status deliver(void *context, batch_job *base) {
    evaluator *self = context;
    if (!base->finished) return PLI_OK;
    pli_record_loss *result = &((evaluation_job *)base)->result;
    self->total.loss += result->loss;
    self->total.targets += result->targets;
    result->loss = mean(result->loss, result->targets);
    const pli_evaluate_options *options = &self->options;
    return options->on_result ? options->on_result(options->callback_context, result) : PLI_OK;
}

static void release(scheduler *batch, batch_job *job) { (void)batch, (void)job; }

pli_status pli_evaluate(pli_model *model, pli_data *data, const pli_evaluate_options *options,
                        pli_evaluation *evaluation, pli_throughput *throughput) {
    static const job_kind scoring = {.scoring = true, .advance = advance, .release = release};
    if (!model || !data || !evaluation)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_evaluate: the model, data or evaluation is NULL");
    evaluator self = {0};
    TRY(options_read(&self.options, sizeof self.options, options, "pli_evaluate_options"));
    batch_limits limits = {self.options.batch_size, self.options.chunk, self.options.context, true};
    TRY(batch_limits_resolve(&limits, model));
    TRY(scheduler_start(&self.batch, model, limits, &scoring));
    dataset_choose_eos(data, model);
    pli_status status = records_run(
        &self.batch, data, &(record_handler){&self, add, deliver, DATA_TO_LEARN}, throughput);
    scheduler_end(&self.batch);
    TRY(status);
    if (self.total.targets == 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s has no targets", data_name(data));
    self.total.loss = mean(self.total.loss, self.total.targets);
    self.total.perplexity = exp(self.total.loss);
    return options_write(evaluation, &self.total, sizeof self.total, "pli_evaluation");
}
