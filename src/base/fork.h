/* Locks that a child of fork() can take, whatever the parent's other threads were doing. */
#ifndef PLIANT_BASE_FORK_H
#define PLIANT_BASE_FORK_H

#include <pthread.h>
#include <stdatomic.h>

/* Differs between a process and its children, from the first call on. It is never 0. */
unsigned fork_generation(void);

/* A lock for readers and writers, which is free in a new child. Starts as {0}. */
typedef struct {
    pthread_rwlock_t lock;
    atomic_uint generation;
} fork_safe_lock;

void lock_to_read(fork_safe_lock *lock);
void lock_to_write(fork_safe_lock *lock);
void lock_release(fork_safe_lock *lock);

/* The same for a writer whose work no child may see half done: fork() waits for it. The host may
 * hold locks of its own while it forks, so the writer must not call back, nor log. */
void lock_begin_change(fork_safe_lock *lock);
void lock_end_change(fork_safe_lock *lock);

#endif
