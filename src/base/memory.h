/* All heap memory goes through here. A failure returns NULL and sets the thread's error. */
#ifndef PLIANT_BASE_MEMORY_H
#define PLIANT_BASE_MEMORY_H

#include "pliant.h"

enum { CACHE_LINE = 64 };

#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))

void *mem_alloc(size_t bytes);
void *mem_zeroed(size_t count, size_t item_bytes);
/* On failure, `block` stays valid. */
void *mem_resize(void *block, size_t count, size_t item_bytes);
char *mem_copy_string(const char *string);
void mem_free(void *block);

/* Makes room for `needed` items in the array at *items_pointer, growing it geometrically. */
bool mem_reserve(void *items_pointer, size_t *capacity, size_t needed, size_t item_bytes);

/* Sets the thread's error for a failed request, and returns PLI_ERROR_MEMORY. */
pli_status mem_fail(size_t bytes);

/* Whether this many bytes, added to those that tensors hold, fit the machine and the cgroup. Linux
 * overcommits: it would grant them anyway, and kill the process once they are touched. */
bool mem_fits(size_t bytes);

/* Whether an allocation may go ahead: it fits, and no test has made it fail. */
bool mem_admit(size_t bytes);

/* Adds to the count of bytes that tensors hold. `bytes` is negative when they are freed. */
void mem_count_held(int64_t bytes);

/* For tests: lets `count` more allocations succeed, then fails one. A negative count turns this
 * off. Returns what was left of the previous count. */
int64_t mem_fail_after(int64_t count);

#endif
