/* Converts a stored matrix between row-major order and the packed panels that matmul reads. The new
 * layout replaces the old one. */
#include "runtime/store.h"

#include "kernels/formats/format.h"
#include "kernels/integer_isa.h"

#include <string.h>

enum { DISCARD_BYTES = 4 << 20, TILE = 32 };

static void strides_for(const int64_t shape[2], int stored_axis, int axis, int64_t strides[3]) {
    int64_t along[2] = {shape[1], 1};
    strides[0] = PANEL * (stored_axis == NO_AXIS ? along[axis] : shape[1 - axis]);
    strides[1] = stored_axis == NO_AXIS ? along[axis] : 1;
    strides[2] = stored_axis == NO_AXIS ? along[1 - axis] : PANEL;
}

void layout_describe(const stored_tensor *tensor, panel_request wanted, int64_t *layout) {
    strides_for(tensor->shape, tensor->panel_axis, wanted.axis, layout);
    layout[LAYOUT_FORMAT] = tensor->format;
    if (tensor->format)
        layout[LAYOUT_BETWEEN_PANELS] =
            PANEL * round_up(tensor->shape[1 - wanted.axis], BLOCK_SIDE);
    if (wanted.either_axis) layout[LAYOUT_SWAPPED] = tensor->panel_axis == 1 - wanted.axis;
}

typedef union {
    uint16_t halves[TILE * TILE];
    uint32_t words[TILE * TILE];
} tile;

/* A perfect shuffle, which rotates the bits of each index by one. Five of them transpose a tile,
 * and they vectorise. */
static void interleave(tile *restrict to, const tile *restrict from, int64_t item) {
    enum { HALF = TILE * TILE / 2 };
    if (item == 2) {
#pragma omp simd
        for (int64_t i = 0; i < HALF; i++) {
            to->halves[2 * i] = from->halves[i];
            to->halves[2 * i + 1] = from->halves[HALF + i];
        }
        return;
    }
#pragma omp simd
    for (int64_t i = 0; i < HALF; i++) {
        to->words[2 * i] = from->words[i];
        to->words[2 * i + 1] = from->words[HALF + i];
    }
}

/* In either layout, one of a tile's two axes has a stride of 1. */
static inline __attribute__((always_inline)) void
copy_tile(char *to, const int64_t to_strides[3], const char *from, const int64_t from_strides[3],
          int64_t width, int64_t depth, int64_t item) {
    if (width < TILE || depth < TILE) {
        for (int64_t k = 0; k < depth; k++)
            for (int64_t j = 0; j < width; j++)
                memcpy(to + (j * to_strides[1] + k * to_strides[2]) * item,
                       from + (j * from_strides[1] + k * from_strides[2]) * item, (size_t)item);
        return;
    }
    tile tiles[2];
    const int64_t run = TILE * item;
    int rounds = 0;
    for (int64_t i = 0; i < TILE; i++)
        memcpy((char *)tiles + i * run, from + i * from_strides[1] * from_strides[2] * item,
               (size_t)run);
    if ((to_strides[1] == 1) != (from_strides[1] == 1))
        for (; 1 << rounds < TILE; rounds++)
            interleave(&tiles[(rounds + 1) % 2], &tiles[rounds % 2], item);
    for (int64_t i = 0; i < TILE; i++)
        memcpy(to + i * to_strides[1] * to_strides[2] * item, (char *)&tiles[rounds % 2] + i * run,
               (size_t)run);
}

/* Copies rows [row, row + TILE) of a matrix between row-major order and panels across `axis`. */
static void copy_row_block(const stored_tensor *source, void *destination, int destination_axis,
                           int axis, int64_t row) {
    int64_t from[3], to[3], item = (int64_t)pli_dtype_size(source->dtype);
    strides_for(source->shape, source->panel_axis, axis, from);
    strides_for(source->shape, destination_axis, axis, to);
    for (int64_t column = 0; column < source->shape[1]; column += TILE) {
        int64_t panel = (axis ? column : row) / PANEL, k = axis ? row : column;
        int64_t width = int_min(PANEL, source->shape[axis] - panel * PANEL),
                depth = int_min(TILE, source->shape[1 - axis] - k);
        char *target = (char *)destination + (panel * to[0] + k * to[2]) * item;
        const char *origin = (const char *)source->data + (panel * from[0] + k * from[2]) * item;
        if (item == 2)
            copy_tile(target, to, origin, from, width, depth, 2);
        else
            copy_tile(target, to, origin, from, width, depth, 4);
    }
}

static void dequantize(float *destination, const stored_tensor *tensor) {
    const int axis = tensor->panel_axis;
    const int64_t outputs = tensor->shape[axis], depth = tensor->shape[1 - axis],
                  width = tensor->shape[1];
    for (int64_t column = 0; column < outputs; column += PANEL)
        for (int64_t k = 0; k < depth; k += BLOCK_SIDE) {
            float weights[BLOCK_SIDE * PANEL];
            floats_portable.dequantize(weights,
                                       (const char *)tensor->data +
                                           column / PANEL * panel_bytes(tensor->format, depth),
                                       tensor->format, k / BLOCK_SIDE, 1);
            matrix part = {
                weights, PLI_F32, int_min(BLOCK_SIDE, depth - k), int_min(PANEL, outputs - column),
                PANEL,   1};
            if (axis == 0) part = transposed(part);
            isa_portable.copy(destination + (axis ? k * width + column : column * width + k), width,
                              &part);
        }
}

void layout_read(const stored_tensor *tensor, void *destination) {
    if (tensor->format) {
        dequantize(destination, tensor);
        return;
    }
    if (tensor->panel_axis == NO_AXIS) {
        if (tensor->bytes) memcpy(destination, tensor->data, tensor->bytes);
        return;
    }
    for (int64_t row = 0; row < tensor->shape[0]; row += TILE)
        copy_row_block(tensor, destination, NO_AXIS, tensor->panel_axis, row);
}

/* Frees the row-major pages as they are packed, so that the matrix never exists twice. */
static void pack(const stored_tensor *tensor, void *destination, int axis) {
    size_t row_bytes = (size_t)tensor->shape[1] * pli_dtype_size(tensor->dtype), discarded = 0;
    for (int64_t row = 0; row < tensor->shape[0]; row += TILE) {
        if ((size_t)row * row_bytes >= discarded + DISCARD_BYTES) {
            discarded = (size_t)row * row_bytes;
            pages_discard(tensor->data, discarded);
        }
        copy_row_block(tensor, destination, axis, axis, row);
    }
}

bool layout_suits(const stored_tensor *tensor, panel_request wanted) {
    if (tensor->format)
        return (tensor->panel_axis == wanted.axis || wanted.either_axis) &&
               (!wanted.only_int8 || quantization_of(tensor->format) == PLI_QUANTIZATION_INT8);
    const int axis = wanted.plain_floats ? NO_AXIS : wanted.axis;
    if (tensor->panel_axis != NO_AXIS) return tensor->panel_axis == axis;
    return axis == NO_AXIS || tensor->borrowed || tensor->stays_row_major ||
           tensor->shape[axis] < PANEL;
}

void layout_note_dequantization(pli_store *store, const stored_tensor *tensor) {
    if (store->first_dequantized.name) return;
    store->first_dequantized = (dequantization_note){tensor->name, quantization_of(tensor->format),
                                                     tensor->dequantized != NULL};
}

pli_status layout_adapt(pli_store *store, stored_tensor *tensor, panel_request wanted) {
    if (layout_suits(tensor, wanted)) return PLI_OK;
    const int panel_axis = wanted.axis;
    bool unpacking = tensor->panel_axis != NO_AXIS;
    int64_t count =
        unpacking ? tensor->shape[0] * tensor->shape[1]
                  : round_up(tensor->shape[panel_axis], PANEL) * tensor->shape[1 - panel_axis];
    size_t bytes = (size_t)count * pli_dtype_size(tensor->dtype);
    void *data = pages_alloc(&store->pages, bytes);
    if (!data) return PLI_ERROR_MEMORY;
    if (unpacking)
        layout_read(tensor, data);
    else
        pack(tensor, data, panel_axis);
    pages_free(tensor->data, tensor->capacity);
    tensor->data = data;
    tensor->bytes = tensor->capacity = bytes;
    tensor->panel_axis = unpacking ? NO_AXIS : panel_axis;
    if (tensor->format) layout_note_dequantization(store, tensor);
    placement_drop_dequantized(tensor);
    tensor->format = 0;
    tensor->stays_row_major = unpacking;
    store->version++;
    return PLI_OK;
}
