/* Ranks as threads of the test, joined by a transport that copies between them. */
#ifndef PLIANT_TESTS_THREAD_RANKS_H
#define PLIANT_TESTS_THREAD_RANKS_H

#include "pliant_ranks.h"

enum { MOST_THREAD_RANKS = 4 };

typedef void rank_function(pli_communicator *ranks, void *context);

/* Runs the function on each of `count` ranks, and waits for them. cmocka's assertions are for the
 * main thread: one that fails in a rank ends the program. */
void thread_ranks_run(int count, rank_function *function, void *context);

/* In a rank: makes another communicator of the same ranks. Collective. */
pli_communicator *thread_ranks_connect(void);

/* Call this before anything allocates, to use the next function. */
void thread_ranks_take_allocator(void);

/* In a rank: as mem_fail_after, but for this rank's allocations alone. */
int64_t thread_ranks_fail_after(int64_t count);

/* In a rank: every transfer of every rank fails, once this one has begun `sends` more. */
void thread_ranks_break_after(int sends);

/* In a rank: the bytes that it has begun to send. */
int64_t thread_ranks_bytes_sent(void);

#endif
