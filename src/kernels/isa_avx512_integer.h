/* Vectors of 64 bytes, for the integer kernels of AVX-512 VNNI and of AMX. */
#ifndef PLIANT_KERNELS_ISA_AVX512_INTEGER_H
#define PLIANT_KERNELS_ISA_AVX512_INTEGER_H

#include "kernels/isa_avx512.h"

#include <string.h>

typedef int32_t ivec __attribute__((vector_size(64)));

static inline ivec ivec_splat(const void *four_bytes) {
    int32_t bits;
    memcpy(&bits, four_bytes, sizeof bits);
    return (ivec)_mm512_set1_epi32(bits);
}

static inline ivec ivec_lookup(const int8_t table[16], ivec codes) {
    return (ivec)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)table)),
                                     (__m512i)codes);
}

/* Each 128-bit lane gathers four rows by four columns, and then transposes them. */
static inline __attribute__((always_inline)) void ivec_interleave(const char *rows, ivec to[2]) {
    static const int8_t transposed[16] = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    const ivec squares = {0, 8, 16, 24, 1, 9, 17, 25, 2, 10, 18, 26, 3, 11, 19, 27};
#pragma GCC unroll 2
    for (int i = 0; i < 2; i++)
        to[i] = (ivec)_mm512_shuffle_epi8(
            _mm512_permutex2var_epi32(_mm512_loadu_si512(rows), (__m512i)(squares + 4 * i),
                                      _mm512_loadu_si512(rows + 64)),
            _mm512_broadcast_i32x4(_mm_loadu_si128((const void *)transposed)));
}

#endif
