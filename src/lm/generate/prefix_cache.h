/* The prefix cache, which computes a common prefix once. A job forks the prefix from the cache row
 * of its source. That is a running job, which it waits for if need be, or a row that was retained
 * when a job left. Rows share pages, so a common prefix is held once. Retained rows are evicted a
 * page at a time, from the end of the least recently used.
 *
 * A sliding window frees a prefix's pages as a job goes on, so the job's row is also retained where
 * another prompt parts from it, and at the end of its prompt.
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

/* Retains the tokens of a job that is about to leave. */
void prefix_cache_retain(scheduler *batch, const batch_job *job);

/* Some row must be retained. It frees no memory if other rows share the page. */
void prefix_cache_evict_page(scheduler *batch);
void prefix_cache_clear(scheduler *batch);

/* Takes a job out of the index and stops its wait. The jobs that wait for it must look up their
 * prefixes again. */
void prefix_cache_remove(scheduler *batch, batch_job *job);

#endif
