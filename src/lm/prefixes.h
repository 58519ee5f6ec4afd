/* Computing a common prefix once: a job takes it from the cache's row of an older job, and waits
 * for it if that job has yet to run it. */
#ifndef PLIANT_LM_PREFIXES_H
#define PLIANT_LM_PREFIXES_H

#include "lm/scheduler.h"

/* Finds a running job its best donor, if any, and takes the prefix at once if it is there. */
void prefix_find(scheduler *batch, batch_job *job);

/* Takes the prefix, if the job's donor has run it by now. */
void prefix_collect(scheduler *batch, batch_job *job);

/* Makes a running job, which is about to leave, the departed one. */
void prefix_keep(scheduler *batch, const batch_job *job);

#endif
