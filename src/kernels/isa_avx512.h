/* Vectors of 16 floats, for the kernels of AVX-512 and of AMX. */
#ifndef PLIANT_KERNELS_ISA_AVX512_H
#define PLIANT_KERNELS_ISA_AVX512_H

#include <immintrin.h>
#include <stdint.h>

enum { LANES = 16 };
typedef __m512 vec;

static inline vec vec_splat(float x) { return _mm512_set1_ps(x); }

static inline vec vec_mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

static inline vec vec_load_bf16(const uint16_t *x) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)x)), 16);
}

static inline vec vec_load_f16(const uint16_t *x) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)x));
}

static inline vec vec_load_int8(const int8_t *x) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)x)));
}

#endif
