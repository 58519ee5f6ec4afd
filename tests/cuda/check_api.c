/* Compiles only if runtime/cuda/api.h agrees with NVIDIA's own headers. See scripts/test-cuda.sh.
 */
#include <cublasLt.h>
#include <cuda.h>
#include <nvrtc.h>

#define HAS_NVIDIA_HEADERS
#include "runtime/cuda/api.h"

#define CHECK_CONSTANT(name, value) _Static_assert(name == (value), #name);
CUDA_CONSTANTS(CHECK_CONSTANT)

#define CHECK_TYPE(name, type)                                                                     \
    _Static_assert(sizeof(name) == sizeof(type) && _Alignof(name) == _Alignof(type) &&             \
                       __builtin_classify_type(*(name *)0) == __builtin_classify_type(*(type *)0), \
                   #name);
CUDA_TYPES(CHECK_TYPE)

#define CHECK_FIELD(field)                                               \
    _Static_assert(offsetof(blas_heuristic, field) ==                    \
                       offsetof(cublasLtMatmulHeuristicResult_t, field), \
                   #field);
CHECK_FIELD(algo)
CHECK_FIELD(workspaceSize)
CHECK_FIELD(state)
CHECK_FIELD(wavesCount)

/* A name that the header turns into another is that of an older interface. */
#define SPELLING(name) #name
#define CHECK_FUNCTION(result, name, ...)                                                      \
    _Static_assert(__builtin_types_compatible_p(__typeof__(&name), result (*)(__VA_ARGS__)) && \
                       sizeof #name == sizeof SPELLING(name),                                  \
                   #name);
DRIVER_FUNCTIONS(CHECK_FUNCTION)
NVRTC_FUNCTIONS(CHECK_FUNCTION)
BLAS_FUNCTIONS(CHECK_FUNCTION)
