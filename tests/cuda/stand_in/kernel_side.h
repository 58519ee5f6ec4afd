/* CUDA's extensions in C. The stand-in for NVRTC puts this before each source. */
#ifndef PLIANT_TESTS_STAND_IN_KERNEL_SIDE_H
#define PLIANT_TESTS_STAND_IN_KERNEL_SIDE_H

typedef struct {
    unsigned x, y, z;
} stand_in_index;

extern stand_in_index threadIdx, blockIdx, blockDim, gridDim;
extern float (*stand_in_shared)[];

/* Waits for the whole warp, and returns each lane's value. `line` identifies the call site. */
const unsigned long long *stand_in_exchange(unsigned mask, unsigned long long value, int line);
void stand_in_warp_barrier(unsigned mask, int line);
void stand_in_barrier(int line);
void stand_in_access(const volatile void *address, unsigned long bytes, int is_write);
void stand_in_kernel_fault(const char *what);

#ifdef STAND_IN_KERNEL

#define __global__ __attribute__((visibility("default")))
#define __device__
#define __shared__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? (void)0 : stand_in_kernel_fault(#condition))
#define shared_memory (*stand_in_shared)

#define __syncthreads() stand_in_barrier(__LINE__)
#define __syncwarp(mask) stand_in_warp_barrier(mask, __LINE__)
#define __ffs __builtin_ffs

#define STAND_IN_LANE ((int)threadIdx.x % 32)
#define __shfl_sync(mask, x, lane)                                             \
    ({                                                                         \
        union {                                                                \
            unsigned long long bits;                                           \
            __typeof__((x) + 0) value;                                         \
        } word_ = {0};                                                         \
        word_.value = x;                                                       \
        word_.bits = stand_in_exchange(mask, word_.bits, __LINE__)[(lane)&31]; \
        word_.value;                                                           \
    })
#define __shfl_xor_sync(mask, x, bits) __shfl_sync(mask, x, STAND_IN_LANE ^ (bits))
#define __shfl_up_sync(mask, x, by) \
    __shfl_sync(mask, x, STAND_IN_LANE - (STAND_IN_LANE >= (by) ? (by) : 0))
#define __ballot_sync(mask, condition) \
    stand_in_ballot(stand_in_exchange(mask, !!(condition), __LINE__))

__attribute__((no_sanitize("thread"))) static inline unsigned
stand_in_ballot(const unsigned long long *votes) {
    unsigned all = 0;
    for (int lane = 0; lane < 32; lane++) all |= (unsigned)votes[lane] << lane;
    return all;
}

static inline void atomicMin(unsigned long long *place, unsigned long long value) {
    if (value < *place) *place = value;
}

#define STAND_IN_OVERLOAD(name, x) \
    _Generic((x), float : __builtin_##name##f(x), default : __builtin_##name(x))
#define fabs(x) STAND_IN_OVERLOAD(fabs, x)
#define floor(x) STAND_IN_OVERLOAD(floor, x)
#define ceil(x) STAND_IN_OVERLOAD(ceil, x)
#define rint(x) STAND_IN_OVERLOAD(rint, x)
#define sqrt(x) STAND_IN_OVERLOAD(sqrt, x)
#define sin(x) STAND_IN_OVERLOAD(sin, x)
#define cos(x) STAND_IN_OVERLOAD(cos, x)
#define exp(x) STAND_IN_OVERLOAD(exp, x)
#define log(x) STAND_IN_OVERLOAD(log, x)
#define tanh(x) STAND_IN_OVERLOAD(tanh, x)
#define erf(x) STAND_IN_OVERLOAD(erf, x)
#define erfc(x) STAND_IN_OVERLOAD(erfc, x)
#define cbrt(x) STAND_IN_OVERLOAD(cbrt, x)
#define lgamma(x) STAND_IN_OVERLOAD(lgamma, x)
#define log1p(x) STAND_IN_OVERLOAD(log1p, x)
#define atan2(x, y) _Generic((x), float : __builtin_atan2f(x, y), default : __builtin_atan2(x, y))
#define pow(x, y) _Generic((x), float : __builtin_powf(x, y), default : __builtin_pow(x, y))
#define expf __builtin_expf
#define logf __builtin_logf
#define fabsf __builtin_fabsf
#define fmaxf __builtin_fmaxf
#define fmaf __builtin_fmaf

/* The compiler's sanitizers call these at each access. None of their own libraries is linked. */
#define STAND_IN_HOOK(name) __attribute__((no_sanitize("thread"), used)) void stand_in##name
#define STAND_IN_DEFINE(name, parameters, action)                                        \
    __attribute__((no_sanitize("thread"),                                                \
                   visibility("hidden"))) void stand_in##name parameters __asm__(#name); \
    STAND_IN_HOOK(name) parameters { action; }
#define STAND_IN_ACCESSES(kind, writes)                                             \
    STAND_IN_DEFINE(__tsan_##kind##1, (void *at), stand_in_access(at, 1, writes))   \
    STAND_IN_DEFINE(__tsan_##kind##2, (void *at), stand_in_access(at, 2, writes))   \
    STAND_IN_DEFINE(__tsan_##kind##4, (void *at), stand_in_access(at, 4, writes))   \
    STAND_IN_DEFINE(__tsan_##kind##8, (void *at), stand_in_access(at, 8, writes))   \
    STAND_IN_DEFINE(__tsan_##kind##16, (void *at), stand_in_access(at, 16, writes)) \
    STAND_IN_DEFINE(__tsan_##kind##_range, (void *at, unsigned long bytes),         \
                    stand_in_access(at, bytes, writes))
STAND_IN_ACCESSES(read, 0)
STAND_IN_ACCESSES(write, 1)
STAND_IN_DEFINE(__tsan_init, (void), (void)0)
STAND_IN_DEFINE(__tsan_func_entry, (void *caller), (void)0)
STAND_IN_DEFINE(__tsan_func_exit, (void), (void)0)
STAND_IN_DEFINE(__ubsan_handle_type_mismatch_v1, (void *type, void *at),
                stand_in_kernel_fault("a misaligned access"))

#endif
#endif
