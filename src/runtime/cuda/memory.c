/* Device memory: for stores, and for results that stay on the device. */
#include "base/memory.h"
#include "base/fork.h"
#include "base/tensor.h"
#include "runtime/cuda/driver.h"

#include <string.h>

enum { SMALLEST_BYTES = 256, GROWTH_BYTES = 1 << 20, KEPT_BYTES = 256 << 20 };

/* ---- Results. Allocating takes longer than most calls, so freed blocks are cached, up to about
 * the peak number of bytes in use. ---- */

typedef struct result_block {
    tensor_owner owner;
    void *data;
    size_t bytes;
    CUstream stream;
    struct result_block *next;
} result_block;

static struct {
    fork_safe_lock lock;
    result_block *unused; /* the latest first */
    size_t used_bytes, peak_bytes;
} results;

static void trim_cache(size_t limit) {
    lock_begin_change(&results.lock);
    result_block **link = &results.unused;
    for (size_t kept = 0; *link && (kept += (*link)->bytes) <= limit;) link = &(*link)->next;
    result_block *rest = *link;
    *link = NULL;
    lock_end_change(&results.lock);
    while (rest) {
        result_block *block = rest;
        rest = block->next;
        cuda_free(block->data);
        mem_free(block);
    }
}

/* It calls no driver function, so it is safe in any thread, and while the process ends. */
static void release_result(tensor_owner *owner) {
    result_block *block = (result_block *)owner;
    lock_begin_change(&results.lock);
    results.used_bytes -= block->bytes;
    block->next = results.unused;
    results.unused = block;
    lock_end_change(&results.lock);
}

static result_block *take_block(size_t bytes, CUstream stream) {
    lock_begin_change(&results.lock);
    result_block **link = &results.unused;
    while (*link && ((*link)->bytes != bytes || (*link)->stream != stream)) link = &(*link)->next;
    result_block *block = *link;
    if (block) *link = block->next;
    size_t limit = results.peak_bytes + KEPT_BYTES;
    lock_end_change(&results.lock);
    if (!block) {
        trim_cache(limit);
        if (!(block = mem_alloc(sizeof *block))) return NULL;
        *block = (result_block){{release_result}, cuda_allocate(bytes), bytes, stream, NULL};
    }
    if (!block->data) {
        mem_free(block);
        return NULL;
    }
    lock_begin_change(&results.lock);
    results.used_bytes += bytes;
    if (results.used_bytes > results.peak_bytes) results.peak_bytes = results.used_bytes;
    lock_end_change(&results.lock);
    return block;
}

pli_status cuda_allocate_result(pli_tensor *result, pli_dtype dtype, int rank, const int64_t *shape,
                                CUstream stream) {
    int64_t bytes, unit = SMALLEST_BYTES;
    TRY(shape_bytes("result", dtype, rank, shape, &bytes));
    while (unit < bytes / 8) unit *= 2; /* so that there are few sizes */
    result_block *block = take_block((size_t)round_up(int_max(bytes, 1), unit), stream);
    if (!block) return pli_last_status();
    pli_status status = tensor_adopt(result, &block->owner, block->data, dtype, rank, shape);
    if (status != PLI_OK) release_result(&block->owner);
    return status;
}

/* ---- Blocks ---- */

void *cuda_allocate(size_t bytes) {
    CUdeviceptr address = 0;
    bytes = bytes ? bytes : 1;
    CUresult result = driver.cuMemAlloc_v2(&address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        trim_cache(0);
        result = driver.cuMemAlloc_v2(&address, bytes);
    }
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
        pli_fail(PLI_ERROR_MEMORY, "out of memory on the GPU (%s): %zu more bytes were needed",
                 gpu.name, bytes);
    else
        cuda_status(result, "cuMemAlloc");
    void *block = NULL;
    if (result == CUDA_SUCCESS) memcpy(&block, &address, sizeof block);
    return block;
}

void cuda_free(void *block) {
    if (block) driver.cuMemFree_v2(address_of(block));
}

int cuda_locate(const void *data) {
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    unsigned type = 0;
    int ordinal = 0;
    bool is_known = data && driver.cuPointerGetAttributes(2, asked, (void *[]){&type, &ordinal},
                                                          address_of(data)) == CUDA_SUCCESS;
    return is_known && type == CU_MEMORYTYPE_DEVICE ? ordinal : ON_HOST;
}

/* ---- Stores ---- */

static pli_status finish_transfer(pli_status begun) {
    return begun == PLI_OK ? DRIVER(cuStreamSynchronize, gpu.transfers) : begun;
}

/* A KV cache grows by a few pages at a time, and an allocation costs more than a decode step. So a
 * tensor that may grow gets spare room. */
void *cuda_store_allocate(page_source *pages, size_t bytes, bool may_grow, size_t *room) {
    (void)pages;
    if (cuda_enter() != PLI_OK) return NULL;
    *room = (size_t)round_up(int_max((int64_t)bytes, 1), may_grow ? GROWTH_BYTES : 1);
    void *block = cuda_allocate(*room);
    if (block &&
        finish_transfer(DRIVER(cuMemsetD8Async, address_of(block), 0, *room, gpu.transfers))) {
        cuda_free(block);
        block = NULL;
    }
    cuda_leave();
    return block;
}

void cuda_store_release(void *block, size_t room) {
    (void)room;
    if (driver.cuCtxPushCurrent_v2(gpu.context) != CUDA_SUCCESS) return;
    cuda_free(block);
    cuda_leave();
}

pli_status cuda_store_copy(void *to, const void *from, size_t bytes) {
    if (bytes == 0) return PLI_OK;
    TRY(cuda_enter());
    pli_status status = finish_transfer(
        cuda_locate(from) == ON_HOST
            ? DRIVER(cuMemcpyHtoDAsync_v2, address_of(to), from, bytes, gpu.transfers)
        : cuda_locate(to) == ON_HOST
            ? DRIVER(cuMemcpyDtoHAsync_v2, to, address_of(from), bytes, gpu.transfers)
            : DRIVER(cuMemcpyDtoDAsync_v2, address_of(to), address_of(from), bytes, gpu.transfers));
    cuda_leave();
    return status;
}

bool cuda_store_holds(const void *data) {
    if (driver.cuCtxPushCurrent_v2(gpu.context) != CUDA_SUCCESS) return false;
    bool holds = cuda_locate(data) != ON_HOST;
    cuda_leave();
    return holds;
}
