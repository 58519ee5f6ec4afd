/* Fork-safe locks. A child process lacks the threads that held its locks, so it reinitialises each
 * lock at its first use. */
#include "base/fork.h"

static unsigned generation = 1;
static pthread_mutex_t renewing = PTHREAD_MUTEX_INITIALIZER;

/* Each change in progress holds this as a reader, and fork() as the writer. */
static pthread_rwlock_t changes = PTHREAD_RWLOCK_INITIALIZER;

static void before_fork(void) { pthread_rwlock_wrlock(&changes); }

static void in_parent(void) { pthread_rwlock_unlock(&changes); }

static void in_child(void) {
    generation++;
    pthread_mutex_init(&renewing, NULL);
    pthread_rwlock_init(&changes, NULL);
}

static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

unsigned fork_generation(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    return generation;
}

static pthread_rwlock_t *renewed(fork_safe_lock *lock) {
    if (lock->generation == fork_generation()) return &lock->lock;
    pthread_mutex_lock(&renewing);
    if (lock->generation != generation) pthread_rwlock_init(&lock->lock, NULL);
    lock->generation = generation;
    pthread_mutex_unlock(&renewing);
    return &lock->lock;
}

void lock_to_read(fork_safe_lock *lock) { pthread_rwlock_rdlock(renewed(lock)); }

void lock_to_write(fork_safe_lock *lock) { pthread_rwlock_wrlock(renewed(lock)); }

void lock_release(fork_safe_lock *lock) { pthread_rwlock_unlock(&lock->lock); }

void lock_begin_change(fork_safe_lock *lock) {
    lock_to_write(lock);
    pthread_rwlock_rdlock(&changes);
}

void lock_end_change(fork_safe_lock *lock) {
    pthread_rwlock_unlock(&changes);
    lock_release(lock);
}
