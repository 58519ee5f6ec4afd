/* Kernels for any CPU, in the compiler's own 128-bit vectors. */
#include "kernels/isa_portable.h"

#include "kernels/integer_isa.h"

#define TILE_ROWS 6
enum { ACCUMULATORS = 16, STRIP_VECTORS = 2 };

static inline void vec_transpose(vec square[LANES]) {
    vec a = square[0], b = square[1], c = square[2], d = square[3];
    for (int i = 0; i < LANES; i++) square[i] = (vec){a[i], b[i], c[i], d[i]};
}

#include "kernels/microkernels.h"

const isa isa_portable = {.name = "portable",
                          .compiler_flags = (const char *const[]){NULL},
                          .integers = (const integer_isa *const[]){&integer_portable},
                          MICROKERNELS};
