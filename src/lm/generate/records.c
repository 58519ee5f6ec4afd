/* The loop of reading records, taking steps and delivering results. */
#include "lm/generate/records.h"

#include "base/options.h"

/* Returns false at the end of the data, or at a record that is refused. */
static bool add_next(const scheduler *batch, pli_data *data, const record_handler *handler,
                     held_error *refusal) {
    const pli_record *record;
    const pli_model *model = batch->model;
    pli_status status =
        data_next(data, handler->purpose, model->tokenizer, model->no_tokenizer.message, &record);
    if (status == PLI_OK) data_warn_if_empty(data);
    if (record) {
        status = handler->add(handler->context, record);
        if (status != PLI_OK) data_blame(data, status);
        for (batch_job *job = batch->all.last; job && job->index == record->index;
             job = job->links[LIST_ALL].previous)
            job->file = record->file, job->line = record->line;
    }
    held_error_keep(refusal, status);
    return record && status == PLI_OK;
}

static pli_status deliver(scheduler *batch, const record_handler *handler) {
    for (batch_job *oldest; (oldest = batch->all.first);) {
        TRY(held_error_raise(&oldest->failure));
        TRY(handler->deliver(handler->context, oldest));
        if (!oldest->finished) break;
        batch->throughput.records += !oldest->more_follow;
        scheduler_remove(batch, oldest);
    }
    return PLI_OK;
}

/* A refusal is raised only after the earlier records are delivered, so that the output does not
 * depend on the batch size. */
static pli_status run_all(scheduler *batch, pli_data *data, const record_handler *handler) {
    held_error refusal = {0};
    for (bool more = true; more || batch->all.first;) {
        if (more && scheduler_running(batch) + batch->waiting.count < batch->limits.batch_size)
            more = add_next(batch, data, handler, &refusal);
        else
            TRY(scheduler_step(batch));
        TRY(deliver(batch, handler));
    }
    return held_error_raise(&refusal);
}

static pli_status report(const scheduler *batch, pli_throughput *throughput) {
    if (!throughput) return PLI_OK;
    return options_write(throughput, &batch->throughput, sizeof *throughput, "pli_throughput");
}

pli_status records_run(scheduler *batch, pli_data *data, const record_handler *handler,
                       pli_throughput *throughput) {
    TRY(report(batch, throughput));
    pli_status status = run_all(batch, data, handler);
    TRY(report(batch, throughput));
    return status;
}
