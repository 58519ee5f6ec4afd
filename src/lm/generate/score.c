/* Scoring: the log-probability of each token of a record, given those before it. */
#include "base/memory.h"
#include "base/options.h"
#include "lm/generate/records.h"

#include <string.h>

typedef struct {
    scheduler batch;
    pli_score_options options;
} scorer;

typedef struct {
    batch_job base;
    float *logprobs;
} scoring_job;

static size_t target_count(const batch_job *job) { return job->given ? job->given - 1 : 0; }

static pli_status add(void *context, const pli_record *record) {
    scheduler *batch = &((scorer *)context)->batch;
    batch_job *job = scheduler_new_job(batch, sizeof(scoring_job), 1, record->ids, record->count);
    if (!job) return pli_last_status();
    job->index = record->index;
    job->finished = target_count(job) == 0;
    float *logprobs = mem_resize(NULL, target_count(job), sizeof *logprobs);
    ((scoring_job *)job)->logprobs = logprobs;
    if (logprobs)
        scheduler_add(batch, job);
    else
        scheduler_free_job(batch, job);
    return logprobs ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status advance(scheduler *batch, batch_job *job, float *logprobs, size_t count) {
    (void)batch;
    memcpy(((scoring_job *)job)->logprobs + job->cached - count, logprobs,
           count * sizeof *logprobs);
    job->finished = job->cached == target_count(job);
    return PLI_OK;
}

static pli_status deliver(void *context, batch_job *job) {
    const pli_score_options *options = &((const scorer *)context)->options;
    if (!job->finished || !options->on_result) return PLI_OK;
    pli_scores scores = {.index = job->index,
                         .logprobs = ((scoring_job *)job)->logprobs,
                         .count = target_count(job),
                         .file = job->file,
                         .line = job->line};
    return options->on_result(options->callback_context, &scores);
}

static void release(scheduler *batch, batch_job *job) {
    (void)batch;
    mem_free(((scoring_job *)job)->logprobs);
}

pli_status pli_score(pli_model *model, pli_data *data, const pli_score_options *options,
                     pli_throughput *throughput) {
    static const job_kind scoring = {.scoring = true, .advance = advance, .release = release};
    if (!model || !data) return FAIL(PLI_ERROR_ARGUMENT, "pli_score: the model or data is NULL");
    scorer self;
    TRY(options_read(&self.options, sizeof self.options, options, "pli_score_options"));
    batch_limits limits = {self.options.batch_size, self.options.chunk, self.options.context, true};
    TRY(batch_limits_resolve(&limits, model));
    TRY(scheduler_start(&self.batch, model, limits, &scoring));
    pli_status status = records_run(
        &self.batch, data, &(record_handler){&self, add, deliver, DATA_TO_READ}, throughput);
    scheduler_end(&self.batch);
    return status;
}
