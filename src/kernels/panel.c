/* Few rows read a panel where it lies, widening it in registers. Many rows widen it once. */
#include "kernels/panel.h"

#include "base/scalar.h"

#include <string.h>

enum { MOST_DIRECT_TILES = 4, PREFETCH_BYTES = 2048 };

static bool reads_directly(const matrix *right, int64_t tiles) {
    if (right->column_stride != 1 || right->columns != PANEL) return false;
    return tiles <= MOST_DIRECT_TILES || (right->dtype == PLI_F32 && right->row_stride == PANEL);
}

void panel_multiply(const isa *set, const panel_product *product, float *buffer) {
    const matrix *right = &product->right;
    int64_t tiles = product->rows <= set->tile_rows ? 1 : ceil_div(product->rows, set->tile_rows);
    pli_dtype dtype = right->dtype;
    tile_product tile = {.depth = right->rows,
                         .left = product->left,
                         .right = right->data,
                         .right_stride = right->row_stride,
                         .result = product->result,
                         .result_stride = product->result_stride,
                         .accumulate = product->accumulate};
    if (!reads_directly(right, tiles)) {
        if (right->columns < PANEL) memset(buffer, 0, (size_t)right->rows * PANEL * sizeof *buffer);
        set->copy(buffer, PANEL, right);
        tile.right = buffer;
        tile.right_stride = PANEL;
        dtype = PLI_F32;
    }
    for (int64_t left = product->rows; tiles > 0; tiles--) {
        int64_t rows =
            tiles == 1 ? left : ceil_div(left, tiles); /* even heights keep every tile efficient */
        tile.upcoming =
            tiles == 1 && product->next ? product->next : (const char *)tile.right + PREFETCH_BYTES;
        set->multiply[operand_dtype_index(dtype)][rows](&tile);
        tile.left += rows * LEFT_STRIDE;
        tile.result += rows * tile.result_stride;
        left -= rows;
    }
}
