/* The part of NVIDIA's interfaces that Pliant uses, so that building it needs no toolkit.
 * tests/cuda/check_api.c compares every line of these lists with NVIDIA's own headers. */
#ifndef PLIANT_RUNTIME_CUDA_API_H
#define PLIANT_RUNTIME_CUDA_API_H

#include <stddef.h>
#include <stdint.h>

// clang-format off
#define CUDA_CONSTANTS(X) \
    X(CUDA_SUCCESS, 0) \
    X(CUDA_ERROR_INVALID_VALUE, 1) \
    X(CUDA_ERROR_OUT_OF_MEMORY, 2) \
    X(CUDA_ERROR_INVALID_CONTEXT, 201) \
    X(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75) \
    X(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76) \
    X(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, 2) \
    X(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, 9) \
    X(CU_MEMORYTYPE_DEVICE, 2) \
    X(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8) \
    X(CU_STREAM_NON_BLOCKING, 1) \
    X(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, 1) \
    X(CU_EVENT_DISABLE_TIMING, 2) \
    X(NVRTC_SUCCESS, 0) \
    X(NVRTC_ERROR_OUT_OF_MEMORY, 1) \
    X(CUBLAS_STATUS_SUCCESS, 0) \
    X(CUBLAS_STATUS_ALLOC_FAILED, 3) \
    X(CUBLAS_STATUS_NOT_SUPPORTED, 15) \
    X(CUBLAS_OP_N, 0) \
    X(CUBLAS_OP_T, 1) \
    X(CUBLAS_COMPUTE_32F, 68) \
    X(CUDA_R_32F, 0) \
    X(CUDA_R_16F, 2) \
    X(CUDA_R_16BF, 14) \
    X(CUBLASLT_MATMUL_DESC_TRANSA, 3) \
    X(CUBLASLT_MATMUL_DESC_TRANSB, 4) \
    X(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5) \
    X(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6) \
    X(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7) \
    X(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)

/* Each of NVIDIA's types, and a type that is passed in the same way. */
#define CUDA_TYPES(X) \
    X(CUresult, int) X(CUdevice, int) X(CUdeviceptr, unsigned long long) \
    X(CUdevice_attribute, int) X(CUpointer_attribute, int) X(CUfunction_attribute, int) \
    X(CUstreamCaptureMode, int) \
    X(CUcontext, struct CUctx_st *) X(CUmodule, struct CUmod_st *) X(CUfunction, struct CUfunc_st *) \
    X(CUstream, struct CUstream_st *) X(CUevent, struct CUevent_st *) \
    X(CUgraph, struct CUgraph_st *) X(CUgraphExec, struct CUgraphExec_st *) \
    X(nvrtcResult, int) X(nvrtcProgram, struct nvrtc_program *) \
    X(cublasStatus_t, int) X(cublasComputeType_t, int) X(cudaDataType_t, int) \
    X(cublasLtMatmulDescAttributes_t, int) X(cublasLtMatrixLayoutAttribute_t, int) \
    X(cublasLtMatmulPreferenceAttributes_t, int) \
    X(cublasLtHandle_t, struct blas_handle *) X(cublasLtMatmulDesc_t, struct blas_operation *) \
    X(cublasLtMatrixLayout_t, struct blas_layout *) \
    X(cublasLtMatmulPreference_t, struct blas_preference *) \
    X(cublasLtMatmulAlgo_t, blas_algorithm) X(cublasLtMatmulHeuristicResult_t, blas_heuristic)

/* Where a name ends in _v2, the symbol without that suffix is an older interface. */
#define DRIVER_FUNCTIONS(X) \
    X(CUresult, cuInit, unsigned) \
    X(CUresult, cuDriverGetVersion, int *) \
    X(CUresult, cuGetErrorString, CUresult, const char **) \
    X(CUresult, cuDeviceGet, CUdevice *, int) \
    X(CUresult, cuDeviceGetName, char *, int, CUdevice) \
    X(CUresult, cuDeviceGetAttribute, int *, CUdevice_attribute, CUdevice) \
    X(CUresult, cuDevicePrimaryCtxRetain, CUcontext *, CUdevice) \
    X(CUresult, cuCtxPushCurrent_v2, CUcontext) \
    X(CUresult, cuCtxPopCurrent_v2, CUcontext *) \
    X(CUresult, cuMemAlloc_v2, CUdeviceptr *, size_t) \
    X(CUresult, cuMemFree_v2, CUdeviceptr) \
    X(CUresult, cuMemAllocHost_v2, void **, size_t) \
    X(CUresult, cuMemFreeHost, void *) \
    X(CUresult, cuMemcpyHtoDAsync_v2, CUdeviceptr, const void *, size_t, CUstream) \
    X(CUresult, cuMemcpyDtoHAsync_v2, void *, CUdeviceptr, size_t, CUstream) \
    X(CUresult, cuMemcpyDtoDAsync_v2, CUdeviceptr, CUdeviceptr, size_t, CUstream) \
    X(CUresult, cuMemsetD8Async, CUdeviceptr, unsigned char, size_t, CUstream) \
    X(CUresult, cuPointerGetAttributes, unsigned, CUpointer_attribute *, void **, CUdeviceptr) \
    X(CUresult, cuStreamCreate, CUstream *, unsigned) \
    X(CUresult, cuStreamDestroy_v2, CUstream) \
    X(CUresult, cuStreamSynchronize, CUstream) \
    X(CUresult, cuStreamWaitEvent, CUstream, CUevent, unsigned) \
    X(CUresult, cuStreamBeginCapture_v2, CUstream, CUstreamCaptureMode) \
    X(CUresult, cuStreamEndCapture, CUstream, CUgraph *) \
    X(CUresult, cuEventCreate, CUevent *, unsigned) \
    X(CUresult, cuEventRecord, CUevent, CUstream) \
    X(CUresult, cuEventDestroy_v2, CUevent) \
    X(CUresult, cuModuleLoadData, CUmodule *, const void *) \
    X(CUresult, cuModuleUnload, CUmodule) \
    X(CUresult, cuModuleGetFunction, CUfunction *, CUmodule, const char *) \
    X(CUresult, cuFuncSetAttribute, CUfunction, CUfunction_attribute, int) \
    X(CUresult, cuLaunchKernel, CUfunction, unsigned, unsigned, unsigned, unsigned, unsigned, \
      unsigned, unsigned, CUstream, void **, void **) \
    X(CUresult, cuGraphInstantiateWithFlags, CUgraphExec *, CUgraph, unsigned long long) \
    X(CUresult, cuGraphLaunch, CUgraphExec, CUstream) \
    X(CUresult, cuGraphExecDestroy, CUgraphExec) \
    X(CUresult, cuGraphDestroy, CUgraph)

#define NVRTC_FUNCTIONS(X) \
    X(const char *, nvrtcGetErrorString, nvrtcResult) \
    X(nvrtcResult, nvrtcCreateProgram, nvrtcProgram *, const char *, const char *, int, \
      const char *const *, const char *const *) \
    X(nvrtcResult, nvrtcDestroyProgram, nvrtcProgram *) \
    X(nvrtcResult, nvrtcCompileProgram, nvrtcProgram, int, const char *const *) \
    X(nvrtcResult, nvrtcGetProgramLogSize, nvrtcProgram, size_t *) \
    X(nvrtcResult, nvrtcGetProgramLog, nvrtcProgram, char *) \
    X(nvrtcResult, nvrtcGetCUBINSize, nvrtcProgram, size_t *) \
    X(nvrtcResult, nvrtcGetCUBIN, nvrtcProgram, char *)

#define BLAS_FUNCTIONS(X) \
    X(const char *, cublasLtGetStatusString, cublasStatus_t) \
    X(cublasStatus_t, cublasLtCreate, cublasLtHandle_t *) \
    X(cublasStatus_t, cublasLtDestroy, cublasLtHandle_t) \
    X(cublasStatus_t, cublasLtMatmulDescCreate, cublasLtMatmulDesc_t *, cublasComputeType_t, \
      cudaDataType_t) \
    X(cublasStatus_t, cublasLtMatmulDescSetAttribute, cublasLtMatmulDesc_t, \
      cublasLtMatmulDescAttributes_t, const void *, size_t) \
    X(cublasStatus_t, cublasLtMatmulDescDestroy, cublasLtMatmulDesc_t) \
    X(cublasStatus_t, cublasLtMatrixLayoutCreate, cublasLtMatrixLayout_t *, cudaDataType_t, \
      uint64_t, uint64_t, int64_t) \
    X(cublasStatus_t, cublasLtMatrixLayoutSetAttribute, cublasLtMatrixLayout_t, \
      cublasLtMatrixLayoutAttribute_t, const void *, size_t) \
    X(cublasStatus_t, cublasLtMatrixLayoutDestroy, cublasLtMatrixLayout_t) \
    X(cublasStatus_t, cublasLtMatmulPreferenceCreate, cublasLtMatmulPreference_t *) \
    X(cublasStatus_t, cublasLtMatmulPreferenceSetAttribute, cublasLtMatmulPreference_t, \
      cublasLtMatmulPreferenceAttributes_t, const void *, size_t) \
    X(cublasStatus_t, cublasLtMatmulPreferenceDestroy, cublasLtMatmulPreference_t) \
    X(cublasStatus_t, cublasLtMatmulAlgoGetHeuristic, cublasLtHandle_t, cublasLtMatmulDesc_t, \
      cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, \
      cublasLtMatrixLayout_t, cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t *, \
      int *) \
    X(cublasStatus_t, cublasLtMatmul, cublasLtHandle_t, cublasLtMatmulDesc_t, const void *, \
      const void *, cublasLtMatrixLayout_t, const void *, cublasLtMatrixLayout_t, const void *, \
      const void *, cublasLtMatrixLayout_t, void *, cublasLtMatrixLayout_t, \
      const cublasLtMatmulAlgo_t *, void *, size_t, CUstream)
// clang-format on

typedef struct {
    uint64_t data[8];
} blas_algorithm;

typedef struct {
    blas_algorithm algo;
    size_t workspaceSize;
    int state;
    float wavesCount;
    int reserved[4];
} blas_heuristic;

#ifndef HAS_NVIDIA_HEADERS
#define DEFINE_CONSTANT(name, value) name = value,
#define DEFINE_TYPE(name, type) typedef type name;
enum { CUDA_CONSTANTS(DEFINE_CONSTANT) };
CUDA_TYPES(DEFINE_TYPE)
#endif

#define FUNCTION_POINTER(result, name, ...) result (*name)(__VA_ARGS__);
#define FUNCTION_NAME(result, name, ...) #name,

#endif
