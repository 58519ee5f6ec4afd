/* Keeping the KV cache within its limits. A job is admitted when its tokens fit beside those of the
 * running jobs. As they grow, retained prefixes are evicted, and then the youngest job is
 * preempted: it waits again, and later recomputes what the prefix cache has not kept. */
#ifndef PLIANT_LM_GENERATE_ADMISSION_H
#define PLIANT_LM_GENERATE_ADMISSION_H

#include "lm/generate/scheduler.h"

/* Sets a started scheduler's limits from the options, and lowers a default context to what fits. */
pli_status admission_set_limits(scheduler *batch, const pli_generator_options *options);

/* Refuses a job that could not reach `length` tokens even alone. */
pli_status admission_check(const scheduler *batch, const batch_job *job, int64_t length);

/* Starts waiting jobs, in order, while there is room. */
pli_status admission_admit(scheduler *batch);

/* Makes room for the planned step. If that took a preemption, the step must be planned again. */
pli_status admission_make_room(scheduler *batch, bool *preempted);

#endif
