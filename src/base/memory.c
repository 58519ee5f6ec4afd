/* Heap allocation, which checks each request against the memory that the process may use. */
#include "base/memory.h"

#include "base/error.h"
#include "base/host.h"
#include "base/machine.h"

#include <stdatomic.h>
#include <string.h>

enum { ALWAYS_ADMITTED = 64 << 20, GIB = 1 << 30 };

static _Atomic int64_t held_bytes, known_limit = ALWAYS_ADMITTED;
static _Atomic int64_t allocations_until_failure = -1;

int64_t mem_fail_after(int64_t count) { return atomic_exchange(&allocations_until_failure, count); }

void mem_count_held(int64_t bytes) { held_bytes += bytes; }

/* The limit is read again before a refusal, since it may have been raised. */
bool mem_fits(size_t bytes) {
    int64_t wanted;
    if (__builtin_add_overflow(bytes, (int64_t)held_bytes, &wanted)) return false;
    if (wanted > known_limit) known_limit = machine_memory("");
    return wanted <= known_limit;
}

pli_status mem_fail(size_t bytes) {
    if (mem_fits(bytes))
        return FAIL(PLI_ERROR_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
    return FAIL(PLI_ERROR_MEMORY,
                "out of memory: cannot allocate %zu bytes (%.2f GiB); this process may use %.2f "
                "GiB, and its tensors hold %.2f GiB",
                bytes, (double)bytes / GIB, (double)known_limit / GIB, (double)held_bytes / GIB);
}

bool mem_admit(size_t bytes) {
    if (allocations_until_failure >= 0 && allocations_until_failure-- == 0) return false;
    return mem_fits(bytes);
}

void *mem_resize(void *block, size_t count, size_t item_bytes) {
    size_t bytes;
    if (__builtin_mul_overflow(count, item_bytes, &bytes)) bytes = SIZE_MAX;
    void *resized = mem_admit(bytes) ? pli_reallocate(block, bytes ? bytes : 1) : NULL;
    if (!resized) mem_fail(bytes);
    return resized;
}

void *mem_alloc(size_t bytes) { return mem_resize(NULL, bytes, 1); }

void *mem_zeroed(size_t count, size_t item_bytes) {
    void *block = mem_resize(NULL, count, item_bytes);
    return block ? memset(block, 0, count * item_bytes) : NULL;
}

char *mem_copy_string(const char *string) {
    size_t bytes = strlen(string) + 1;
    char *copy = mem_alloc(bytes);
    return copy ? memcpy(copy, string, bytes) : NULL;
}

void mem_free(void *block) { pli_reallocate(block, 0); }

bool mem_reserve(void *items_pointer, size_t *capacity, size_t needed, size_t item_bytes) {
    if (needed <= *capacity) return true;
    size_t grown = needed > 2 * *capacity ? needed : 2 * *capacity;
    void *items;
    memcpy(&items, items_pointer, sizeof items);
    items = mem_resize(items, grown, item_bytes);
    if (!items) return false;
    memcpy(items_pointer, &items, sizeof items);
    *capacity = grown;
    return true;
}
