/* Kernels for x86-64 with AVX-512: 32 registers of 16 floats. */
#include <immintrin.h>
#include <stdint.h>

#define TILE_ROWS 12
enum { LANES = 16, ACCUMULATORS = 32, STRIP_VECTORS = 2 };
typedef __m512 vec;

static inline vec vec_splat(float x) { return _mm512_set1_ps(x); }

static inline vec vec_mul_add(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }

#define vec_max _mm512_max_ps

static inline vec vec_load_bf16(const uint16_t *x) {
    return (vec)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)x)), 16);
}

static inline vec vec_load_f16(const uint16_t *x) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)x));
}

static inline vec vec_load_int8(const int8_t *x) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)x)));
}

/* Interleaving row i with row i + 8 rotates the bits of (row, column) by one; four rounds swap
 * them. */
static inline __attribute__((always_inline)) void vec_transpose(vec square[LANES]) {
    const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
    for (int round = 0; round < 4; round++) {
        vec mixed[LANES];
#pragma GCC unroll 8
        for (int i = 0; i < LANES; i += 2) {
            mixed[i] = _mm512_permutex2var_ps(square[i / 2], low, square[i / 2 + 8]);
            mixed[i + 1] = _mm512_permutex2var_ps(square[i / 2], high, square[i / 2 + 8]);
        }
#pragma GCC unroll 16
        for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

#include "kernels/microkernels.h"

const isa isa_avx512 = {.name = "avx512",
                        .supported = cpu_has_avx512,
                        .compiler_flags =
                            (const char *const[]){"-mavx2", "-mfma", "-mf16c", "-mavx512f",
                                                  "-mavx512vl", "-mavx512dq", "-mavx512bw",
                                                  "-mprefer-vector-width=512", NULL},
                        MICROKERNELS};
