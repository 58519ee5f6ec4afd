/* How both matrix units of x86-64 stream a right operand with contiguous columns. Each lane of a
 * vector follows a run of whole columns, which is one long stream of memory. */
#ifndef PLIANT_KERNELS_BF16_LANES_H
#define PLIANT_KERNELS_BF16_LANES_H

#include "kernels/isa_avx512_bf16.h"

#include "kernels/avx512_transpose.h"

enum { LANE_PREFETCH_BYTES = 512 };

/* Multiplies a stream's left operand by LANES columns that are `stride` apart. */
typedef void lanes_function(const unit_stream *p, const uint16_t *columns, int64_t stride,
                            float sums[UNIT_ROWS][LANES]);

/* Loads the first depth block of LANES columns, as half of a packed right operand. */
INLINE void load_pairs(__m512 pairs[LANES], const uint16_t *columns, int64_t stride,
                       int64_t depth) {
    const __mmask32 live = UINT32_MAX >> (UNIT_DEPTH - int_min(depth, UNIT_DEPTH));
    FOR_UNROLLED (i, LANES) {
        pairs[i] = (__m512)_mm512_maskz_loadu_epi16(live, columns + i * stride);
        __builtin_prefetch((const char *)(columns + i * stride) + LANE_PREFETCH_BYTES);
    }
    vec_transpose(pairs);
}

INLINE void stream_lanes(const unit_stream *p, lanes_function *multiply_lanes) {
    const int64_t stride = p->panel_stride / PANEL;
    /* Streams that are an odd number of columns apart seldom collide in one set of the cache. */
    for (int64_t done = 0, all = p->panels * PANEL / LANES, run; done < all; done += run) {
        run = (all - done - 1) | 1;
        for (int64_t column = done * LANES; column < done * LANES + run; column++) {
            _Alignas(CACHE_LINE) float sums[UNIT_ROWS][LANES];
            multiply_lanes(p, p->right + column * stride, run * stride, sums);
            for (int64_t row = 0; row < p->rows; row++)
                FOR_UNROLLED (i, LANES)
                    p->result[row * p->result_stride + column + i * run] = sums[row][i];
        }
    }
}

#endif
