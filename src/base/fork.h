/* Locks that a child of fork() can take, whatever the parent's other threads were doing. */
#ifndef PLIANT_BASE_FORK_H
#define PLIANT_BASE_FORK_H

#include <pthread.h>
#include <stdatomic.h>

/* A number that differs between a process and any child forked after the first call. It is never
 * 0. */
unsigned fork_generation(void);

/* A read-write lock that is unlocked in a new child process. Initialise with {0}. */
typedef struct {
    pthread_rwlock_t lock;
    atomic_uint generation;
} fork_safe_lock;

void lock_to_read(fork_safe_lock *lock);
void lock_to_write(fork_safe_lock *lock);
void lock_release(fork_safe_lock *lock);

/* A write lock for a change that no child may see half done: fork() waits for it to end. The
 * application may hold its own locks while it forks, so the writer must not call back into it or
 * log. */
void lock_begin_change(fork_safe_lock *lock);
void lock_end_change(fork_safe_lock *lock);

#endif
