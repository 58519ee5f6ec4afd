/* Reads a right operand that is quantised, or that was packed for its transpose. */
#include "base/memory.h"
#include "kernels/integer_isa.h"
#include "kernels/matmul.h"

static void prefetch_run(const char *start, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += CACHE_LINE) __builtin_prefetch(start + at, 0, 2);
}

/* For quantised weights in panels of rows. A window's panels are as far apart as its matrix's. */
static const char *row_panel(const strided *right, int64_t row) {
    return (const char *)right->data +
           row / PANEL * panel_bytes(right->format, right->shape[1] + right->skipped_columns);
}

strided right_window(const strided *right, int64_t row, int64_t rows, int64_t column,
                     int64_t columns) {
    strided window = *right;
    window.shape[0] = rows;
    window.shape[1] = columns;
    if (rows == 0) return window;
    window.skipped_rows = row % PANEL;
    window.skipped_columns = right->shape[1] - columns;
    if (right->format)
        window.data =
            (void *)(right->panels_cross_rows
                         ? row_panel(right, row) + header_start(right->format, column / PANEL)
                         : quantized_panel(right, column));
    else
        window.data =
            element_at(right->data, right->dtype,
                       right->panels_cross_rows
                           ? row / PANEL * right->panel_stride + column * right->strides[1]
                           : column / PANEL * right->panel_stride + row * right->strides[0]);
    return window;
}

/* Returns a PANEL by PANEL block of a transposed weight. Blocks are far apart along the depth, but
 * the one for the next columns comes next in memory, so that one is prefetched. */
static matrix stored_square(const isa *set, const strided *right, int64_t k, int64_t rows,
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
    const char *panel = row_panel(right, k);
    prefetch_run(panel + block_start(format, column / PANEL) + block_bytes(format),
                 header_bytes(format) + block_bytes(format));
    integer_isa_of(set)->floats->dequantize(square, panel, format, column / PANEL, 1);
    return (matrix){square, PLI_F32, rows, columns, 1, PANEL};
}

/* A window that begins within a panel takes each of its squares from two that are stored. */
static matrix transposed_square(const isa *set, const strided *right, int64_t k, int64_t rows,
                                int64_t column, float *square) {
    if (!right->skipped_rows) return stored_square(set, right, k, rows, column, square);
    _Alignas(CACHE_LINE) float stored[PANEL * PANEL];
    for (int64_t done = 0, skipped = right->skipped_rows; done < rows; k += PANEL, skipped = 0) {
        const int64_t count = int_min(PANEL - skipped, rows - done);
        matrix part = transposed(stored_square(set, right, k, count, column, stored));
        part.data = element_at(part.data, part.dtype, skipped * part.column_stride);
        set->copy(square + done, PANEL, &part);
        done += count;
    }
    return (matrix){square, PLI_F32, rows, int_min(PANEL, right->shape[1] - column), 1, PANEL};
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
