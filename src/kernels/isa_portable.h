/* The compiler's own vectors of 4 floats, for the portable kernels. */
#ifndef PLIANT_KERNELS_ISA_PORTABLE_H
#define PLIANT_KERNELS_ISA_PORTABLE_H

#include "base/scalar.h"

#undef PREFERS_SMALL_CODE
#define PREFERS_SMALL_CODE /* every build has these kernels, but few CPUs run them */

enum { LANES = 4 };
typedef float vec __attribute__((vector_size(16)));

static inline vec vec_splat(float x) { return (vec){x, x, x, x}; }

static inline vec vec_mul_add(vec a, vec b, vec c) {
#if defined(__FMA__) || defined(__aarch64__)
    return (vec){mul_add(a[0], b[0], c[0]), mul_add(a[1], b[1], c[1]), mul_add(a[2], b[2], c[2]),
                 mul_add(a[3], b[3], c[3])};
#else
    return a * b + c;
#endif
}

static inline vec vec_load_bf16(const uint16_t *x) {
    typedef uint32_t words __attribute__((vector_size(16)));
    return (vec)((words){x[0], x[1], x[2], x[3]} << 16);
}

/* If it were inlined, this function would make up a third of these kernels' code. */
static __attribute__((noinline)) vec vec_load_f16(const uint16_t *x) {
    return (vec){f16_to_f32(x[0]), f16_to_f32(x[1]), f16_to_f32(x[2]), f16_to_f32(x[3])};
}

static inline vec vec_load_int8(const int8_t *x) { return (vec){x[0], x[1], x[2], x[3]}; }

#endif
