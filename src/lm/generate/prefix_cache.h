/* The prefix cache, which computes a common prefix once. A job forks the prefix from the cache row
 * of an older job, its source, and waits for it if the source has yet to compute it.
 *
 * With recurrent layers a row can rewind only to a snapshot. So a prompt's chunks end, and take
 * one, where another prompt parts from it or is likely to. */
#ifndef PLIANT_LM_GENERATE_PREFIX_CACHE_H
#define PLIANT_LM_GENERATE_PREFIX_CACHE_H

#include "lm/generate/scheduler.h"

/* The most snapshots that a row keeps. */
enum { PREFIX_SNAPSHOTS = 3 };

/* Looks up a running job's longest prefix, takes it at once if it is already computed, and indexes
 * the job's prompt for later lookups. */
void prefix_cache_lookup(scheduler *batch, batch_job *job);

/* The length at which the next chunk of a job's prompt must end, or SIZE_MAX. */
size_t prefix_cache_next_stop(const scheduler *batch, const batch_job *job);

/* Counts the tokens that a step has run for a job. It takes a snapshot if one is due, and gives
 * each job that waits for this one its prefix, if that is now computed. */
void prefix_cache_advance(scheduler *batch, batch_job *job, size_t count);

/* Retains the tokens of a job that is about to leave, evicting the prefix retained before. */
void prefix_cache_retain(scheduler *batch, const batch_job *job);

/* Takes a job out of the index and stops its wait. The jobs that wait for it must look up their
 * prefixes again. */
void prefix_cache_remove(scheduler *batch, batch_job *job);

#endif
