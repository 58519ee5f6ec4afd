/* Multiplies many rows by one panel. A full panel with contiguous rows is read in place and
 * converted to f32 in registers; any other is first copied to a buffer. */
#include "kernels/panel.h"

#include "base/scalar.h"

static bool reads_directly(const matrix *right) {
    return right->column_stride == 1 && right->columns == PANEL;
}

void panel_multiply(const isa *set, const panel_product *product, float *buffer) {
    const matrix *right = &product->right;
    int64_t tiles = product->rows <= set->tile_rows ? 1 : ceil_div(product->rows, set->tile_rows);
    bool direct = !product->fills_buffer && reads_directly(right);
    tile_product tile = {.depth = right->rows,
                         .left = product->left,
                         .left_stride = product->left_stride,
                         .right = direct ? right->data : buffer,
                         .right_stride = direct ? right->row_stride : PANEL,
                         .result = product->result,
                         .result_stride = product->result_stride,
                         .accumulate = product->accumulate};
    if (!direct) set->copy_panel(buffer, right);

    bool is_contiguous =
        product->next_is_contiguous || (right->row_stride == PANEL && right->column_stride == 1);
    bool paced = product->next && is_contiguous;
    tile.prefetch_stride = ceil_div(product->next_row_bytes, tiles);
    for (int64_t remaining = product->rows, done = 0; done < tiles; done++) {
        /* Tiles get nearly equal heights, since a very short one would be inefficient. */
        int64_t rows = done == tiles - 1 ? remaining : ceil_div(remaining, tiles - done);
        if (paced)
            tile.prefetch = (const char *)product->next + done * tile.depth * tile.prefetch_stride;
        set->multiply[OPERAND_INDEX(direct ? right->dtype : PLI_F32)][rows](&tile);
        tile.left += rows * tile.left_stride;
        tile.result += rows * tile.result_stride;
        remaining -= rows;
    }
}
