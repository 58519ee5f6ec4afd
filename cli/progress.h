/* How far training has come, for a person. */
#ifndef PLIANT_CLI_PROGRESS_H
#define PLIANT_CLI_PROGRESS_H

#include "pliant_lm.h"

/* Starts as {.interval = seconds}. */
typedef struct {
    double interval;
    int64_t steps; /* seen so far */
    double seconds;
    struct {
        int64_t tokens;
        double loss_sum, seconds;
    } unshown;
} progress_meter;

/* Takes each step. Shows the first, the last, and between them one for each interval, with the mean
 * loss and speed since the one before. */
void progress_meter_add(progress_meter *meter, const pli_train_progress *step);

#endif
