/* Device memory: for stores, and for results that stay on the device. */
#include "base/memory.h"
#include "base/tensor.h"
#include "runtime/cuda/driver.h"
#include "runtime/result_cache.h"

#include <string.h>

enum { GROWTH_BYTES = 1 << 20, KEPT_BYTES = 256 << 20 };

/* ---- Results. Allocating takes longer than most calls, so freed blocks are cached, up to about
 * the peak number of bytes in use. ---- */

static size_t kept_bytes(size_t used, size_t peak) {
    (void)used;
    return peak + KEPT_BYTES;
}

static result_cache results = {cuda_allocate, cuda_free, .kept_bytes = kept_bytes};

pli_status cuda_allocate_result(pli_tensor *result, pli_dtype dtype, int rank, const int64_t *shape,
                                CUstream stream) {
    return result_cache_allocate(&results, stream, result, dtype, rank, shape);
}

/* ---- Blocks ---- */

void *cuda_allocate(size_t bytes) {
    CUdeviceptr address = 0;
    bytes = bytes ? bytes : 1;
    CUresult result = driver.cuMemAlloc_v2(&address, bytes);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) {
        result_cache_trim(&results, 0);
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
