/* Vectors of 4 floats, for the kernels of NEON. */
#ifndef PLIANT_KERNELS_ISA_NEON_H
#define PLIANT_KERNELS_ISA_NEON_H

#include <arm_neon.h>
#include <string.h>

enum { LANES = 4 };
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

#endif
