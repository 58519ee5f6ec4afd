/* Kernels for arm64, which always has NEON: 32 registers of 4 floats. */
#if defined(__aarch64__)
#include <arm_neon.h>
#include <string.h>

#define TILE_ROWS 6
enum { LANES = 4, ACCUMULATORS = 32, STRIP_VECTORS = 4 };
typedef float32x4_t vec;

static inline vec vec_splat(float x) { return vdupq_n_f32(x); }

static inline vec vec_mul_add(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }

static inline vec vec_load_bf16(const uint16_t *x) {
    return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(x), 16));
}

static inline vec vec_load_f16(const uint16_t *x) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(x)));
}

static inline vec vec_load_int8(const int8_t *x) {
    uint32_t four;
    memcpy(&four, x, sizeof four);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(four)))));
}

static inline void vec_transpose(vec square[LANES]) {
    float32x4x2_t even = vzipq_f32(square[0], square[2]), odd = vzipq_f32(square[1], square[3]);
    float32x4x2_t low = vzipq_f32(even.val[0], odd.val[0]),
                  high = vzipq_f32(even.val[1], odd.val[1]);
    square[0] = low.val[0];
    square[1] = low.val[1];
    square[2] = high.val[0];
    square[3] = high.val[1];
}

#include "kernels/microkernels.h"

const isa isa_neon = {.name = "neon", .compiler_flags = (const char *const[]){NULL}, MICROKERNELS};
#endif
