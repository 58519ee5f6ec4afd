/* The length of a run, and the learning rate at each of its steps. */
#ifndef PLIANT_LM_TRAIN_SCHEDULE_H
#define PLIANT_LM_TRAIN_SCHEDULE_H

#include "pliant_lm.h"

/* The number of steps in a run over this many records. */
int64_t schedule_steps(const pli_train_options *options, int64_t records);

/* The rate at `step`, counted from 0, in a run of `steps`. */
double schedule_rate(const pli_train_options *options, int64_t step, int64_t steps);

#endif
