/* Matmul for a few rows, which is bound by reading the right operand. A thread has several loads of
 * it in flight, and uses each for up to FEW_ROWS rows. The host packs any operand whose rows are
 * not whole, aligned vectors. blockIdx.y counts groups of rows, across all batches. */

enum { IN_FLIGHT = 4 };

/* Runs the epilogue with this number on one element. Generated code defines it. */
#define FINISH_PRODUCT                                                                        \
    static __device__ __noinline__ void finish_product(int epilogue, const nest_arguments *a, \
                                                       int64_t row, int64_t column, float product)
FINISH_PRODUCT;

typedef struct {
    int64_t left, right; /* offsets */
    int64_t first_row;   /* counted across all batches */
    int count;
} row_group;

DEVICE row_group group_at(const few_rows_arguments *a, int64_t index) {
    const int64_t groups = ceil_div(a->rows, FEW_ROWS), batch = index / groups,
                  row = index % groups * FEW_ROWS;
    const row_group group = {batch * a->left_batch_stride + row * a->left_stride,
                             batch * a->right_batch_stride, batch * a->rows + row,
                             (int)int_min(FEW_ROWS, a->rows - row)};
    return group;
}

#define FOR_EACH_GROUP(index, a)                                                           \
    for (int64_t index = blockIdx.y; index < (a)->batches * ceil_div((a)->rows, FEW_ROWS); \
         index += gridDim.y)

DEVICE void finish(const few_rows_arguments *a, int64_t row, int64_t column, float product) {
    const nest_arguments *nest = (const nest_arguments *)(a + 1);
    if (a->epilogue)
        finish_product((int)a->epilogue, nest, row, column, product);
    else
        nest->product.data[row * nest->product.stride + column] = product;
}

/* ---- The right operand is contiguous along the depth: a warp takes a column ---- */

/* Loads past the end repeat the last vector, so that no branch keeps them from overlapping. */
DEVICE void add_along(const few_rows_arguments *a, row_group group, int64_t column, int64_t k,
                      int left_dtype, int right_dtype, float sums[FEW_ROWS]) {
    int64_t at[IN_FLIGHT];
    packed_floats weights[IN_FLIGHT];
    FOR_UNROLLED (i, IN_FLIGHT) {
        at[i] = int_min(k + i * WARP * PACKED, a->depth - PACKED);
        weights[i] =
            load_packed(a->right, right_dtype, group.right + column * a->right_stride + at[i]);
    }
    FOR_UNROLLED (row, FEW_ROWS) {
        if (row >= group.count) break;
        FOR_UNROLLED (i, IN_FLIGHT) {
            const packed_floats x =
                load_packed(a->left, left_dtype, group.left + row * a->left_stride + at[i]);
            float part = 0;
            FOR_UNROLLED (j, PACKED) part = fmaf(x.at[j], weights[i].at[j], part);
            sums[row] += k + i * WARP * PACKED < a->depth ? part : 0;
        }
    }
}

DEVICE void multiply_along(const few_rows_arguments *a, int left_dtype, int right_dtype) {
    FOR_EACH_GROUP (index, a) {
        const row_group group = group_at(a, index);
        FOR_EACH_WARP (column, a->columns) {
            float sums[FEW_ROWS] = {0}, own = 0;
            for (int64_t k = lane_index() * PACKED; k < a->depth; k += IN_FLIGHT * WARP * PACKED)
                add_along(a, group, column, k, left_dtype, right_dtype, sums);
            FOR_UNROLLED (row, FEW_ROWS) {
                if (row >= group.count) break;
                const float total = team_sum(sums[row], WARP);
                if (row == lane_index()) own = total;
            }
            if (lane_index() < group.count) finish(a, group.first_row + lane_index(), column, own);
        }
    }
}

/* ---- It is contiguous across the columns: a block takes a strip, and splits the depth ---- */

enum { STRIP_THREADS = STRIP_COLUMNS / PACKED, STRIP_DEPTH = BLOCK_THREADS / STRIP_THREADS };

/* Every program with f32 weights compiles this, so it is neither inlined nor unrolled. */
static __device__ __noinline__ packed_floats load_narrow_weights(const few_rows_arguments *a,
                                                                 int64_t k, int64_t column) {
    packed_floats weights;
#pragma unroll 1
    for (int j = 0; j < PACKED; j++)
        weights.at[j] = quantized_weight(a->right, a->format, a->depth, column + j, k);
    return weights;
}

DEVICE packed_floats load_weights(const few_rows_arguments *a, int dtype, int64_t start, int64_t k,
                                  int64_t column) {
    if (dtype != OF_QUANTIZED)
        return load_packed(a->right, dtype, start + k * a->right_stride + column);
    const weight_format f = a->format;
    if (code_bits(f) < 8) return load_narrow_weights(a, k, column);
    /* 8-bit codes are contiguous across the columns, so one load gets a vector of them. */
    const char *panel = (const char *)a->right + column / BLOCK_SIDE * panel_bytes(f, a->depth);
    packed_floats weights =
        load_packed(panel + header_start(f, k / BLOCK_SIDE),
                    f & FORMAT_BF16_SCALES ? OF_BF16 : OF_F16, column % BLOCK_SIDE);
    const uint64_t bytes = *(const uint64_t *)(panel + block_start(f, k / BLOCK_SIDE) +
                                               k % BLOCK_SIDE * BLOCK_SIDE + column % BLOCK_SIDE);
    FOR_UNROLLED (j, PACKED) weights.at[j] *= (float)(int8_t)(bytes >> (8 * j));
    return weights;
}

DEVICE void add_across(const few_rows_arguments *a, row_group group, int64_t column, int64_t k,
                       int left_dtype, int right_dtype, packed_floats sums[FEW_ROWS]) {
    int64_t at[IN_FLIGHT];
    packed_floats weights[IN_FLIGHT];
    FOR_UNROLLED (i, IN_FLIGHT) {
        at[i] = int_min(k + i * STRIP_DEPTH, a->depth - 1);
        weights[i] = load_weights(a, right_dtype, group.right, at[i], column);
    }
    FOR_UNROLLED (row, FEW_ROWS) {
        if (row >= group.count) break;
        float x[IN_FLIGHT];
        FOR_UNROLLED (i, IN_FLIGHT)
            x[i] = load_real(a->left, left_dtype, group.left + row * a->left_stride + at[i]);
        FOR_UNROLLED (i, IN_FLIGHT) {
            if (k + i * STRIP_DEPTH >= a->depth) break;
            FOR_UNROLLED (j, PACKED)
                sums[row].at[j] = fmaf(x[i], weights[i].at[j], sums[row].at[j]);
        }
    }
}

/* Leaves each warp's sums in shared memory: [warps, FEW_ROWS, STRIP_COLUMNS]. */
DEVICE void share_sums(const packed_floats sums[FEW_ROWS], int rows) {
    __syncthreads();
    FOR_UNROLLED (row, FEW_ROWS) {
        if (row >= rows) break;
        FOR_UNROLLED (j, PACKED) {
            float sum = sums[row].at[j];
            for (int distance = STRIP_THREADS; distance < WARP; distance *= 2)
                sum += __shfl_xor_sync(ALL_LANES, sum, distance);
            if (lane_index() < STRIP_THREADS)
                shared_memory[(warp_index() * FEW_ROWS + row) * STRIP_COLUMNS +
                              lane_index() * PACKED + j] = sum;
        }
    }
    __syncthreads();
}

DEVICE void multiply_across(const few_rows_arguments *a, int left_dtype, int right_dtype) {
    const int thread = (int)threadIdx.x;
    FOR_EACH_GROUP (index, a) {
        const row_group group = group_at(a, index);
        for (int64_t strip = (int64_t)blockIdx.x * STRIP_COLUMNS; strip < a->columns;
             strip += (int64_t)gridDim.x * STRIP_COLUMNS) {
            const int64_t first = strip + thread % STRIP_THREADS * PACKED;
            packed_floats sums[FEW_ROWS] = {{{0}}};
            for (int64_t k = thread / STRIP_THREADS; first < a->columns && k < a->depth;
                 k += IN_FLIGHT * STRIP_DEPTH)
                add_across(a, group, first, k, left_dtype, right_dtype, sums);
            share_sums(sums, group.count);
            const int64_t row = thread / STRIP_COLUMNS, column = strip + thread % STRIP_COLUMNS;
            if (row >= group.count || column >= a->columns) continue;
            float total = 0;
            FOR_UNROLLED (warp, BLOCK_THREADS / WARP)
                total += shared_memory[warp * FEW_ROWS * STRIP_COLUMNS + thread];
            finish(a, group.first_row + row, column, total);
        }
    }
}

/* Generated code instantiates these for the forms and dtypes that its program needs. */
#define ALONG(left, right)                                              \
    KERNEL(along_##left##_##right, few_rows_arguments, ALONG_THREADS) { \
        multiply_along(a, left, right);                                 \
    }
#define ACROSS(left, right)                                              \
    KERNEL(across_##left##_##right, few_rows_arguments, BLOCK_THREADS) { \
        multiply_across(a, left, right);                                 \
    }
