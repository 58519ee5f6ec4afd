/* Computing a common prefix once: a job takes it from the cache's row of an older job, and waits
 * for it if that job has yet to run it. */
#ifndef PLIANT_LM_GENERATE_PREFIXES_H
#define PLIANT_LM_GENERATE_PREFIXES_H

#include "lm/generate/scheduler.h"

/* Finds a running job its best donor, takes the prefix at once if it is there, and lets later jobs
 * find this one. */
void prefix_find(scheduler *batch, batch_job *job);

/* Gives the jobs that wait for this one their prefixes, if it has run them by now. */
void prefix_hand_over(scheduler *batch, const batch_job *donor);

/* Makes a running job, which is about to leave, the departed one. */
void prefix_keep(scheduler *batch, const batch_job *job);

/* Leaves a job without a donor, and makes those that wait for it orphans. */
void prefix_forget(scheduler *batch, batch_job *job);

#endif
