/* The parallel-for, and the count of usable CPUs. */
#include "base/memory.h"
#include "base/pool.h"
#include "support/testing.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

enum { MOST_THREADS = 7, MOST_TASKS = 100, HANG_SECONDS = 120 };

typedef struct {
    int threads;
    int runs[MOST_TASKS]; /* not atomic, so that ThreadSanitizer checks the pool's ordering */
    atomic_int busy[MOST_THREADS], faults;
} tally;

static void count_run(void *context, int64_t index, int thread) {
    tally *counts = context;
    if (thread < 0 || thread >= counts->threads || counts->busy[thread]++) counts->faults++;
    counts->runs[index]++;
    counts->busy[thread]--;
}

TEST(each_task_runs_once) {
    for (int threads = 1; threads <= MOST_THREADS; threads += threads % 3 + 1) {
        thread_pool *pool = pool_new(threads);
        assert_int_equal(pool_threads(pool), threads);
        for (int job = 0; job < 1000; job++) {
            int count = job % (MOST_TASKS + 1);
            tally counts = {.threads = threads};
            pool_run(pool, count, count_run, &counts);
            assert_int_equal(counts.faults, 0);
            for (int i = 0; i < MOST_TASKS; i++) assert_int_equal(counts.runs[i], i < count);
        }
        pool_free(pool);
    }
}

typedef struct {
    int expected;
    atomic_int arrived, threads_seen, taking_signals;
} meeting;

/* A barrier: it finishes only if all the tasks run at once. */
static void meet(void *context, int64_t index, int thread) {
    (void)index;
    meeting *m = context;
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, NULL, &blocked);
    m->taking_signals += !sigismember(&blocked, SIGINT);
    m->threads_seen |= 1 << thread;
    for (m->arrived++; m->arrived < m->expected;) sched_yield();
}

TEST(sleeping_workers_wake_and_leave_signals_to_the_caller) {
    thread_pool *pool = pool_new(4);
    for (int job = 0; job < 4; job++) {
        meeting m = {.expected = 4};
        pool_run(pool, m.expected, meet, &m);
        assert_int_equal(m.threads_seen, 0xf);
        assert_int_equal(m.taking_signals, 1);
        usleep(20000); /* far longer than they spin */
    }
    pool_free(pool);
}

TEST(a_pool_can_be_freed_before_its_workers_have_started) {
    for (int i = 0; i < 100; i++) {
        thread_pool *pool = pool_new(3);
        tally counts = {.threads = 3};
        pool_run(pool, i % 3, count_run, &counts);
        pool_free(pool);
        assert_int_equal(counts.runs[0] + counts.runs[1], i % 3);
    }
}

TEST(usable_cpus_follow_the_affinity) {
    cpu_set_t all, one;
    assert_int_equal(sched_getaffinity(0, sizeof all, &all), 0);
    assert_in_range(available_cpus(), 1, CPU_COUNT(&all));
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    assert_int_equal(sched_setaffinity(0, sizeof one, &one), 0);
    int confined = available_cpus();
    assert_int_equal(sched_setaffinity(0, sizeof all, &all), 0);
    assert_int_equal(confined, 1);
}

int main(void) {
    alarm(HANG_SECONDS);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_task_runs_once),
        cmocka_unit_test(sleeping_workers_wake_and_leave_signals_to_the_caller),
        cmocka_unit_test(a_pool_can_be_freed_before_its_workers_have_started),
        cmocka_unit_test(usable_cpus_follow_the_affinity),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
