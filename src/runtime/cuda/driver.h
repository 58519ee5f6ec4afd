/* The GPU that the process uses, NVIDIA's libraries, and device memory. */
#ifndef PLIANT_RUNTIME_CUDA_DRIVER_H
#define PLIANT_RUNTIME_CUDA_DRIVER_H

#include "base/error.h"
#include "runtime/cuda/api.h"
#include "runtime/device.h"

typedef struct {
    DRIVER_FUNCTIONS(FUNCTION_POINTER)
} driver_functions;

typedef struct {
    BLAS_FUNCTIONS(FUNCTION_POINTER)
} blas_functions;

typedef struct {
    CUcontext context;  /* the primary one, which PyTorch uses too */
    CUstream transfers; /* for stores */
    int driver_version, architecture /* 90 for sm_90 */, processors;
    char name[128];
} gpu_facts;

/* These are filled in by cuda_open. */
extern driver_functions driver;
extern blas_functions blas;
extern gpu_facts gpu;

extern const device cuda_device;

/* Opens the driver and the GPU, or fails and names what is missing. After a success it does
 * nothing. */
pli_status cuda_open(void);

/* Opens a lib`stem`.so that suits the driver, and fills a struct of function pointers. */
pli_status cuda_open_library(const char *stem, int count, const char *const *names, void *pointers);

/* Push and pop the GPU's context. Driver calls and this folder's other functions go between
 * them. */
pli_status cuda_enter(void);
void cuda_leave(void);

pli_status cuda_status(CUresult result, const char *call);
#define DRIVER(call, ...) cuda_status(driver.call(__VA_ARGS__), #call)

static inline CUdeviceptr address_of(const void *data) { return (uintptr_t)data; }

/* ---- memory.c ---- */

/* The memory is aligned to 256 bytes, and not cleared. A failure returns NULL. */
void *cuda_allocate(size_t bytes);
void cuda_free(void *block);

/* cuda_locate returns the number of the GPU that holds `data` (ours is 0), or ON_HOST. */
enum { ON_HOST = -1 };
int cuda_locate(const void *data);

/* Allocates a result on the device. Once freed, its memory is reused only for the same `stream`. */
pli_status cuda_allocate_result(pli_tensor *result, pli_dtype dtype, int rank, const int64_t *shape,
                                CUstream stream);

/* cuda_device's functions for stores. They enter the context themselves. */
void *cuda_store_allocate(page_source *pages, size_t bytes, bool may_grow, size_t *room);
void cuda_store_release(void *block, size_t room);
pli_status cuda_store_copy(void *to, const void *from, size_t bytes);
bool cuda_store_holds(const void *data);

#endif
