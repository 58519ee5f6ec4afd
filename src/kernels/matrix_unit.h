/* The interface to a matrix unit: instructions that multiply bf16 faster than f32, and sum in f32.
 * Those are AMX's, or AVX512-BF16's. Both operands are packed into the unit's layouts at run time,
 * so stored tensors are the same on every CPU.
 *
 * The depth is consumed in order, in blocks of UNIT_DEPTH. An output's bits depend on where those
 * blocks begin, but not on the other rows or columns, nor on blocks that hold only zeros. */
#ifndef PLIANT_KERNELS_MATRIX_UNIT_H
#define PLIANT_KERNELS_MATRIX_UNIT_H

#include "base/scalar.h"
#include "kernels/isa.h"

enum { UNIT_ROWS = 16, UNIT_DEPTH = 32, UNIT_SLICE_ROWS = 2 * UNIT_ROWS };

/* result[rows, PANEL] = (accumulate ? result : 0) + left[rows, depth] * right[depth, PANEL].
 * A unit may read and write the result's rows in whole groups of UNIT_ROWS. */
typedef struct {
    int64_t rows, depth; /* the depth is a multiple of UNIT_DEPTH */
    const uint16_t *left;
    int64_t left_stride; /* between groups of UNIT_ROWS */
    const uint16_t *right;
    float *result;
    int64_t result_stride;
    bool accumulate;
    const prefetch_list *prefetch; /* NULL, or memory to prefetch at an even pace */
} unit_product;

/* result[rows, panels * PANEL] = left[rows, depth] * right, with the bits that `multiply` gives.
 * Only `left` is packed: `right` is bf16 in whole panels, each [depth, PANEL] for `stream` and
 * [PANEL, depth] for `stream_columns`. */
typedef struct {
    int64_t rows;          /* from 1 to UNIT_ROWS, all of which may be written */
    int64_t depth, panels; /* any depth */
    const uint16_t *left, *right;
    int64_t panel_stride;
    float *result;
    int64_t result_stride;
} unit_stream;

/* The softmax's backward pass in attention, for at most UNIT_SLICE_ROWS rows that each have a
 * given_max. A masked key gets 0 in both results.
 *   weights (P)          = exp(scale * score - max), or NaN in a row marked `nonfinite`
 *   score gradients (dS) = factor * weights * (weight gradient - delta) */
typedef struct {
    const score_row *rows;
    int count;
    const float *weight_gradients; /* dP, in rows LEFT_STRIDE apart like the scores */
    const float *deltas;
    const bool *nonfinite;
    float factor;
    uint16_t *gradients_left;
    /* For each panel of keys, one depth block of a packed right operand, padded with zeros. */
    uint16_t *gradients_right, *weights_right;
    int64_t panel_stride;
} unit_softmax_gradient;

/* Packed operands and results are fastest if their rows start on cache lines. */
struct matrix_unit {
    /* Each thread calls these around its products, since other libraries in the process may
     * configure the unit too. */
    void (*begin)(void);
    void (*end)(void);

    /* These round f32 or bf16 of any strides to bf16, and pad with zeros.
     *   left:  [rows / UNIT_ROWS, depth / UNIT_DEPTH, UNIT_ROWS, UNIT_DEPTH]
     *   right: [depth / 2, PANEL, 2], from at most PANEL columns */
    void (*pack_left)(uint16_t *to, const matrix *from);
    void (*pack_right)(uint16_t *to, const matrix *from, const prefetch_list *prefetch);

    void (*multiply)(const unit_product *product);

    /* The same with the same bits, for a right operand that is not packed: bf16 rows of PANEL,
     * `stride` apart. NULL if the unit cannot read those. */
    void (*multiply_in_place)(const unit_product *product, int64_t stride);

    /* A memory-bound product of at most UNIT_ROWS rows. It reads and prefetches streams of
     * consecutive panels, so give it many panels at once. */
    void (*stream)(const unit_stream *product);

    /* The same for a linear layer's weight as it lies, with columns panel_stride / PANEL apart. */
    void (*stream_columns)(const unit_stream *product);

    /* Attention's softmax and its backward pass, which write packed operands directly. All rows
     * have the same `from` and `to`. `from` is a multiple of UNIT_DEPTH, and is where the packed
     * operands start. `softmax` is like `exponentiate` on up to UNIT_SLICE_ROWS rows, except that a
     * masked key's weight is +0. */
    void (*softmax)(const score_row *rows, int count, uint16_t *weights_left, softmax_stats *stats);
    void (*softmax_gradient)(const unit_softmax_gradient *slice);

    /* Replaces the NaNs and infinities of a packed operand with zeros. */
    void (*zero_nonfinite)(uint16_t *packed, int64_t count);

    /* As in `isa`. It needs no `begin`. */
    double (*run_at_peak)(int64_t rounds);
};

/* The elements between groups of UNIT_ROWS rows in the result of pack_left. */
static inline int64_t unit_left_stride(int64_t depth) {
    return UNIT_ROWS * round_up(depth, UNIT_DEPTH);
}

extern const matrix_unit amx_bf16, avx512_bf16;

#endif
