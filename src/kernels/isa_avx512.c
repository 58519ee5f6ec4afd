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

#include "kernels/avx512_transpose.h"
#include "kernels/matrix_unit.h"
#include "kernels/microkernels.h"

static const char *const flags[] = {
    "-mavx2",     "-mfma",      "-mf16c",     "-mavx512f",
    "-mavx512vl", "-mavx512dq", "-mavx512bw", "-mprefer-vector-width=512",
    NULL};

const isa isa_avx512 = {
    .name = "avx512", .supported = cpu_has_avx512, .compiler_flags = flags, MICROKERNELS};

const isa isa_amx = {.name = "amx",
                     .supported = cpu_has_amx,
                     .compiler_flags = flags,
                     .unit = &amx_bf16,
                     MICROKERNELS};
