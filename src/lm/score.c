/* Scoring: the log-probability of each token of a record, given those before it. */
#include "base/memory.h"
#include "base/options.h"
#include "lm/scheduler.h"

#include <string.h>

typedef struct {
    batch_row base;
    float *logprobs;
} scored_row;

static size_t target_count(const batch_row *row) { return row->given ? row->given - 1 : 0; }

static pli_status begin(void *context, batch_row *row) {
    (void)context;
    scored_row *scored = (scored_row *)row;
    row->finished = target_count(row) == 0;
    scored->logprobs = mem_resize(NULL, target_count(row), sizeof *scored->logprobs);
    return scored->logprobs ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status advance(void *context, batch_row *row, float *logprobs, size_t count) {
    (void)context;
    memcpy(((scored_row *)row)->logprobs + row->cached - count, logprobs, count * sizeof *logprobs);
    row->finished = row->cached == target_count(row);
    return PLI_OK;
}

static pli_status deliver(void *context, batch_row *row) {
    const pli_score_options *options = context;
    if (!row->finished || !options->on_result) return PLI_OK;
    pli_scores scores = {
        .index = row->index, .logprobs = ((scored_row *)row)->logprobs, .count = target_count(row)};
    return options->on_result(options->callback_context, &scores);
}

static void release(batch_row *row) { mem_free(((scored_row *)row)->logprobs); }

pli_status pli_score(pli_model *model, pli_data *data, const pli_score_options *options,
                     pli_throughput *throughput) {
    if (!model || !data) return FAIL(PLI_ERROR_ARGUMENT, "pli_score: the model or data is NULL");
    pli_score_options ours;
    TRY(options_read(&ours, sizeof ours, options, "pli_score_options"));
    batch_limits limits = {ours.batch_size, ours.chunk, ours.context};
    TRY(batch_limits_resolve(&limits, model));
    batch_job job = {.row_bytes = sizeof(scored_row),
                     .scoring = true,
                     .context = &ours,
                     .begin = begin,
                     .advance = advance,
                     .deliver = deliver,
                     .release = release};
    return batch_run(model, data, limits, &job, throughput);
}
