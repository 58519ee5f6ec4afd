/* Vectors of 8 floats, for the kernels of AVX2 and of AVX-VNNI. */
#ifndef PLIANT_KERNELS_ISA_AVX2_H
#define PLIANT_KERNELS_ISA_AVX2_H

#include <immintrin.h>
#include <stdint.h>

enum { LANES = 8 };
typedef __m256 vec;

static inline vec vec_splat(float x) { return _mm256_set1_ps(x); }

static inline vec vec_mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

/* The broadcast costs only a load, so one shuffle does the work of a zero extension and a shift. */
static inline vec vec_load_bf16(const uint16_t *x) {
    const __m256i to_top = _mm256_setr_epi16(-1, 0x0100, -1, 0x0302, -1, 0x0504, -1, 0x0706, -1,
                                             0x0908, -1, 0x0b0a, -1, 0x0d0c, -1, 0x0f0e);
    return (vec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)x)),
                                    to_top);
}

static inline vec vec_load_f16(const uint16_t *x) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)x));
}

static inline vec vec_load_int8(const int8_t *x) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const void *)x)));
}

#endif
