/* Integer kernels for arm64 with the dot-product extension. */
#if defined(__aarch64__)
#include "kernels/isa_neon.h"

#define DOT DOT_SIGNED
#define INTEGER_ROWS 4
enum { INTEGER_VECTORS = 4 };
typedef int32x4_t ivec;

static inline ivec ivec_splat(const void *four_bytes) {
    int32_t bits;
    memcpy(&bits, four_bytes, sizeof bits);
    return vdupq_n_s32(bits);
}

static inline ivec ivec_lookup(const int8_t table[16], ivec codes) {
    return (ivec)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

static inline __attribute__((always_inline)) void ivec_interleave(const char *rows, ivec to[8]) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; half++) {
        const int8_t *from = (const int8_t *)rows + 16 * half;
        const int8x16x2_t front = vzipq_s8(vld1q_s8(from), vld1q_s8(from + 32)),
                          back = vzipq_s8(vld1q_s8(from + 64), vld1q_s8(from + 96));
#pragma GCC unroll 2
        for (int i = 0; i < 2; i++) {
            const int16x8x2_t quads = vzipq_s16((int16x8_t)front.val[i], (int16x8_t)back.val[i]);
            to[4 * half + 2 * i] = (ivec)quads.val[0];
            to[4 * half + 2 * i + 1] = (ivec)quads.val[1];
        }
    }
}

static inline ivec ivec_dot(ivec sums, ivec weights, ivec activations) {
    return vdotq_s32(sums, (int8x16_t)weights, (int8x16_t)activations);
}

#include "kernels/microkernels_integer.h"

const float_kernels floats_neon = {dequantize, stream_floats};

const integer_isa integer_neon_dot = {.name = "neon-dotprod",
                                      .supported = cpu_has_neon_dot,
                                      .floats = &floats_neon,
                                      INTEGER_MICROKERNELS};
#endif
