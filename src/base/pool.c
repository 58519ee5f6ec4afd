/* The thread pool. Between jobs a worker spins briefly before it sleeps, since a decode step is
 * hundreds of short jobs. */
#include "base/pool.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/memory.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPINS_PER_YIELD = 512 };
static const double SPIN_SECONDS = 500e-6;

typedef struct {
    _Atomic int64_t next; /* the next task of this thread's share */
    int64_t end;
    thread_pool *pool;
    pthread_t handle;
    char padding[2 * CACHE_LINE];
} pool_member;

struct thread_pool {
    int threads, started; /* `started` counts the caller */
    unsigned forks;       /* fork_generation when the workers started */
    char padding[CACHE_LINE];
    atomic_uint job; /* odd while a job is open */
    atomic_int working, sleeping;
    atomic_bool stopping;
    pool_task *task;
    void *context;
    char more_padding[CACHE_LINE];
    pool_member members[];
};

/* One round of a spin wait. Every SPINS_PER_YIELD rounds it yields the core, and returns true. */
static bool spin(unsigned *spins) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
    if (++*spins % SPINS_PER_YIELD) return false;
    sched_yield();
    return true;
}

static void work(thread_pool *pool, int thread) {
    for (int i = 0; i < pool->threads; i++) {
        pool_member *owner = &pool->members[(thread + i) % pool->threads];
        while (atomic_load_explicit(&owner->next, memory_order_relaxed) < owner->end) {
            int64_t index = atomic_fetch_add_explicit(&owner->next, 1, memory_order_relaxed);
            if (index < owner->end) pool->task(pool->context, index, thread);
        }
    }
}

static unsigned await_change(thread_pool *pool, unsigned seen) {
    double sleep_at = 0;
    for (unsigned spins = 0, job;;) {
        job = pool->job;
        if (job != seen) return job;
        if (!spin(&spins)) continue;
        if (sleep_at == 0) sleep_at = clock_seconds() + SPIN_SECONDS;
        if (clock_seconds() < sleep_at) continue;
        pool->sleeping++;
        syscall(SYS_futex, &pool->job, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        pool->sleeping--;
    }
}

static void *worker(void *argument) {
    pool_member *self = argument;
    thread_pool *pool = self->pool;
    for (unsigned job = 0; !pool->stopping;) {
        job = await_change(pool, job);
        if (job % 2 == 0) continue;
        pool->working++;
        if (pool->job == job)
            work(pool, (int)(self - pool->members)); /* unless it has closed meanwhile */
        pool->working--;
    }
    return NULL;
}

static void advance(thread_pool *pool, unsigned jobs) {
    pool->job += jobs;
    if (pool->sleeping) syscall(SYS_futex, &pool->job, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void start_workers(thread_pool *pool) {
    pool->forks = fork_generation();
    pool->working = pool->sleeping = 0;
    sigset_t all, before; /* workers block all signals, which belong to the application */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        pool_member *member = &pool->members[pool->started];
        member->pool = pool;
        if (pthread_create(&member->handle, NULL, worker, member) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool has_workers(const thread_pool *pool) {
    return pool->started && pool->forks == fork_generation();
}

thread_pool *pool_new(int threads) {
    thread_pool *pool = mem_zeroed(1, sizeof *pool + (size_t)threads * sizeof(pool_member));
    if (pool) pool->threads = threads;
    return pool;
}

void pool_free(thread_pool *pool) {
    if (pool && has_workers(pool)) {
        pool->stopping = true;
        advance(pool, 2);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->members[i].handle, NULL);
    }
    mem_free(pool);
}

int pool_threads(const thread_pool *pool) { return pool ? pool->threads : 1; }

void pool_run(thread_pool *pool, int64_t count, pool_task *task, void *context) {
    if (count <= 1 || pool_threads(pool) == 1) {
        for (int64_t index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    if (!has_workers(pool)) start_workers(pool);
    pool->task = task;
    pool->context = context;
    int64_t share = count / pool->threads, extra = count % pool->threads, begin = 0;
    for (int i = 0; i < pool->threads; i++) {
        atomic_store_explicit(&pool->members[i].next, begin, memory_order_relaxed);
        pool->members[i].end = begin += share + (i < extra);
    }
    advance(pool, 1);
    work(pool, 0);
    /* Close the job. Every task has been taken, so it is done when no worker is still inside. */
    pool->job++;
    for (unsigned spins = 0; pool->working;) spin(&spins);
}
