/* Transposes 16 by 16 elements of 32 bits, for files that have included <immintrin.h>. */
#ifndef PLIANT_KERNELS_AVX512_TRANSPOSE_H
#define PLIANT_KERNELS_AVX512_TRANSPOSE_H

/* Interleaving row i with row i + 8 rotates the 8-bit index (row, column) by one bit, so four
 * rounds swap the row and the column. */
static inline __attribute__((always_inline)) void vec_transpose(__m512 square[16]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        __m512 mixed[16];
#pragma GCC unroll 8
        for (int i = 0; i < 16; i += 2) {
            mixed[i] = _mm512_permutex2var_ps(square[i / 2], low, square[i / 2 + 8]);
            mixed[i + 1] = _mm512_permutex2var_ps(square[i / 2], high, square[i / 2 + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < 16; i++) square[i] = mixed[i];
    }
}

#endif
