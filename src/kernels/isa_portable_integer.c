/* Integer kernels for any CPU, in the compiler's own 128-bit vectors. */
#include "kernels/isa_portable.h"

#include <string.h>

#define DOT DOT_SIGNED
#define INTEGER_ROWS 2
enum { INTEGER_VECTORS = 2 };
typedef int32_t ivec __attribute__((vector_size(16)));

static inline ivec ivec_splat(const void *four_bytes) {
    int32_t bits;
    memcpy(&bits, four_bytes, sizeof bits);
    return (ivec){bits, bits, bits, bits};
}

static ivec ivec_lookup(const int8_t table[16], ivec codes) {
    int8_t bytes[sizeof codes];
    memcpy(bytes, &codes, sizeof codes);
    for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = table[bytes[i]];
    memcpy(&codes, bytes, sizeof codes);
    return codes;
}

static void ivec_interleave(const char *restrict rows, ivec to[restrict 8]) {
    char *bytes = (char *)to;
#pragma omp simd
    for (int64_t column = 0; column < 32; column++) {
        bytes[4 * column] = rows[column];
        bytes[4 * column + 1] = rows[32 + column];
        bytes[4 * column + 2] = rows[64 + column];
        bytes[4 * column + 3] = rows[96 + column];
    }
}

/* No activation is -128, so two products fit an int16. */
static inline ivec ivec_dot(ivec sums, ivec weights, ivec activations) {
    typedef int16_t shorts __attribute__((vector_size(16)));
    typedef uint32_t words __attribute__((vector_size(16)));
    const shorts pairs =
        ((shorts)weights >> 8) * ((shorts)activations >> 8) +
        ((shorts)((words)weights << 8) >> 8) * ((shorts)((words)activations << 8) >> 8);
    return sums + ((ivec)pairs >> 16) + ((ivec)((words)pairs << 16) >> 16);
}

#include "kernels/microkernels_integer.h"

const float_kernels floats_portable = {dequantize, stream_floats};

const integer_isa integer_portable = {
    .name = "portable", .floats = &floats_portable, INTEGER_MICROKERNELS};
