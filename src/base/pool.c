/* The thread pool. A decode step is hundreds of jobs of a few microseconds, so a job's cost is the
 * cache lines that it moves between cores. Each thread has a queue in one line, which tells it of
 * work, hands out that work, and says when it is done. No line is written by all threads, and a
 * thread that gets no task is not disturbed. */
#include "base/pool.h"

#include "base/clock.h"
#include "base/fork.h"
#include "base/memory.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { SPINS_PER_YIELD = 512 };
static const double SPIN_SECONDS = 500e-6;

/* The counters are of tasks since the pool began, so a thread that is late for one job cannot take
 * a task twice. A job cannot end while one of its tasks is taken but not finished, and only then
 * may a worker read the fields that describe it. */
typedef struct {
    /* Some CPUs fetch lines in pairs. */
    _Alignas(2 * CACHE_LINE) _Atomic int64_t issued;
    _Atomic int64_t taken, finished;
    int64_t first_index; /* a task's index, less its number in this queue */
    pool_task *task;
    void *context;
    int victims; /* the queues that are worth stealing from: none, or all */
    atomic_bool asleep;

    _Alignas(CACHE_LINE) thread_pool *pool;
    pthread_t handle;
    int64_t total; /* the caller's own copy of `issued` */
} task_queue;

struct thread_pool {
    int threads, started; /* `started` counts the caller */
    unsigned forks;       /* fork_generation when the workers started */
    atomic_bool stopping;
    atomic_uint wakeups; /* the futex */
    task_queue *queues;
    numa_plan nodes;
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

/* Runs what is left in a queue. Returns its `victims`, or 0 if it had no task. */
static int drain(task_queue *queue, int thread) {
    int victims = 0;
    int64_t done = 0;
    for (int64_t number = queue->taken; number < queue->issued;) {
        if (!atomic_compare_exchange_weak(&queue->taken, &number, number + 1)) continue;
        victims = queue->victims;
        queue->task(queue->context, queue->first_index + number++, thread);
        done++;
    }
    if (done) queue->finished += done;
    return victims;
}

static bool has_tasks(task_queue *queue) { return queue->taken < queue->issued; }

/* Spins briefly before it sleeps. Returns false when the pool is stopping. */
static bool await_tasks(task_queue *queue) {
    thread_pool *pool = queue->pool;
    double sleep_at = 0;
    for (unsigned spins = 0; !pool->stopping;) {
        if (has_tasks(queue)) return true;
        if (!spin(&spins)) continue;
        if (sleep_at == 0) sleep_at = clock_seconds() + SPIN_SECONDS;
        if (clock_seconds() < sleep_at) continue;
        const unsigned wakeups = pool->wakeups;
        queue->asleep = true;
        if (!has_tasks(queue) && !pool->stopping)
            syscall(SYS_futex, &pool->wakeups, FUTEX_WAIT_PRIVATE, wakeups, NULL, NULL, 0);
        queue->asleep = false;
        sleep_at = 0;
    }
    return false;
}

static void *worker(void *argument) {
    task_queue *own = argument;
    const thread_pool *pool = own->pool;
    const int thread = (int)(own - pool->queues);
    numa_pin(&pool->nodes, thread);
    while (await_tasks(own))
        for (int victims = drain(own, thread), i = 1; i < victims && !has_tasks(own); i++)
            drain(&pool->queues[(thread + i) % victims], thread);
    return NULL;
}

static void wake_workers(thread_pool *pool) {
    pool->wakeups++;
    syscall(SYS_futex, &pool->wakeups, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

static void start_workers(thread_pool *pool) {
    pool->forks = fork_generation();
    for (int i = 0; i < pool->threads; i++) pool->queues[i] = (task_queue){.pool = pool};
    sigset_t all, before; /* workers block all signals, which belong to the application */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 1; pool->started < pool->threads; pool->started++) {
        task_queue *queue = &pool->queues[pool->started];
        if (pthread_create(&queue->handle, NULL, worker, queue) != 0) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static bool has_workers(const thread_pool *pool) {
    return pool->started && pool->forks == fork_generation();
}

thread_pool *pool_new(int threads) {
    /* The spare queue is room to align the others. */
    thread_pool *pool = mem_zeroed(1, sizeof *pool + (size_t)(threads + 1) * sizeof(task_queue));
    if (!pool) return NULL;
    char *rest = (char *)(pool + 1);
    pool->queues = (task_queue *)(void *)(rest + -(uintptr_t)rest % _Alignof(task_queue));
    pool->threads = threads;
    cpu_set_t allowed;
    if (threads > 1 && sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        numa_plan_threads(&pool->nodes, "", &allowed, threads);
    return pool;
}

void pool_free(thread_pool *pool) {
    if (pool && has_workers(pool)) {
        pool->stopping = true;
        wake_workers(pool);
        for (int i = 1; i < pool->started; i++) pthread_join(pool->queues[i].handle, NULL);
    }
    mem_free(pool);
}

int pool_threads(const thread_pool *pool) { return pool ? pool->threads : 1; }

const numa_plan *pool_nodes(const thread_pool *pool) {
    return pool && pool->nodes.count ? &pool->nodes : NULL;
}

/* With fewer tasks than threads, those that take part are spread evenly, so that all the nodes and
 * caches of the machine are used. */
static task_queue *queue_for(const thread_pool *pool, int share, int shares) {
    return &pool->queues[share * pool->threads / shares];
}

void pool_run(thread_pool *pool, int64_t count, pool_task *task, void *context) {
    if (count <= 1 || pool_threads(pool) == 1) {
        for (int64_t index = 0; index < count; index++) task(context, index, 0);
        return;
    }
    if (!has_workers(pool)) start_workers(pool);
    const int shares = count < pool->threads ? (int)count : pool->threads;
    const int64_t least = count / shares, extra = count % shares;
    for (int i = shares - 1; i >= 0; i--) {
        task_queue *queue = queue_for(pool, i, shares);
        queue->first_index = i * least + (i < extra ? i : extra) - queue->total;
        queue->task = task;
        queue->context = context;
        queue->victims = count > shares ? shares : 0;
        queue->total += least + (i < extra);
        atomic_store_explicit(&queue->issued, queue->total, memory_order_release);
    }
    /* Either a worker sees its tasks before it sleeps, or we see that it sleeps. */
    atomic_thread_fence(memory_order_seq_cst);
    bool asleep = false;
    for (int i = 1; i < shares; i++) asleep |= queue_for(pool, i, shares)->asleep;
    if (asleep) wake_workers(pool);

    for (int i = 0; i < shares; i++) drain(queue_for(pool, i, shares), 0);
    for (int i = 0; i < shares; i++) {
        task_queue *queue = queue_for(pool, i, shares);
        for (unsigned spins = 0; queue->finished < queue->total;) spin(&spins);
    }
}
