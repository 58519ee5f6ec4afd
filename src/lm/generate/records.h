/* Feeds records to a scheduler as it has room, and delivers their results in order. */
#ifndef PLIANT_LM_GENERATE_RECORDS_H
#define PLIANT_LM_GENERATE_RECORDS_H

#include "lm/data/data.h"
#include "lm/generate/scheduler.h"

typedef struct {
    void *context;

    /* Adds the record's jobs. */
    pli_status (*add)(void *context, const pli_record *record);

    /* Delivers the oldest job's output so far. It is called after each step. */
    pli_status (*deliver)(void *context, batch_job *job);

    data_purpose purpose;
} record_handler;

/* `throughput` may be NULL. */
pli_status records_run(scheduler *batch, pli_data *data, const record_handler *handler,
                       pli_throughput *throughput);

#endif
