/* Matrices in int8 panels, as base/scalar.h describes them. */
#include "base/error.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "runtime/store.h"

#include <math.h>
#include <string.h>

_Static_assert((int)QUANTIZED_SIDE == (int)PANEL, "a block is as wide as a panel");

enum { LARGEST_BYTE = 127 };

int64_t quantized_panel_stride(const int64_t shape[2], int axis) {
    return PANEL * round_up(shape[1 - axis], QUANTIZED_SIDE);
}

size_t quantized_bytes(const int64_t shape[2], int axis) {
    return (size_t)quantized_block(ceil_div(shape[axis], PANEL) *
                                   quantized_panel_stride(shape, axis));
}

/* Rounded up, so that no byte overflows. */
static uint16_t scale_for(float largest) {
    return (uint16_t)((f32_bits(largest / LARGEST_BYTE) + 0xffff) >> 16);
}

static bool quantize_block(char *block, float values[QUANTIZED_SIDE][PANEL]) {
    float largest[PANEL] = {0}, divisors[PANEL];
    int finite = 1;
    for (int k = 0; k < QUANTIZED_SIDE; k++)
#pragma omp simd reduction(& : finite)
        for (int j = 0; j < PANEL; j++) {
            float size = fabsf(values[k][j]);
            largest[j] = size > largest[j] ? size : largest[j];
            finite &= size < 0x1p127F;
        }
    for (int j = 0; j < PANEL; j++) {
        uint16_t scale = ((uint16_t *)(void *)block)[j] = scale_for(largest[j]);
        divisors[j] = scale ? bf16_to_f32(scale) : 1;
    }
    const float rounder = 0x1.8p23F; /* adding it leaves no fraction */
    for (int k = 0; finite && k < QUANTIZED_SIDE; k++)
#pragma omp simd
        for (int j = 0; j < PANEL; j++)
            block[QUANTIZED_SCALE_BYTES + k * PANEL + j] =
                (char)(int)(values[k][j] / divisors[j] + rounder - rounder);
    return finite;
}

/* The kernels widen and transpose quickest, but read neither f64 nor misaligned data. */
static void read_block(const isa *set, float *values, matrix part) {
    float dense[QUANTIZED_ELEMENTS];
    if (part.dtype == PLI_F64 || (uintptr_t)part.data % pli_dtype_size(part.dtype)) {
        tensor_copy(dense, PLI_F32,
                    &(pli_tensor){(void *)part.data, part.dtype, 2,
                                  (int64_t[]){part.rows, part.columns},
                                  (int64_t[]){part.row_stride, part.column_stride}});
        part = (matrix){dense, PLI_F32, part.rows, part.columns, part.columns, 1};
    }
    if (part.rows * part.columns < QUANTIZED_ELEMENTS) memset(values, 0, sizeof dense);
    set->copy(values, PANEL, &part);
}

pli_status quantize(void *destination, const char *name, const pli_tensor *weight, int axis) {
    const int64_t *shape = weight->shape,
                  *strides = weight->strides ? weight->strides : (int64_t[]){shape[1], 1};
    const isa *set = isa_select();
    if (!set) return pli_last_status();
    char *block = destination;
    for (int64_t column = 0; column < shape[axis]; column += PANEL)
        for (int64_t k = 0; k < shape[1 - axis];
             k += QUANTIZED_SIDE, block += quantized_block(QUANTIZED_ELEMENTS)) {
            char *start = (char *)weight->data + (column * strides[axis] + k * strides[1 - axis]) *
                                                     (int64_t)pli_dtype_size(weight->dtype);
            float values[QUANTIZED_SIDE][PANEL];
            read_block(set, (float *)values,
                       (matrix){start, weight->dtype, int_min(QUANTIZED_SIDE, shape[1 - axis] - k),
                                int_min(PANEL, shape[axis] - column), strides[1 - axis],
                                strides[axis]});
            if (!quantize_block(block, values))
                return FAIL(PLI_ERROR_ARGUMENT,
                            "%s has a value that is NaN or too large for int8 weights", name);
        }
    return PLI_OK;
}

void dequantize(float *destination, const stored_tensor *tensor) {
    int axis = tensor->panel_axis;
    int64_t panel_stride = quantized_panel_stride(tensor->shape, axis), at[2];
    for (at[0] = 0; at[0] < tensor->shape[0]; at[0]++)
        for (at[1] = 0; at[1] < tensor->shape[1]; at[1]++)
            *destination++ =
                quantized_load(tensor->data, at[axis] / PANEL * panel_stride +
                                                 at[1 - axis] * PANEL + at[axis] % PANEL);
}
