/* Vectors of 32 bytes, for the integer kernels of AVX2 and of AVX-VNNI. */
#ifndef PLIANT_KERNELS_ISA_AVX2_INTEGER_H
#define PLIANT_KERNELS_ISA_AVX2_INTEGER_H

#include "kernels/isa_avx2.h"

#include <string.h>

typedef int32_t ivec __attribute__((vector_size(32)));

/* A broadcast of a float costs only a load on every core, unlike that of an integer. */
static inline ivec ivec_splat(const void *four_bytes) {
    float bits;
    memcpy(&bits, four_bytes, sizeof bits);
    return (ivec)_mm256_set1_ps(bits);
}

static inline ivec ivec_lookup(const int8_t table[16], ivec codes) {
    return (ivec)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)table)), (__m256i)codes);
}

static inline __attribute__((always_inline)) void ivec_interleave(const char *rows, ivec to[4]) {
    const __m256i *from = (const void *)rows;
    const __m256i a = _mm256_loadu_si256(from), b = _mm256_loadu_si256(from + 1),
                  c = _mm256_loadu_si256(from + 2), d = _mm256_loadu_si256(from + 3);
#pragma GCC unroll 2
    for (int i = 0; i < 2; i++) {
        __m256i front = i ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b),
                back = i ? _mm256_unpackhi_epi8(c, d) : _mm256_unpacklo_epi8(c, d);
        to[2 * i] = (ivec)_mm256_unpacklo_epi16(front, back);
        to[2 * i + 1] = (ivec)_mm256_unpackhi_epi16(front, back);
    }
}

/* ivec_interleave leaves the four columns from 4i and the four from 16 + 4i in vector i. Moving
 * data between 128-bit lanes is slow, so a kernel may reorder only its final sums. */
#define ivec_order_columns ivec_order_columns
static inline __attribute__((always_inline)) void ivec_order_columns(ivec vectors[4]) {
    const __m256i from[] = {(__m256i)vectors[0], (__m256i)vectors[1], (__m256i)vectors[2],
                            (__m256i)vectors[3]};
#pragma GCC unroll 2
    for (int i = 0; i < 2; i++) {
        const __m256i a = from[2 * i], b = from[2 * i + 1];
        vectors[i] = (ivec)_mm256_inserti128_si256(a, _mm256_castsi256_si128(b), 1);
        vectors[i + 2] = (ivec)_mm256_blend_epi32(
            _mm256_castsi128_si256(_mm256_extracti128_si256(a, 1)), b, 0xf0);
    }
}

#endif
