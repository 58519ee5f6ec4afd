/* Kernels for x86-64 with AVX2, FMA and F16C: 16 registers of 8 floats. */
#include "kernels/isa_avx2.h"

#include "kernels/integer_isa.h"

#define TILE_ROWS 6
enum { ACCUMULATORS = 16, STRIP_VECTORS = 2 };

/* When GCC is free to choose among the three forms of this instruction and to reorder them, it
 * moves sums between registers and spills some. */
#define vec_accumulate vec_accumulate
static inline vec vec_accumulate(vec a, vec b, vec c) {
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(c) : "x"(a), "x"(b));
    return c;
}

#define vec_max _mm256_max_ps
#define vec_stream _mm256_stream_ps
#define finish_streams _mm_sfence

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
                      .prefers_one_stream = cpu_prefers_one_stream,
                      .integers = (const integer_isa *const[]){&integer_avx_vnni, &integer_avx2},
                      .compiler_flags = (const char *const[]){"-mavx2", "-mfma", "-mf16c", NULL},
                      MICROKERNELS};
