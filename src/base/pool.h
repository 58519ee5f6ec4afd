/* A parallel for loop with work stealing. The caller works too and can finish a job alone, so a
 * worker that is descheduled, fails to start, or is lost to fork() only costs speed. */
#ifndef PLIANT_BASE_POOL_H
#define PLIANT_BASE_POOL_H

#include "base/numa.h"

enum { POOL_MAX_THREADS = 1024 };

typedef struct thread_pool thread_pool;

/* `thread` is below pool_threads(), and no two tasks run with the same one at once. */
typedef void pool_task(void *context, int64_t index, int thread);

/* Workers start with the first job that can use them. */
thread_pool *pool_new(int threads);
void pool_free(thread_pool *pool);

/* Here and below, NULL is the calling thread alone. With it, a task can call a parallel kernel. */
int pool_threads(const thread_pool *pool);

/* Where the threads run, or NULL if they need only one NUMA node. */
const numa_plan *pool_nodes(const thread_pool *pool);

/* Runs tasks 0 to count - 1. Each thread starts on a contiguous share, then helps the others. */
void pool_run(thread_pool *pool, int64_t count, pool_task *task, void *context);

/* The CPUs that this process may use, by its affinity and its cgroup's quota. */
int available_cpus(void);

#endif
