/* Reads a right operand that is quantised, or that was packed for its transpose. */
#include "base/memory.h"
#include "kernels/integer_isa.h"
#include "kernels/matmul.h"

static void prefetch_run(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(start + at, 0, 2);
}

/* Returns a PANEL by PANEL block of a transposed weight. Blocks are far apart along the depth, but
 * the one for the next columns comes next in memory, so that one is prefetched. */
static matrix transposed_square(const isa *set, const strided *right, int64_t k, int64_t rows,
                                int64_t column, float *square) {
    const int64_t columns = int_min(PANEL, right->shape[1] - column);
    const weight_format format = right->format;
    if (!format) {
        matrix piece = submatrix(
            right, k / PANEL * right->panel_stride + column * right->strides[1], rows, columns);
        const int64_t bytes = PANEL * PANEL * element_bytes(piece.dtype);
        prefetch_run((const char *)piece.data + bytes, bytes);
        return piece;
    }
    const char *panel =
        (const char *)right->data + k / PANEL * panel_bytes(format, right->shape[1]);
    prefetch_run(panel + block_start(format, column / PANEL) + block_bytes(format),
                 header_bytes(format) + block_bytes(format));
    integer_isa_of(set)->floats->dequantize(square, panel, format, column / PANEL, 1);
    return (matrix){square, PLI_F32, rows, columns, 1, PANEL};
}

matrix right_piece(const isa *set, const strided *right, int64_t offset, int64_t k, int64_t end,
                   int64_t column, float square[PANEL * PANEL]) {
    const int64_t columns = int_min(PANEL, right->shape[right->rank - 1] - column);
    if (is_strided(right))
        return submatrix(right,
                         offset + column / PANEL * right->panel_stride +
                             k * right->strides[right->rank - 2],
                         end - k, columns);
    return transposed_square(set, right, k, int_min(PANEL, end - k), column, square);
}

void right_to_f32(const isa *set, const strided *right, int64_t k, int64_t end, int64_t column,
                  float *to) {
    if (!right->panels_cross_rows) {
        integer_isa_of(set)->floats->dequantize(to, quantized_panel(right, column), right->format,
                                                k / PANEL, ceil_div(end - k, PANEL));
        return;
    }
    _Alignas(CACHE_LINE) float square[PANEL * PANEL];
    for (; k < end; k += PANEL, to += PANEL * PANEL) {
        matrix piece = transposed_square(set, right, k, int_min(PANEL, end - k), column, square);
        for (int i = 0; piece.columns < PANEL && i < PANEL * PANEL; i++) to[i] = 0;
        set->copy(to, PANEL, &piece);
    }
}
