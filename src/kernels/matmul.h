/* Shared by the parts of matmul: its two drivers, and how they read a right operand. */
#ifndef PLIANT_KERNELS_MATMUL_H
#define PLIANT_KERNELS_MATMUL_H

#include "kernels/kernels.h"

typedef struct {
    int64_t batches, rows, depth, columns;
} matmul_sizes;

static inline matmul_sizes sizes_of(const matmul_problem *problem) {
    const int rank = problem->left.rank;
    matmul_sizes sizes = {1, problem->left.shape[rank - 2], problem->left.shape[rank - 1],
                          problem->right.shape[rank - 1]};
    for (int axis = 0; axis < rank - 2; axis++) sizes.batches *= problem->left.shape[axis];
    return sizes;
}

static inline int64_t batch_offset(const strided *operand, int64_t batch) {
    int64_t offset = 0;
    for (int axis = operand->rank - 3; axis >= 0; axis--) {
        offset += batch % operand->shape[axis] * operand->strides[axis];
        batch /= operand->shape[axis];
    }
    return offset;
}

static inline matrix submatrix(const strided *operand, int64_t offset, int64_t rows,
                               int64_t columns) {
    return (matrix){element_at(operand->data, operand->dtype, offset),
                    operand->dtype,
                    rows,
                    columns,
                    operand->strides[operand->rank - 2],
                    operand->strides[operand->rank - 1]};
}

/* Returns some rows of the batch at `offset`, over the depth from `from` to `to`. */
static inline matrix left_block(const strided *left, int64_t offset, int64_t row, int64_t rows,
                                int64_t from, int64_t to) {
    const int64_t *strides = left->strides + left->rank - 2;
    return submatrix(left, offset + row * strides[0] + from * strides[1], rows, to - from);
}

/* A task gets at least TASK_WEIGHTS weights, counted once for each STREAM_ROWS rows. Less work is
 * not worth waking a thread. */
enum { TASK_WEIGHTS = 24 << 10, TASKS_PER_THREAD = 4 };

/* ---- right_operand.c ---- */

/* Whether a panel's depth has plain strides, so that a `matrix` can describe it. */
static inline bool is_strided(const strided *right) {
    return !right->format && !right->panels_cross_rows;
}

/* Whether each panel is a contiguous [depth, PANEL] array of some float dtype. */
static inline bool has_dense_panels(const strided *right) {
    const int64_t *strides = right->strides + right->rank - 2;
    return is_strided(right) && strides[0] == PANEL && strides[1] == 1;
}

/* Returns the start of the panel that holds `column`, for quantised weights in panels of
 * columns. */
static inline const char *quantized_panel(const strided *right, int64_t column) {
    return (const char *)right->data + column / PANEL * panel_bytes(right->format, right->shape[0]);
}

/* A window's first column is a multiple of this. */
static inline int64_t right_window_unit(const strided *right) {
    return right->panels_cross_rows ? PANEL << superblock_shift(right->format) : PANEL;
}

/* Returns part of a matrix as a right operand, without a copy. Quantised panels of columns must
 * keep all their rows. */
strided right_window(const strided *right, int64_t row, int64_t rows, int64_t column,
                     int64_t columns);

/* Returns the rows from `k` of the panel at `column`, up to `end` or as far as plain strides reach.
 * `k` and `column` are multiples of PANEL. Quantised weights must be in panels of rows, and are
 * dequantised into `square`. */
matrix right_piece(const isa *set, const strided *right, int64_t offset, int64_t k, int64_t end,
                   int64_t column, float square[PANEL * PANEL]);

/* Converts rows `k` to `end` of a panel to f32 [end - k, PANEL], for an operand that is not
 * strided. Rows up to the next multiple of PANEL may be written. */
void right_to_f32(const isa *set, const strided *right, int64_t k, int64_t end, int64_t column,
                  float *to);

/* ---- The drivers. No problem is empty, and all have the same left operand. ---- */

/* matmul_float.c: in f32 multiply-adds. */
int64_t float_matmul_workspace_floats(void);
void float_matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count);

/* matmul_packed.c: with a packed left operand, for integer dot products or the matrix unit. */
int64_t packed_matmul_workspace_floats(void);
void packed_matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count);

/* Returns a key that is equal for problems that can share a packed left operand, or 0 if the packed
 * driver does not take the problem. */
int packed_left_form(const isa *set, const matmul_problem *problem);

#endif
