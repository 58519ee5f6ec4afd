/* Integer kernels for AVX-VNNI: the dot products of AVX-512 VNNI, in AVX2's 16 registers. */
#include "kernels/isa_avx2_integer.h"

#define DOT DOT_UNSIGNED
#define INTEGER_ROWS 6
enum { INTEGER_VECTORS = 2 };

static inline ivec ivec_dot(ivec sums, ivec weights, ivec activations) {
    return (ivec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)activations);
}

#include "kernels/microkernels_integer.h"

const integer_isa integer_avx_vnni = {
    .name = "avx-vnni", .supported = cpu_has_avx_vnni, .floats = &floats_256, INTEGER_MICROKERNELS};
