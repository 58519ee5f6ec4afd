/* Kernels for arm64, which always has NEON: 32 registers of 4 floats. */
#if defined(__aarch64__)
#include "kernels/isa_neon.h"

#include "kernels/integer_isa.h"

#define TILE_ROWS 6
enum { ACCUMULATORS = 32, STRIP_VECTORS = 4 };

static inline void vec_transpose(vec square[LANES]) {
    float32x4x2_t even = vzipq_f32(square[0], square[2]), odd = vzipq_f32(square[1], square[3]);
    float32x4x2_t low = vzipq_f32(even.val[0], odd.val[0]),
                  high = vzipq_f32(even.val[1], odd.val[1]);
    square[0] = low.val[0];
    square[1] = low.val[1];
    square[2] = high.val[0];
    square[3] = high.val[1];
}

#include "kernels/microkernels.h"

const isa isa_neon = {.name = "neon",
                      .compiler_flags = (const char *const[]){NULL},
                      .integers =
                          (const integer_isa *const[]){&integer_neon_dot, &integer_portable},
                      MICROKERNELS};
#endif
