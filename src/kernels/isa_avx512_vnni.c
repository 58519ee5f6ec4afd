/* Integer kernels for AVX-512 VNNI. */
#include "kernels/isa_avx512_integer.h"

#define DOT DOT_UNSIGNED
#define INTEGER_ROWS 6 /* so that both the integer sums and the totals stay in registers */
enum { INTEGER_VECTORS = 2 };

static inline ivec ivec_dot(ivec sums, ivec weights, ivec activations) {
    return (ivec)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights, (__m512i)activations);
}

#include "kernels/microkernels_integer.h"

const float_kernels floats_512 = {dequantize, stream_floats};

const integer_isa integer_avx512_vnni = {.name = "avx512-vnni",
                                         .supported = cpu_has_avx512_vnni,
                                         .floats = &floats_512,
                                         INTEGER_MICROKERNELS};
