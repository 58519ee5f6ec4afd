/* What the two matrix units of x86-64 share. AMX and AVX512-BF16 take the same packed operands,
 * which isa_avx512_bf16_operands.c makes. */
#ifndef PLIANT_KERNELS_ISA_AVX512_BF16_H
#define PLIANT_KERNELS_ISA_AVX512_BF16_H

#include <immintrin.h>

#include "base/memory.h"
#include "kernels/matrix_unit.h"
#include "kernels/unrolling.h"

enum {
    LANES = 16,
    TILE_ELEMENTS = UNIT_ROWS * UNIT_DEPTH,
    PAIR_ELEMENTS = 2 * PANEL, /* in two interleaved rows of a right operand */
    PAIR_BYTES = 2 * PAIR_ELEMENTS,
};

void bf16_pack_left(uint16_t *to, const matrix *from);
void bf16_pack_right(uint16_t *to, const matrix *from, const prefetch_list *prefetch);
void bf16_softmax(const score_row *rows, int count, uint16_t *weights_left, softmax_stats *stats);
void bf16_softmax_gradient(const unit_softmax_gradient *slice);
void bf16_zero_nonfinite(uint16_t *packed, int64_t count);

#define BF16_OPERANDS                                                                    \
    .pack_left = bf16_pack_left, .pack_right = bf16_pack_right, .softmax = bf16_softmax, \
    .softmax_gradient = bf16_softmax_gradient, .zero_nonfinite = bf16_zero_nonfinite

/* Interleaves the first LANES columns of two rows of a panel, or the last if `half` is 1. */
INLINE __m512i interleave_rows(__m512i even, __m512i odd, int half) {
    static const uint16_t order[PAIR_ELEMENTS] = {
        0,  32, 1,  33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39, 8,  40, 9,  41, 10, 42,
        11, 43, 12, 44, 13, 45, 14, 46, 15, 47, 16, 48, 17, 49, 18, 50, 19, 51, 20, 52, 21, 53,
        22, 54, 23, 55, 24, 56, 25, 57, 26, 58, 27, 59, 28, 60, 29, 61, 30, 62, 31, 63};
    return _mm512_permutex2var_epi16(even, _mm512_loadu_si512(order + half * PANEL), odd);
}

INLINE void store_interleaved(uint16_t *to, __m512i even, __m512i odd) {
    FOR_UNROLLED (half, 2) _mm512_storeu_si512(to + half * PANEL, interleave_rows(even, odd, half));
}

/* ---- Prefetching, spread over the iterations of a loop ---- */

typedef struct {
    const prefetch_list *tile;
    int64_t done, due, share; /* bytes of each panel */
} prefetcher;

INLINE prefetcher prefetcher_of(const prefetch_list *tile, int64_t iterations) {
    return (prefetcher){tile, 0, 0, tile && iterations ? ceil_div(tile->bytes, iterations) : 0};
}

INLINE void prefetch_share(prefetcher *p) {
    if (!p->share) return;
    p->due = int_min(p->due + p->share, p->tile->bytes);
    for (; p->done < p->due; p->done += CACHE_LINE)
        for (int i = 0; i < p->tile->count; i++)
            __builtin_prefetch(p->tile->panels[i] + p->done, 0, 2);
}

#endif
