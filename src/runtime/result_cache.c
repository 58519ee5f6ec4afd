/* Reuses the memory of freed results. See result_cache.h. */
#include "runtime/result_cache.h"

#include "base/error.h"
#include "base/host.h"
#include "base/machine.h"
#include "base/memory.h"
#include "base/poison.h"
#include "base/scalar.h"
#include "base/tensor.h"

enum { SMALLEST_BYTES = 256 };

typedef struct result_block {
    tensor_owner owner;
    result_cache *cache;
    char *data;
    size_t bytes;
    void *stream;
    struct result_block *next;
} result_block;

void result_cache_trim(result_cache *cache, size_t limit) {
    lock_begin_change(&cache->lock);
    result_block **link = &cache->unused;
    for (size_t kept = 0; *link && (kept += (*link)->bytes) <= limit;) link = &(*link)->next;
    result_block *rest = *link;
    *link = NULL;
    lock_end_change(&cache->lock);
    while (rest) {
        result_block *block = rest;
        rest = block->next;
        cache->release(block->data);
        mem_free(block);
    }
}

/* It calls no function of the device's, so it is safe in any thread, and while the process ends. */
static void put_back(tensor_owner *owner) {
    result_block *block = (result_block *)owner;
    result_cache *cache = block->cache;
    lock_begin_change(&cache->lock);
    cache->used_bytes -= block->bytes;
    block->next = cache->unused;
    cache->unused = block;
    lock_end_change(&cache->lock);
}

/* Unlinks the smallest block that has room and would be more than half full, if there is one. */
static result_block *best_fit(result_cache *cache, size_t bytes, const void *stream) {
    result_block **best = NULL;
    size_t least = 2 * bytes;
    for (result_block **link = &cache->unused; *link && least > bytes; link = &(*link)->next)
        if ((*link)->stream == stream && (*link)->bytes >= bytes && (*link)->bytes < least) {
            best = link;
            least = (*link)->bytes;
        }
    result_block *block = best ? *best : NULL;
    if (block) *best = block->next;
    return block;
}

static size_t peak_with(const result_cache *cache, size_t used) {
    return used > cache->peak_bytes ? used : cache->peak_bytes;
}

static result_block *take_block(result_cache *cache, size_t bytes, void *stream) {
    lock_begin_change(&cache->lock);
    result_block *block = best_fit(cache, bytes, stream);
    const size_t used = cache->used_bytes + bytes, peak = peak_with(cache, used);
    lock_end_change(&cache->lock);
    if (!block) {
        result_cache_trim(cache, cache->kept_bytes(used, peak));
        if (!(block = mem_alloc(sizeof *block))) return NULL;
        *block = (result_block){{put_back}, cache, cache->allocate(bytes), bytes, stream, NULL};
    }
    if (!block->data) {
        mem_free(block);
        return NULL;
    }
    lock_begin_change(&cache->lock);
    cache->used_bytes += block->bytes;
    cache->peak_bytes = peak_with(cache, cache->used_bytes);
    lock_end_change(&cache->lock);
    return block;
}

pli_status result_cache_allocate(result_cache *cache, void *stream, pli_tensor *result,
                                 pli_dtype dtype, int rank, const int64_t *shape) {
    int64_t bytes, unit = SMALLEST_BYTES;
    TRY(shape_bytes("result", dtype, rank, shape, &bytes));
    while (unit < bytes / 8) unit *= 2; /* so that there are few sizes */
    result_block *block = take_block(cache, (size_t)round_up(int_max(bytes, 1), unit), stream);
    if (!block) return pli_last_status();
    char *data = block->data + (-(uintptr_t)block->data & (CACHE_LINE - 1));
    pli_status status = tensor_adopt(result, &block->owner, data, dtype, rank, shape);
    if (status != PLI_OK) put_back(&block->owner);
    return status;
}

/* ---- The host. malloc hands large blocks back to the system, so a training step would fault in
 * every page of its activations and gradients anew. ---- */

enum { SMALLEST_KEPT_BYTES = 128 << 10, MACHINE_SHARE = 16 };

static void *allocate_on_host(size_t bytes) { return mem_alloc(bytes + CACHE_LINE); }

static size_t up_to_the_peak(size_t used, size_t peak) { return peak - used; }

static result_cache on_host = {allocate_on_host, mem_free, .kept_bytes = up_to_the_peak};

/* A library that is unloaded takes its cache with it. */
__attribute__((destructor)) static void release_on_host(void) { result_cache_trim(&on_host, 0); }

/* An application's allocator and a sanitizer must see each block freed. */
static bool is_worth_keeping(int64_t bytes) {
    static _Atomic int64_t most;
    if (bytes < SMALLEST_KEPT_BYTES || POISONING || host_settings().reallocate) return false;
    if (!most) most = machine_memory("") / MACHINE_SHARE;
    return bytes <= most - (int64_t)on_host.used_bytes;
}

pli_status host_allocate_result(pli_tensor *result, pli_dtype dtype, int rank,
                                const int64_t *shape) {
    int64_t bytes;
    TRY(shape_bytes("result", dtype, rank, shape, &bytes));
    return is_worth_keeping(bytes)
               ? result_cache_allocate(&on_host, NULL, result, dtype, rank, shape)
               : tensor_allocate(result, dtype, rank, shape);
}
