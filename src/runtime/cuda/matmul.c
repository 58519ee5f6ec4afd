/* Records the launches of a matmul. A few rows go to our own kernels, which run the epilogue as
 * each output is finished. Many go to cuBLASLt, which writes only to the workspace, since the
 * status word cannot cancel it. Either way, an operand that is not in aligned rows of the right
 * dtype is first packed. */
#include "runtime/cpu.h"
#include "runtime/cuda/session.h"

/* Up to SEVERAL_ROWS rows of a small product, our kernels take less time than cuBLASLt's
 * launches. */
enum { SEVERAL_ROWS = 16, SMALL_WEIGHTS = 4 << 20, MAX_BATCHES = 65535 };

typedef struct {
    const void *data;
    pli_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
    weight_format format;
    bool panels_cross_rows;
    int64_t batches;
    axes_view batch_axes; /* merged where possible; there is at least one */
} matrices;

static matrices matrices_of(const strided *x) {
    int last = x->rank - 1;
    matrices m = {x->data,
                  x->dtype,
                  x->shape[last - 1],
                  x->shape[last],
                  x->strides[last - 1],
                  x->strides[last],
                  x->format,
                  x->panels_cross_rows,
                  .batches = 1,
                  .batch_axes = {1, {1}, {0}}};
    axes_view *axes = &m.batch_axes;
    for (int axis = 0; axis < last - 1; axis++) {
        if (x->shape[axis] == 1) continue;
        if (m.batches > 1 && axes->strides[axes->rank - 1] != x->shape[axis] * x->strides[axis])
            axes->shape[axes->rank++] = 1;
        axes->shape[axes->rank - 1] *= x->shape[axis];
        axes->strides[axes->rank - 1] = x->strides[axis];
        m.batches *= x->shape[axis];
    }
    return m;
}

static int element_kind(const matrices *m) { return m->format ? OF_QUANTIZED : (int)m->dtype; }

static matrices transposed_matrices(matrices m) {
    matrices other = m;
    other.rows = m.columns;
    other.columns = m.rows;
    other.row_stride = m.column_stride;
    other.column_stride = m.row_stride;
    return other;
}

static int64_t batch_stride(const matrices *m) { return m->batch_axes.strides[0]; }

/* Whether each row starts on a vector boundary, and none overlaps the next. */
static bool has_aligned_rows(const matrices *m) {
    return !m->format && m->column_stride == 1 && m->batch_axes.rank == 1 &&
           (m->rows == 1 || (m->row_stride >= m->columns && m->row_stride % PACKED == 0)) &&
           batch_stride(m) >= 0 && batch_stride(m) % PACKED == 0 &&
           address_of(m->data) % VECTOR_BYTES == 0;
}

/* Records a copy into aligned rows of `dtype`. Each row becomes `planes` rows. */
static matrices packed(cuda_session *s, matrices m, pli_dtype dtype, int planes) {
    pack_arguments a = {.from = m.data,
                        .to_dtype = dtype,
                        .from_dtype = element_kind(&m),
                        .planes = planes,
                        .rows = m.batches * m.rows,
                        .columns = m.columns,
                        .padded_columns = round_up(m.columns, PACKED),
                        .column_stride = m.column_stride,
                        .format = m.format,
                        .panels_cross_rows = m.panels_cross_rows,
                        .row_axes = m.batch_axes};
    a.row_axes.shape[a.row_axes.rank] = m.rows;
    a.row_axes.strides[a.row_axes.rank++] = m.row_stride;
    a.to = session_workspace(s, a.rows * planes, (size_t)a.padded_columns * pli_dtype_size(dtype));
    RECORD(s, CUDA_pack_rows, shape_for(a.rows * a.padded_columns, BLOCK_THREADS), a);
    int64_t rows = m.rows * planes;
    return (matrices){a.to,
                      dtype,
                      rows,
                      m.columns,
                      a.padded_columns,
                      1,
                      .batches = m.batches,
                      .batch_axes = {1, {m.batches}, {rows * a.padded_columns}}};
}

static product_view allocate_product(cuda_session *s, int64_t rows, int64_t columns, int planes) {
    int64_t stride = round_up(columns, PACKED);
    return (product_view){session_workspace(s, rows * planes, (size_t)stride * sizeof(float)),
                          stride, planes};
}

/* ---- Many rows ---- */

/* Returns the matrix or its transpose, whichever has contiguous rows, packed if necessary. */
static matrices for_blas(cuda_session *s, matrices m, pli_dtype dtype, int64_t *transposed,
                         int64_t *stride) {
    *transposed = !m.format && m.column_stride != 1 && m.row_stride == 1;
    if (*transposed) m = transposed_matrices(m);
    if (m.dtype != dtype || !has_aligned_rows(&m) || m.row_stride > INT32_MAX)
        m = packed(s, m, dtype, 1);
    *stride = m.rows == 1 ? round_up(m.columns, PACKED) : m.row_stride;
    return m;
}

/* For bf16 weights, f32 rows are split into three planes of bf16, so that tensor cores lose none of
 * their bits. */
static product_view multiply_many_rows(cuda_session *s, matrices left, matrices right) {
    int planes = left.columns && left.dtype == PLI_F32 && right.dtype == PLI_BF16 ? PLANES : 1;
    int64_t batches = left.batches;
    product_view product = allocate_product(s, batches * left.rows, right.columns, planes);
    if (left.columns == 0) {
        record_fill(s, product.data, 0,
                    batches * left.rows * product.stride * (int64_t)sizeof(float));
        return product;
    }
    if (planes > 1) left = packed(s, left, PLI_BF16, planes);
    pli_dtype dtype = left.dtype == right.dtype ? left.dtype : PLI_F32;
    product_shape shape = {dtype, .rows = left.rows, left.columns, right.columns,
                           .result_stride = product.stride};
    left = for_blas(s, left, dtype, &shape.left_transposed, &shape.left_stride);
    right = for_blas(s, right, dtype, &shape.right_transposed, &shape.right_stride);
    shape.left_batch_stride = batch_stride(&left);
    shape.right_batch_stride = batch_stride(&right);
    for (int64_t first = 0; first < batches && !s->failure; first += MAX_BATCHES) {
        shape.batches = int_min(MAX_BATCHES, batches - first);
        record_product(
            s, &(blas_product){shape, element_at(left.data, dtype, first * shape.left_batch_stride),
                               element_at(right.data, dtype, first * shape.right_batch_stride),
                               .result = product.data + first * shape.rows * product.stride});
    }
    return product;
}

void record_matmul_into(cuda_session *s, const strided *left, const strided *right, float *result,
                        int64_t stride, bool adds) {
    store_arguments a = {.to = result,
                         .rows = left->shape[0],
                         .columns = right->shape[1],
                         .stride = stride,
                         .adds = adds};
    if (a.rows == 0 || a.columns == 0) return;
    size_t used = s->workspace_used;
    a.product = multiply_many_rows(s, matrices_of(left), matrices_of(right));
    RECORD(s, CUDA_store_product, shape_for(a.rows * a.columns, BLOCK_THREADS), a);
    s->workspace_used = used;
}

/* ---- Few rows ---- */

static bool has_few_rows(const matrices *left, const matrices *right) {
    return left->columns > 0 && !right->panels_cross_rows &&
           (left->rows <= FEW_ROWS ||
            (left->rows <= SEVERAL_ROWS &&
             (right->format || right->rows * right->columns <= SMALL_WEIGHTS)));
}

static matrices in_whole_vectors(cuda_session *s, matrices m) {
    return has_aligned_rows(&m) && m.columns % PACKED == 0 ? m : packed(s, m, m.dtype, 1);
}

/* A module has only the form that the compiler expected, which may not be the best one here. */
static product_form choose_form(const cuda_session *s, const matrices *left,
                                const matrices *right) {
    product_form best = right->row_stride == 1 && !right->format ? ALONG_DEPTH : ACROSS_COLUMNS;
    if (module_of(s)->library[few_rows_kernel(best, left->dtype, element_kind(right))]) return best;
    return best == ALONG_DEPTH ? ACROSS_COLUMNS : ALONG_DEPTH;
}

static void multiply_few_rows(cuda_session *s, const frame *own, const plan_nest *nest,
                              matrices left, matrices right) {
    product_form form = choose_form(s, &left, &right);
    few_rows_arguments a = {.batches = left.batches,
                            .rows = left.rows,
                            .depth =
                                form == ALONG_DEPTH ? round_up(left.columns, PACKED) : left.columns,
                            .columns = right.columns,
                            .epilogue = nest->grid.any_reduction ? 0 : nest->kernel};
    left = in_whole_vectors(s, left);
    if (!right.format)
        right = in_whole_vectors(s, form == ALONG_DEPTH ? transposed_matrices(right) : right);
    a.left = left.data;
    a.left_batch_stride = batch_stride(&left);
    a.left_stride = left.row_stride;
    a.right = right.data;
    a.right_batch_stride = batch_stride(&right);
    a.right_stride = right.row_stride;
    a.format = right.format;

    launch_shape shape =
        form == ALONG_DEPTH
            ? shape_for(a.columns * WARP, ALONG_THREADS)
            : shape_for(ceil_div(a.columns, STRIP_COLUMNS) * BLOCK_THREADS, BLOCK_THREADS);
    shape.blocks_y = (uint32_t)int_min(a.batches * ceil_div(a.rows, FEW_ROWS), MAX_GRID_Y);
    shape.shared_bytes = form == ALONG_DEPTH ? 0 : STRIP_SHARED_FLOATS * sizeof(float);
    nest_arguments epilogue = {0};
    if (!a.epilogue) epilogue.product = allocate_product(s, a.batches * a.rows, a.columns, 1);
    RECORD(s, few_rows_kernel(form, left.dtype, element_kind(&right)), shape, a);
    record_nest_arguments(s, own, nest, &epilogue);
    if (!a.epilogue) record_nest(s, own, nest, a.batches * a.rows, a.columns, epilogue.product);
}

void record_matmul(cuda_session *s, const frame *own, const plan_thunk *thunk) {
    strided operands[2];
    for (int i = 0; i < 2; i++) cpu_resolve(own, &thunk->views[i], &operands[i]);
    matrices left = matrices_of(&operands[0]), right = matrices_of(&operands[1]);
    int64_t rows = left.batches * left.rows;
    if (rows == 0 || right.columns == 0) return;
    if (has_few_rows(&left, &right))
        multiply_few_rows(s, own, &thunk->nest, left, right);
    else
        record_nest(s, own, &thunk->nest, rows, right.columns, multiply_many_rows(s, left, right));
}
