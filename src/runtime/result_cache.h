/* Keeps the memory of freed results for later calls. A device that uses it says how much. */
#ifndef PLIANT_RUNTIME_RESULT_CACHE_H
#define PLIANT_RUNTIME_RESULT_CACHE_H

#include "base/fork.h"
#include "pliant.h"

typedef struct {
    /* The tensor starts at the first multiple of CACHE_LINE in what `allocate` returns. */
    void *(*allocate)(size_t bytes);
    void (*release)(void *data);
    /* How many unused bytes to keep beside a new block. `used` and `peak` count that block. */
    size_t (*kept_bytes)(size_t used, size_t peak);

    fork_safe_lock lock;
    struct result_block *unused; /* the latest first */
    _Atomic size_t used_bytes;
    size_t peak_bytes;
} result_cache;

/* Like tensor_allocate. A block is reused only in the `stream` that it was allocated for. */
pli_status result_cache_allocate(result_cache *cache, void *stream, pli_tensor *result,
                                 pli_dtype dtype, int rank, const int64_t *shape);

/* Releases the oldest unused blocks, until at most `limit` bytes of them are left. */
void result_cache_trim(result_cache *cache, size_t limit);

/* A result in the host's memory. */
pli_status host_allocate_result(pli_tensor *result, pli_dtype dtype, int rank,
                                const int64_t *shape);

#endif
