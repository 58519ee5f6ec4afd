/* Heap memory, with one place that refuses a request. */
#include "base/memory.h"

#include "base/error.h"
#include "base/host.h"

#include <stdatomic.h>
#include <string.h>
#include <sys/sysinfo.h>

enum { ALWAYS_ADMITTED = 64 << 20 };

static _Atomic int64_t allocations_until_failure = -1;

int64_t mem_fail_after(int64_t count) { return atomic_exchange(&allocations_until_failure, count); }

pli_status mem_fail(size_t bytes) {
    return FAIL(PLI_ERROR_MEMORY, "out of memory: cannot allocate %zu bytes", bytes);
}

bool mem_admit(size_t bytes) {
    if (allocations_until_failure >= 0 && allocations_until_failure-- == 0) return false;
    struct sysinfo machine;
    if (bytes <= ALWAYS_ADMITTED || sysinfo(&machine) != 0) return true;
    return bytes / machine.mem_unit <= machine.totalram + machine.totalswap;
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
