/* Which records each step takes, and at what rate. Both follow from the step's number alone, so
 * that number is all that a checkpoint needs to know of its place in the data. */
#ifndef PLIANT_LM_TRAIN_SCHEDULE_H
#define PLIANT_LM_TRAIN_SCHEDULE_H

#include "pliant_lm.h"

/* Indices into a data set. */
typedef struct {
    const int64_t *indices;
    int64_t count;
} record_list;

typedef struct {
    const pli_train_options *options;
    int64_t records, steps, steps_per_epoch;
    int64_t *order, ordered_epoch;
} train_schedule;

/* Free it even after a failure. */
pli_status train_schedule_init(train_schedule *schedule, const pli_train_options *options,
                               int64_t records);
void train_schedule_free(train_schedule *schedule);

/* Steps count from 0 here. A list is valid until the next call. */
record_list train_schedule_epoch(train_schedule *schedule, int64_t epoch);
record_list train_schedule_step(train_schedule *schedule, int64_t step);
double train_schedule_rate(const train_schedule *schedule, int64_t step);

/* Removes up to `most` records from the front of a list, and returns them. */
record_list record_list_take(record_list *list, int64_t most);

#endif
