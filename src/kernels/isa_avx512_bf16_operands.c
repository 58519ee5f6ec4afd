/* Makes the packed operands of AMX and of AVX512-BF16: from matrices, and from attention's scores.
 */
#include "kernels/isa_avx512_bf16.h"

#include "kernels/avx512_transpose.h"

#include <float.h>
#include <math.h>

enum { SIDE = 32 }; /* operands are packed in squares of this side: UNIT_DEPTH, and PANEL */

/* At most SIDE lines of at most SIDE contiguous elements. The rest of the square reads as zero. */
typedef struct {
    const char *data;
    pli_dtype dtype;
    int64_t line_bytes;
    int lines;
    __mmask32 elements;
} square;

INLINE __m512i round_to_bf16(__m512 low, __m512 high) {
    return (__m512i)_mm512_cvtne2ps_pbh(high, low);
}

INLINE __m512i load_line(square s, int line) {
    if (line >= s.lines) return _mm512_setzero_si512();
    const char *at = s.data + line * s.line_bytes;
    if (s.dtype == PLI_BF16) return _mm512_maskz_loadu_epi16(s.elements, at);
    return round_to_bf16(_mm512_maskz_loadu_ps((__mmask16)s.elements, at),
                         _mm512_maskz_loadu_ps((__mmask16)(s.elements >> LANES), at + 64));
}

INLINE void interleave_lines(uint16_t *to, square s) {
    for (int line = 0; line < SIDE; line += 2)
        store_interleaved(to + line * PANEL, load_line(s, line), load_line(s, line + 1));
}

/* Transposes the 16 lines from `first`, treating each as 16 pairs of elements. */
INLINE void transpose_pairs(uint16_t *to, int64_t stride, square s, int first) {
    __m512 pairs[LANES];
    FOR_UNROLLED (i, LANES) pairs[i] = (__m512)load_line(s, first + i);
    vec_transpose(pairs);
    FOR_UNROLLED (i, LANES) _mm512_storeu_si512(to + i * stride, (__m512i)pairs[i]);
}

/* The parameters that are constant while an operand is packed. */
typedef struct {
    bool is_left, along_depth; /* along_depth: whether a square's lines run along the depth */
    pli_dtype dtype;
} pack_form;

INLINE void pack_square(uint16_t *to, int64_t group_stride, int groups, square s, pack_form form) {
    _Alignas(64) uint16_t interleaved[SIDE * SIDE];
    if (!form.along_depth) interleave_lines(form.is_left ? interleaved : to, s);
    if (!form.along_depth && !form.is_left) return;
    for (int group = 0; group < groups; group++, to += group_stride) {
        if (!form.along_depth)
            transpose_pairs(to, UNIT_DEPTH,
                            (square){(const char *)(interleaved + group * SIDE), PLI_BF16,
                                     PAIR_BYTES, LANES, UINT32_MAX},
                            0);
        else if (!form.is_left)
            transpose_pairs(to, PAIR_ELEMENTS, s, group * LANES);
        else
            for (int row = 0; row < UNIT_ROWS; row++)
                _mm512_storeu_si512(to + row * UNIT_DEPTH, load_line(s, group * UNIT_ROWS + row));
    }
}

/* Copies elements that are `stride` apart into contiguous lines. */
static const char *gather(float *to, const square *s, int count, int64_t stride) {
    for (int line = 0; line < s->lines; line++) {
        const void *from = s->data + line * s->line_bytes;
        for (int i = 0; i < count; i++)
            if (s->dtype == PLI_F32)
                to[line * SIDE + i] = ((const float *)from)[i * stride];
            else
                ((uint16_t *)(to + line * SIDE))[i] = ((const uint16_t *)from)[i * stride];
    }
    return (const char *)to;
}

/* The rows of `m` are the lines, so its memory is read in order. */
INLINE void pack_squares(uint16_t *to, matrix m, pack_form form, const prefetch_list *prefetch) {
    const int64_t bytes = element_bytes(form.dtype),
                  left_stride = unit_left_stride(form.along_depth ? m.columns : m.rows);
    prefetcher ahead = prefetcher_of(prefetch, ceil_div(m.rows, SIDE) * ceil_div(m.columns, SIDE));
    for (int64_t row = 0; row < m.rows; row += SIDE)
        for (int64_t column = 0; column < m.columns; column += SIDE) {
            int count = (int)int_min(SIDE, m.columns - column);
            square s = {(const char *)m.data +
                            (row * m.row_stride + column * m.column_stride) * bytes,
                        form.dtype, m.row_stride * bytes, (int)int_min(SIDE, m.rows - row),
                        UINT32_MAX >> (SIDE - count)};
            _Alignas(64) float gathered[SIDE * SIDE];
            if (m.column_stride != 1) {
                const square scattered = s;
                s.data = gather(gathered, &scattered, count, m.column_stride);
                s.line_bytes = SIDE * sizeof(float);
            }
            prefetch_share(&ahead);
            int64_t k = form.along_depth ? column : row, first = form.along_depth ? row : column;
            if (form.is_left)
                pack_square(to + first / UNIT_ROWS * left_stride + k * UNIT_ROWS, left_stride,
                            (form.along_depth ? s.lines : count) > UNIT_ROWS ? 2 : 1, s, form);
            else
                pack_square(to + k * PANEL, SIDE, 2, s, form);
        }
}

INLINE void pack_as(uint16_t *to, matrix m, bool is_left, bool along_depth,
                    const prefetch_list *prefetch) {
    if (m.dtype == PLI_F32)
        pack_squares(to, m, (pack_form){is_left, along_depth, PLI_F32}, prefetch);
    else
        pack_squares(to, m, (pack_form){is_left, along_depth, PLI_BF16}, prefetch);
}

INLINE void pack(uint16_t *to, const matrix *from, bool is_left, const prefetch_list *prefetch) {
    if (from->row_stride == 1 && from->column_stride != 1)
        pack_as(to, transposed(*from), is_left, !is_left, prefetch);
    else
        pack_as(to, *from, is_left, is_left, prefetch);
}

void bf16_pack_left(uint16_t *to, const matrix *from) { pack(to, from, true, NULL); }

void bf16_pack_right(uint16_t *to, const matrix *from, const prefetch_list *prefetch) {
    pack(to, from, false, prefetch);
}

#include "kernels/avx512_bf16_softmax.h"

void bf16_softmax(const score_row *rows, int count, uint16_t *weights_left, softmax_stats *stats) {
    softmax(rows, count, weights_left, stats);
}

void bf16_softmax_gradient(const unit_softmax_gradient *slice) { softmax_gradient(slice); }

void bf16_zero_nonfinite(uint16_t *packed, int64_t count) { zero_nonfinite(packed, count); }
