/* What all CUDA kernels share. They use only the common subset of C and C++, so that the tests can
 * run them with a C compiler. Blocks have one dimension and whole warps, and all loops over work
 * are grid-stride loops, so any grid gives the same result. */
#include "base/scalar.h"
#include "kernels/quantized.h"
#include "runtime/cuda/arguments.h"

#define DEVICE static __device__ __forceinline__
#define ALL_LANES 0xffffffffU
#define MINUS_INFINITY f32_from_bits(0xff800000U)

#ifdef __cplusplus
#define LINKAGE extern "C"
#else
#define LINKAGE
#endif

extern __shared__ __align__(16) float shared_memory[];

/* Arguments are read only once per call, so without a prefetch they would come from DRAM. */
DEVICE void prefetch_later_arguments(const void *own) {
#ifdef __CUDA_ARCH__
    if (blockIdx.x == 0 && threadIdx.x < PREFETCHED_LINES)
        asm volatile(
            "prefetch.L2 [%0];" ::"l"((const char *)own + (threadIdx.x + 1) * ARGUMENT_ALIGNMENT));
#endif
}

/* Defines a kernel, whose body sees `a` and `status`. */
#define KERNEL(name, type, threads)                                           \
    DEVICE void name##_body(const type *a, uint64_t *status);                 \
    LINKAGE __global__ void __launch_bounds__(threads)                        \
        name(const type *__restrict__ a, uint64_t *status) {                  \
        __builtin_assume(blockDim.x <= (threads));                            \
        prefetch_later_arguments(a);                                          \
        if (*(volatile uint64_t *)status >= a->order) name##_body(a, status); \
    }                                                                         \
    DEVICE void name##_body(const type *a, uint64_t *status)

DEVICE int lane_index(void) { return (int)threadIdx.x % WARP; }
DEVICE int warp_index(void) { return (int)threadIdx.x / WARP; }
DEVICE int64_t grid_thread(void) { return (int64_t)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int64_t grid_threads(void) { return (int64_t)gridDim.x * blockDim.x; }

#define FOR_EACH_THREAD(i, count) for (int64_t i = grid_thread(); i < (count); i += grid_threads())
#define FOR_EACH_WARP(i, count) \
    for (int64_t i = grid_thread() / WARP; i < (count); i += grid_threads() / WARP)
#define FOR_UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

/* ---- Exchanging values between threads ---- */

/* Returns the value of thread `threadIdx.x ^ distance`. If the distance is WARP or more, the whole
 * block must call it, and needs 8 bytes of shared memory for each thread. */
#define DEFINE_SHUFFLE_XOR(type)                                                 \
    DEVICE type shuffle_xor_##type(type value, int distance) {                   \
        if (distance < WARP) return __shfl_xor_sync(ALL_LANES, value, distance); \
        type *values = (type *)shared_memory;                                    \
        __syncthreads();                                                         \
        values[threadIdx.x] = value;                                             \
        __syncthreads();                                                         \
        return values[threadIdx.x ^ distance];                                   \
    }
DEFINE_SHUFFLE_XOR(int8_t)
DEFINE_SHUFFLE_XOR(int16_t)
DEFINE_SHUFFLE_XOR(int32_t)
DEFINE_SHUFFLE_XOR(int64_t)
DEFINE_SHUFFLE_XOR(uint8_t)
DEFINE_SHUFFLE_XOR(uint16_t)
DEFINE_SHUFFLE_XOR(uint32_t)
DEFINE_SHUFFLE_XOR(uint64_t)
DEFINE_SHUFFLE_XOR(float)
DEFINE_SHUFFLE_XOR(double)

/* These reduce over `team` threads: a warp or a block. The maximum ignores NaN. */
DEVICE float team_sum(float x, int team) {
    for (int distance = team / 2; distance > 0; distance /= 2) x += shuffle_xor_float(x, distance);
    return x;
}

DEVICE float team_max(float x, int team) {
    for (int distance = team / 2; distance > 0; distance /= 2)
        x = fmaxf(x, shuffle_xor_float(x, distance));
    return x;
}

/* ---- Vectors ---- */

#define DEFINE_FOUR(type, alignment)      \
    typedef struct __align__(alignment) { \
        type at[VECTOR];                  \
    }                                     \
    four_##type;
DEFINE_FOUR(int8_t, 4)
DEFINE_FOUR(int16_t, 8)
DEFINE_FOUR(int32_t, 16)
DEFINE_FOUR(int64_t, 16)
DEFINE_FOUR(uint8_t, 4)
DEFINE_FOUR(uint16_t, 8)
DEFINE_FOUR(uint32_t, 16)
DEFINE_FOUR(uint64_t, 16)
DEFINE_FOUR(float, 16)
DEFINE_FOUR(double, 16)

typedef struct {
    float at[PACKED];
} packed_floats;

DEVICE float widen(uint32_t bits, int dtype) {
    return dtype == OF_BF16 ? bf16_to_f32((uint16_t)bits) : f16_to_f32((uint16_t)bits);
}

DEVICE float load_real(const void *data, int dtype, int64_t index) {
    if (dtype == OF_F32) return ((const float *)data)[index];
    return widen(((const uint16_t *)data)[index], dtype);
}

/* The address must be a multiple of 16. */
DEVICE packed_floats load_packed(const void *data, int dtype, int64_t index) {
    packed_floats loaded;
    if (dtype == OF_F32) {
        const four_float *at = (const four_float *)((const float *)data + index);
        const four_float low = at[0], high = at[1];
        FOR_UNROLLED (i, VECTOR) {
            loaded.at[i] = low.at[i];
            loaded.at[VECTOR + i] = high.at[i];
        }
        return loaded;
    }
    const four_int32_t pairs = *(const four_int32_t *)((const uint16_t *)data + index);
    FOR_UNROLLED (i, VECTOR) {
        loaded.at[2 * i] = widen((uint32_t)pairs.at[i], dtype);
        loaded.at[2 * i + 1] = widen((uint32_t)pairs.at[i] >> 16, dtype);
    }
    return loaded;
}

/* Converts a row-major index to an offset in a strided view. */
DEVICE int64_t offset_in(const axes_view *axes, int64_t index) {
    int64_t offset = 0;
    for (int axis = (int)axes->rank - 1; axis > 0; axis--) {
        offset += index % axes->shape[axis] * axes->strides[axis];
        index /= axes->shape[axis];
    }
    return offset + index * axes->strides[0];
}

/* ---- Reading a product. If it has several planes, the smaller ones are added first. ---- */

DEVICE float product_at(const product_view *p, int64_t row, int64_t column) {
    const float *at = p->data + row * p->planes * p->stride + column;
    return p->planes == 1 ? *at : at[0] + (at[p->stride] + at[2 * p->stride]);
}

DEVICE four_float four_products_at(const product_view *p, int64_t row, int64_t column) {
    const four_float *at = (const four_float *)(p->data + row * p->planes * p->stride + column);
    four_float sum = *at;
    if (p->planes == 1) return sum;
    const four_float middle = at[p->stride / VECTOR], low = at[2 * p->stride / VECTOR];
    FOR_UNROLLED (i, VECTOR) sum.at[i] += middle.at[i] + low.at[i];
    return sum;
}

/* ---- For generated nests ---- */

DEVICE int64_t nest_word(const nest_arguments *a, int index) {
    return ((const int64_t *)(a + 1))[index];
}

#define JOIN_AGAIN(a, b) a##b
#define JOIN(a, b) JOIN_AGAIN(a, b)
#define NAMED_KERNEL(name, type, threads) KERNEL(name, type, threads)
#define NEST(threads) NAMED_KERNEL(JOIN(nest, NUMBER), nest_arguments, threads)
#define EPILOGUE                                                                             \
    DEVICE void JOIN(epilogue, NUMBER)(const nest_arguments *a, int64_t row, int64_t column, \
                                       float product)

/* The threads that cooperate on one item. A block has `teams` of them, and this thread is number
 * `member` of team number `index`. */
typedef struct {
    int size, member_stride, member, index, teams;
} thread_team;

DEVICE thread_team team_of(const nest_arguments *a) {
    const int thread = (int)threadIdx.x;
    thread_team team = {a->team, a->member_stride, thread / a->member_stride % a->team,
                        a->member_stride > 1 ? thread % a->member_stride : thread / a->team,
                        (int)blockDim.x / a->team};
    return team;
}

/* Hashes an address to the warp that applies its updates. `warps` is a power of two. */
DEVICE int owner_of(int64_t address, int warps) {
    return (int)(((uint64_t)address * 0x9e3779b97f4a7c15ULL) >> 40) & (warps - 1);
}
