/* How far training or reading has come, for a person. */
#ifndef PLIANT_CLI_PROGRESS_H
#define PLIANT_CLI_PROGRESS_H

#include "pliant_lm.h"

/* Starts as {.interval = seconds}. */
typedef struct {
    double interval;
    int64_t steps; /* seen so far */
    double seconds;
    struct {
        int64_t tokens, targets;
        double loss_sum, seconds;
    } unshown;
} progress_meter;

/* Takes each step. Shows the first, the last, and between them one for each interval, with the mean
 * loss and speed since the one before. */
void progress_meter_add(progress_meter *meter, const pli_train_progress *step);

/* The same for a command that goes through its records once. */
typedef struct {
    const pli_data *data;
    double interval, started, shown; /* in seconds */
    int64_t records, tokens;
} progress_bar;

progress_bar progress_bar_start(const pli_data *data);

/* Takes each record. A terminal gets a bar, and a log gets a line now and then. */
void progress_bar_add(progress_bar *bar, int64_t tokens);

#endif
