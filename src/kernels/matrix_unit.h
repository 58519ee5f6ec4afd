/* A unit that multiplies tiles of bf16 and sums in f32. Both operands are first packed into its
 * layouts, so stored tensors lie the same way on every CPU.
 *
 * The depth is taken UNIT_DEPTH at a time, in order. An output's bits depend on where those steps
 * begin, but not on the other rows or columns, nor on steps that hold only zeros. */
#ifndef PLIANT_KERNELS_MATRIX_UNIT_H
#define PLIANT_KERNELS_MATRIX_UNIT_H

#include "base/scalar.h"
#include "kernels/isa.h"

enum { UNIT_ROWS = 16, UNIT_DEPTH = 32, UNIT_SLICE_ROWS = 2 * UNIT_ROWS };

/* result[rows, PANEL] = (accumulate ? result : 0) + left[rows, depth] * right[depth, PANEL].
 * The result's rows are read and written in whole groups of UNIT_ROWS. */
typedef struct {
    int64_t rows, depth; /* the depth is a multiple of UNIT_DEPTH */
    const uint16_t *left;
    int64_t left_stride; /* between groups of UNIT_ROWS */
    const uint16_t *right;
    float *result;
    int64_t result_stride;
    bool accumulate;
    const upcoming_tile *upcoming; /* NULL, or memory to prefetch at an even pace */
} unit_product;

/* result[UNIT_ROWS, panels * PANEL] = left[UNIT_ROWS, depth] * right, with the bits that `multiply`
 * gives. Only `left` is packed: `right` is bf16 in whole panels of [depth, PANEL]. */
typedef struct {
    int64_t depth, panels; /* any depth */
    const uint16_t *left, *right;
    int64_t panel_stride;
    float *result;
    int64_t result_stride;
} unit_stream;

/* Attention's backward softmax, for at most UNIT_SLICE_ROWS rows with a given_max each:
 *   weights = exp(scale * score - max), or NaN for each key that a spoilt row sees
 *   score gradients = factor * weights * (weight gradient - share), and 0 where the weight is */
typedef struct {
    const score_row *rows;
    int count;
    const float *weight_gradients; /* rows like the scores', LEFT_STRIDE apart */
    const float *shares;
    const bool *spoilt;
    float factor;
    uint16_t *gradients_left;
    /* One step of a right operand for each panel of keys, padded with zeros. */
    uint16_t *gradients_right, *weights_right;
    int64_t panel_stride;
} unit_softmax_gradient;

/* Packed operands and results are fastest if their rows start on cache lines. */
struct matrix_unit {
    /* Around a thread's products, since other libraries in the process configure the unit too. */
    void (*begin)(void);
    void (*end)(void);

    /* These round f32 or bf16 of any strides to bf16, and pad with zeros.
     *   left:  [rows / UNIT_ROWS, depth / UNIT_DEPTH, UNIT_ROWS, UNIT_DEPTH]
     *   right: [depth / 2, PANEL, 2], from at most PANEL columns */
    void (*pack_left)(uint16_t *to, const matrix *from);
    void (*pack_right)(uint16_t *to, const matrix *from, const upcoming_tile *upcoming);

    void (*multiply)(const unit_product *product);

    /* For one group of rows, whose speed is that of memory. It follows three runs of neighbouring
     * panels and prefetches them, so give it many panels at once, best a multiple of three. */
    void (*stream)(const unit_stream *product);

    /* Attention's softmax, straight into packed operands. Its rows share `from`, a multiple of
     * UNIT_DEPTH at which those operands start, and `to`. The first is `exponentiate` for at most
     * UNIT_SLICE_ROWS, but a masked key's weight is +0. */
    void (*softmax)(const score_row *rows, int count, uint16_t *weights_left, softmax_part *parts);
    void (*softmax_gradient)(const unit_softmax_gradient *slice);

    /* Makes zeros of the NaNs and infinities of a packed operand. */
    void (*keep_finite)(uint16_t *packed, int64_t count);

    /* As in `isa`. It needs no `begin`. */
    double (*saturate)(int64_t steps);
};

/* What pack_left leaves between groups of rows. A step of the depth takes UNIT_ROWS elements. */
static inline int64_t unit_left_stride(int64_t depth) {
    return UNIT_ROWS * round_up(depth, UNIT_DEPTH);
}

extern const matrix_unit amx_bf16;

#endif
