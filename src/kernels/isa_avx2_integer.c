/* Integer kernels for AVX2, which multiplies bytes into 16-bit sums. */
#include "kernels/isa_avx2_integer.h"

#define DOT DOT_PAIRS
#define INTEGER_ROWS 2
enum { INTEGER_VECTORS = 4 };

/* Pins a value in a register. Otherwise GCC delays the additions and spills the products, or loads
 * a vector twice. */
static inline ivec in_register(ivec sums) {
    __asm__ volatile("" : "+x"(sums));
    return sums;
}

static inline ivec ivec_dot(ivec sums, ivec weights, ivec activations) {
    return in_register((ivec)_mm256_add_epi16(
        (__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)activations)));
}

static inline ivec ivec_add_pairs(ivec pairs) {
    return (ivec)_mm256_madd_epi16((__m256i)pairs, _mm256_set1_epi16(1));
}

static inline ivec ivec_dot_shorts(ivec a, ivec b) {
    return (ivec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

/* With the weights' signs moved to the activations, two products just fit an int16. */
static inline ivec ivec_dot_bytes(ivec sums, ivec weights, ivec activations) {
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8((__m256i)weights),
                             _mm256_sign_epi8((__m256i)activations, (__m256i)weights));
    return in_register(sums + ivec_add_pairs((ivec)pairs));
}

#include "kernels/microkernels_integer.h"

const float_kernels floats_256 = {dequantize, stream_floats};

const integer_isa integer_avx2 = {.name = "avx2", .floats = &floats_256, INTEGER_MICROKERNELS};
