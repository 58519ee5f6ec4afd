/* The kernels before and after a matmul: packing an operand, and storing the result. */

/* Splits x into three bf16 numbers whose sum is x. It truncates, since rounding could overflow. */
DEVICE void store_planes(uint16_t *to, int64_t stride, float x) {
    const int is_finite = fabsf(x) < -MINUS_INFINITY;
    FOR_UNROLLED (plane, PLANES) {
        const uint16_t part = is_finite ? (uint16_t)(f32_bits(x) >> 16) : f32_to_bf16(x);
        to[plane * stride] = part;
        x = is_finite ? x - bf16_to_f32(part) : 0;
    }
}

KERNEL(pack_rows, pack_arguments, BLOCK_THREADS) {
    const int64_t width = a->padded_columns;
    FOR_EACH_THREAD (i, a->rows * width) {
        const int64_t row = i / width, column = i % width, start = offset_in(&a->row_axes, row);
        const int64_t index = start + column * a->column_stride;
        if (a->to_dtype == a->from_dtype && a->to_dtype != OF_F32) {
            ((uint16_t *)a->to)[i] = column < a->columns ? ((const uint16_t *)a->from)[index] : 0;
            continue;
        }
        float x = 0;
        if (column < a->columns)
            x = !a->format ? load_real(a->from, (int)a->from_dtype, index)
                : a->panels_cross_rows
                    ? quantized_weight(a->from, a->format, a->columns, row, column)
                    : quantized_weight(a->from, a->format, a->rows, column, row);
        if (a->planes == 1)
            ((float *)a->to)[i] = x;
        else
            store_planes((uint16_t *)a->to + row * PLANES * width + column, width, x);
    }
}

KERNEL(store_product, store_arguments, BLOCK_THREADS) {
    FOR_EACH_THREAD (i, a->rows * a->columns) {
        const int64_t row = i / a->columns, column = i % a->columns;
        const float x = product_at(&a->product, row, column);
        float *to = a->to + row * a->stride + column;
        *to = a->adds ? *to + x : x;
    }
}
