/* Which records each step takes. That follows from the step's number alone, so a checkpoint need
 * not store a position in the data. */
#ifndef PLIANT_LM_TRAIN_EPOCH_ORDER_H
#define PLIANT_LM_TRAIN_EPOCH_ORDER_H

#include "pliant_lm.h"

/* Indices into a data set. */
typedef struct {
    const int64_t *indices;
    int64_t count;
} record_list;

typedef struct {
    const pli_train_options *options;
    int64_t records;
    int64_t *indices, epoch; /* the order of the epoch that was last asked for */
} epoch_order;

int64_t steps_per_epoch(const pli_train_options *options, int64_t records);

/* Free it even after a failure. */
pli_status epoch_order_init(epoch_order *order, const pli_train_options *options, int64_t records);
void epoch_order_free(epoch_order *order);

/* Epochs and steps count from 0 here. A list is valid until the next call. */
record_list epoch_order_of_epoch(epoch_order *order, int64_t epoch);
record_list epoch_order_of_step(epoch_order *order, int64_t step);

/* Removes up to `most` records from the front of a list, and returns them. */
record_list record_list_take(record_list *list, int64_t most);

#endif
