/* The prefix cache, which computes a common prefix once. A job forks the prefix from the cache row
 * of an older job, its source, and waits for it if the source has yet to compute it. */
#ifndef PLIANT_LM_GENERATE_PREFIX_CACHE_H
#define PLIANT_LM_GENERATE_PREFIX_CACHE_H

#include "lm/generate/scheduler.h"

/* Looks up a running job's longest prefix, takes it at once if it is already computed, and indexes
 * the job's prompt for later lookups. */
void prefix_cache_lookup(scheduler *batch, batch_job *job);

/* Gives each job that waits for `source` its prefix, if that is now computed. */
void prefix_cache_wake_waiters(scheduler *batch, const batch_job *source);

/* Retains the tokens of a job that is about to leave, evicting the prefix retained before. */
void prefix_cache_retain(scheduler *batch, const batch_job *job);

/* Takes a job out of the index and stops its wait. The jobs that wait for it must look up their
 * prefixes again. */
void prefix_cache_remove(scheduler *batch, batch_job *job);

#endif
