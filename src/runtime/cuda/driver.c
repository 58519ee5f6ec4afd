/* Opens NVIDIA's driver and cuBLASLt. They and the context stay open until the process ends. */
#include "runtime/cuda/driver.h"

#include "base/fork.h"
#include "base/memory.h"
#include "pliant_cuda.h"

#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OLDEST_RELEASE = 12, NEWEST_RELEASE = 13, OLDEST_ARCHITECTURE = 80 };

driver_functions driver;
blas_functions blas;
gpu_facts gpu;

pli_status cuda_status(CUresult result, const char *call) {
    if (result == CUDA_SUCCESS) return PLI_OK;
    const char *reason = NULL;
    driver.cuGetErrorString(result, &reason);
    return pli_fail(result == CUDA_ERROR_OUT_OF_MEMORY ? PLI_ERROR_MEMORY : PLI_ERROR_DEVICE,
                    "CUDA: %s failed: %s (error %d)", call, reason ? reason : "unknown", result);
}

pli_status cuda_enter(void) { return DRIVER(cuCtxPushCurrent_v2, gpu.context); }

void cuda_leave(void) { driver.cuCtxPopCurrent_v2(&(CUcontext){NULL}); }

/* ---- Libraries ---- */

static pli_status find_functions(void *library, const char *file, int count,
                                 const char *const *names, void *pointers) {
    for (int i = 0; i < count; i++) {
        void *function = dlsym(library, names[i]);
        if (!function)
            return FAIL(PLI_ERROR_UNSUPPORTED, "%s is too old: it lacks %s", file, names[i]);
        memcpy((char *)pointers + (size_t)i * sizeof function, &function, sizeof function);
    }
    return PLI_OK;
}

static void *open_from_toolkit(const char *file) {
    const char *home = getenv("CUDA_HOME");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/lib64/%s", home && *home ? home : "/usr/local/cuda", file);
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    return library ? library : dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

pli_status cuda_open_library(const char *stem, int count, const char *const *names,
                             void *pointers) {
    int newest = (int)int_min(gpu.driver_version / 1000, NEWEST_RELEASE);
    for (int release = newest; release >= OLDEST_RELEASE; release--) {
        char file[64];
        snprintf(file, sizeof file, "lib%s.so.%d", stem, release);
        void *library = open_from_toolkit(file);
        if (library) return find_functions(library, file, count, names, pointers);
    }
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "the CUDA device needs lib%s.so.%d, from the CUDA toolkit: install that, or name "
                "its folder in CUDA_HOME or LD_LIBRARY_PATH",
                stem, newest);
}

static pli_status open_driver(void) {
    static const char file[] = "libcuda.so.1", *const names[] = {DRIVER_FUNCTIONS(FUNCTION_NAME)};
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the CUDA device needs NVIDIA's driver: %s", dlerror());
    TRY(find_functions(library, file, COUNT_OF(names), names, &driver));
    if (DRIVER(cuInit, 0) != PLI_OK)
        return FAIL(PLI_ERROR_UNSUPPORTED, "no GPU can be used: %s", pli_last_error());
    TRY(DRIVER(cuDriverGetVersion, &gpu.driver_version));
    if (gpu.driver_version / 1000 >= OLDEST_RELEASE) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "NVIDIA's driver is for CUDA %d, and Pliant needs %d or later",
                gpu.driver_version / 1000, OLDEST_RELEASE);
}

/* ---- The GPU ---- */

static pli_status describe_gpu(CUdevice first) {
    int major, minor;
    TRY(DRIVER(cuDeviceGetName, gpu.name, sizeof gpu.name, first));
    TRY(DRIVER(cuDeviceGetAttribute, &gpu.processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
               first));
    TRY(DRIVER(cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, first));
    TRY(DRIVER(cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, first));
    gpu.architecture = 10 * major + minor;
    if (gpu.architecture >= OLDEST_ARCHITECTURE) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s is sm_%d, and Pliant needs sm_%d or later", gpu.name,
                gpu.architecture, OLDEST_ARCHITECTURE);
}

static pli_status open_gpu(void) {
    static const char *const names[] = {BLAS_FUNCTIONS(FUNCTION_NAME)};
    CUdevice first;
    TRY(open_driver());
    TRY(DRIVER(cuDeviceGet, &first, 0));
    TRY(describe_gpu(first));
    TRY(cuda_open_library("cublasLt", COUNT_OF(names), names, &blas));
    if (!gpu.context) TRY(DRIVER(cuDevicePrimaryCtxRetain, &gpu.context, first));
    TRY(cuda_enter());
    pli_status status = DRIVER(cuStreamCreate, &gpu.transfers, CU_STREAM_NON_BLOCKING);
    cuda_leave();
    return status;
}

pli_status cuda_open(void) {
    static fork_safe_lock lock;
    lock_to_write(&lock);
    pli_status status = opened_gpu ? PLI_OK : open_gpu();
    if (status == PLI_OK) opened_gpu = &cuda_device;
    lock_release(&lock);
    return status;
}

const char *pli_cuda_name(void) { return cuda_open() == PLI_OK ? gpu.name : NULL; }
