/* Kernels for x86-64 with AVX2, FMA and F16C: 16 registers of 8 floats. */
#include <immintrin.h>
#include <stdint.h>

#define TILE_ROWS 6
enum { LANES = 8, ACCUMULATORS = 16, STRIP_VECTORS = 2 };
typedef __m256 vec;

static inline vec vec_splat(float x) { return _mm256_set1_ps(x); }

static inline vec vec_mul_add(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }

/* Left to choose among the three forms of this instruction, and to reorder them, GCC moves sums
 * between registers and spills some. */
#define vec_accumulate vec_accumulate
static inline vec vec_accumulate(vec a, vec b, vec c) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

#define vec_max _mm256_max_ps

/* A broadcast is only a load, so one shuffle widens where an extension and a shift would. */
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

static inline __attribute__((always_inline)) void vec_transpose(vec square[LANES]) {
    vec quads[LANES]; /* quads[i + j] has columns j and j + 4 of rows i to i + 3 */
#pragma GCC unroll 2
    for (int i = 0; i < LANES; i += 4) {
        vec a = _mm256_unpacklo_ps(square[i], square[i + 1]),
            b = _mm256_unpacklo_ps(square[i + 2], square[i + 3]);
        vec c = _mm256_unpackhi_ps(square[i], square[i + 1]),
            d = _mm256_unpackhi_ps(square[i + 2], square[i + 3]);
        quads[i] = _mm256_shuffle_ps(a, b, 0x44);
        quads[i + 1] = _mm256_shuffle_ps(a, b, 0xee);
        quads[i + 2] = _mm256_shuffle_ps(c, d, 0x44);
        quads[i + 3] = _mm256_shuffle_ps(c, d, 0xee);
    }
#pragma GCC unroll 4
    for (int j = 0; j < 4; j++) {
        square[j] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x20);
        square[j + 4] = _mm256_permute2f128_ps(quads[j], quads[j + 4], 0x31);
    }
}

#include "kernels/microkernels.h"

const isa isa_avx2 = {.name = "avx2",
                      .supported = cpu_has_avx2,

                      .compiler_flags = (const char *const[]){"-mavx2", "-mfma", "-mf16c", NULL},
                      MICROKERNELS};
