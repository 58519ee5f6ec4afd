/* The functions of an `isa`, written once and built for each instruction set.
 *
 * The including file first defines:
 *   vec, LANES     a vector of floats, and its length
 *   TILE_ROWS      the rows of a full register tile (MR)
 *   STRIP_VECTORS  the vectors across a full register tile
 *   ACCUMULATORS   the number of vector registers
 *   vec_splat, vec_mul_add, vec_load_bf16, vec_load_f16 and vec_transpose
 * It may also define vec_accumulate, vec_max, and vec_stream with finish_streams. It then puts
 * MICROKERNELS in its `isa`. */
#include "base/memory.h"
#include "base/scalar.h"
#include "kernels/isa.h"
#include "kernels/read_ahead.h"
#include "kernels/unrolling.h"

#include <math.h>
#include <string.h>

/* The same as vec_mul_add, for uses where the result replaces the addend. */
#ifndef vec_accumulate
#define vec_accumulate vec_mul_add
#endif

/* A non-temporal store, and the fence after which other threads see such stores. */
#ifndef vec_stream
#define vec_stream vec_store
#define finish_streams() (void)0
#endif

enum { PANEL_VECTORS = PANEL / LANES };

typedef float quad __attribute__((vector_size(16)));

INLINE vec vec_load(const void *data, pli_dtype dtype, int64_t index) {
    if (dtype == PLI_BF16) return vec_load_bf16((const uint16_t *)data + index);
    if (dtype == PLI_F16) return vec_load_f16((const uint16_t *)data + index);
    vec loaded;
    memcpy(&loaded, (const float *)data + index, sizeof loaded);
    return loaded;
}

INLINE void vec_store(float *data, vec value) { memcpy(data, &value, sizeof value); }

INLINE float load_one(const void *data, pli_dtype dtype, int64_t index) {
    if (dtype == PLI_F32) return ((const float *)data)[index];
    uint16_t half = ((const uint16_t *)data)[index];
    return dtype == PLI_BF16 ? bf16_to_f32(half) : f16_to_f32(half);
}

/* ---- Tiles: dtype, rows and vectors are constants, so `sums` lives in registers ---- */

typedef vec tile_sums[TILE_ROWS][PANEL_VECTORS];

/* The parameters that are constant in a tile's loop. */
typedef struct {
    pli_dtype dtype;
    int rows, vectors;
    int64_t row_stride, depth_stride; /* in the left operand */
} tile_form;

INLINE void clear_sums(tile_sums sums, tile_form form) {
    FOR_UNROLLED (r, form.rows)
        FOR_UNROLLED (v, form.vectors) sums[r][v] = vec_splat(0);
}

INLINE void store_sums(float *result, int64_t stride, tile_sums sums, tile_form form) {
    FOR_UNROLLED (r, form.rows)
        FOR_UNROLLED (v, form.vectors) vec_store(result + r * stride + v * LANES, sums[r][v]);
}

/* Adds one outer product to the tile. The shorter operand stays in registers while the longer is
 * loaded. */
INLINE void add_outer_product(tile_sums sums, tile_form form, const float *left,
                              const char *right) {
    vec factors[TILE_ROWS], weights[PANEL_VECTORS];
    const bool holds_rows = form.rows < form.vectors;
    if (holds_rows)
        FOR_UNROLLED (r, form.rows) factors[r] = vec_splat(left[r * form.row_stride]);
    FOR_UNROLLED (v, form.vectors) {
        weights[v] = vec_load(right, form.dtype, v * LANES);
        if (holds_rows)
            FOR_UNROLLED (r, form.rows)
                sums[r][v] = vec_accumulate(factors[r], weights[v], sums[r][v]);
    }
    if (holds_rows) return;
    FOR_UNROLLED (r, form.rows) {
        vec factor = vec_splat(left[r * form.row_stride]);
        FOR_UNROLLED (v, form.vectors) sums[r][v] = vec_accumulate(factor, weights[v], sums[r][v]);
    }
}

INLINE void add_products(tile_sums sums, const tile_product *p, pli_dtype dtype, int rows,
                         int vectors, int column, bool prefetches) {
    const int64_t bytes = element_bytes(dtype), right_stride = p->right_stride * bytes;
    const int64_t ahead = (p->prefetch_stride * vectors + PANEL_VECTORS - 1) / PANEL_VECTORS;
    const char *right = (const char *)p->right + column * bytes,
               *prefetch =
                   prefetches ? p->prefetch + column / (vectors * LANES) * p->depth * ahead : NULL;
    UNROLL_FOR_SPEED(4)
    for (int64_t k = 0, depth = p->depth; k < depth; k++, right += right_stride) {
        if (prefetches)
            FOR_UNROLLED (line, (vectors * LANES * bytes + 63) / 64)
                __builtin_prefetch(prefetch + k * ahead + 64 * line, 0, 2);
        add_outer_product(sums, (tile_form){dtype, rows, vectors, p->left_stride, 1}, p->left + k,
                          right);
    }
}

INLINE void multiply_strip(const tile_product *p, pli_dtype dtype, int rows, int vectors,
                           int column) {
    tile_sums sums;
    float *result = p->result + column;
    const int64_t result_stride = p->result_stride;
    FOR_UNROLLED (r, rows)
        FOR_UNROLLED (v, vectors)
            sums[r][v] = p->accumulate ? vec_load(result, PLI_F32, r * result_stride + v * LANES)
                                       : vec_splat(0);
    if (p->prefetch)
        add_products(sums, p, dtype, rows, vectors, column, true);
    else
        add_products(sums, p, dtype, rows, vectors, column, false);
    FOR_UNROLLED (r, rows)
        FOR_UNROLLED (v, vectors) vec_store(result + r * result_stride + v * LANES, sums[r][v]);
}

INLINE int strip_vectors(int rows) {
    return (rows + 1) * PANEL_VECTORS <= ACCUMULATORS ? PANEL_VECTORS : STRIP_VECTORS;
}

INLINE void multiply(const tile_product *p, pli_dtype dtype, int rows) {
    const int vectors = strip_vectors(rows);
    for (int column = 0; column < PANEL; column += vectors * LANES)
        multiply_strip(p, dtype, rows, vectors, column);
}

/* With constant strides, the loop holds little but loads and multiply-adds. That matters when
 * another thread shares the core, since the instruction issue rate is then the limit. */
INLINE void multiply_tile(const tile_product *p, pli_dtype dtype, int rows) {
    tile_product known = *p;
    if (dtype != PLI_F32) { /* such panels nearly always prefetch, so one loop serves all */
        known.prefetch = p->prefetch ? p->prefetch : p->right;
        known.prefetch_stride = p->prefetch ? p->prefetch_stride : 0;
        if (!known.prefetch) __builtin_unreachable();
        multiply(&known, dtype, rows);
        return;
    }
    if (rows < TILE_ROWS || p->right_stride != PANEL || p->prefetch) {
        multiply(p, dtype, rows);
        return;
    }
    known.right_stride = PANEL;
    known.prefetch = NULL;
    if (p->left_stride == LEFT_STRIDE) {
        known.left_stride = LEFT_STRIDE;
        multiply(&known, dtype, rows);
    } else {
        multiply(&known, dtype, rows);
    }
}

#define DEFINE_TILES(rows)                                                                        \
    static void multiply_f16_##rows(const tile_product *p) { multiply_tile(p, PLI_F16, rows); }   \
    static void multiply_bf16_##rows(const tile_product *p) { multiply_tile(p, PLI_BF16, rows); } \
    static void multiply_f32_##rows(const tile_product *p) { multiply_tile(p, PLI_F32, rows); }
#define LIST_TILES(rows)                                                                 \
    .multiply[0][rows] = multiply_f16_##rows, .multiply[1][rows] = multiply_bf16_##rows, \
    .multiply[2][rows] = multiply_f32_##rows,

// clang-format off
#if TILE_ROWS == 6
#define FOR_EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6)
#else
#define FOR_EACH_HEIGHT(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11) X(12)
#endif
// clang-format on

FOR_EACH_HEIGHT(DEFINE_TILES)

#include "kernels/microkernels_attention.h"
#include "kernels/microkernels_scan.h"
#include "kernels/microkernels_stream.h"

/* ---- Copying to f32 ---- */

/* Transposes the square whose corner is [r, c]. Its columns from `live` on become zeros. */
INLINE void transpose_square(float *to, int64_t stride, matrix m, pli_dtype dtype, int64_t r,
                             int64_t c, int64_t live) {
    vec square[LANES];
    FOR_UNROLLED (i, LANES)
        square[i] =
            i < live ? vec_load(m.data, dtype, (c + i) * m.column_stride + r) : vec_splat(0);
    vec_transpose(square);
    FOR_UNROLLED (i, LANES) vec_store(to + (r + i) * stride + c, square[i]);
}

INLINE void copy_as(float *to, int64_t stride, matrix m, pli_dtype dtype) {
    int64_t rows_done = 0, columns_done = m.columns / LANES * LANES;
    if (m.column_stride == 1) {
        for (; rows_done < m.rows; rows_done++) {
            float *row = to + rows_done * stride;
            int64_t start = rows_done * m.row_stride, c = 0;
            for (; c + PANEL <= columns_done; c += PANEL) {
                vec part[PANEL_VECTORS];
                FOR_UNROLLED (v, PANEL_VECTORS)
                    part[v] = vec_load(m.data, dtype, start + c + v * LANES);
                FOR_UNROLLED (v, PANEL_VECTORS) vec_store(row + c + v * LANES, part[v]);
            }
            for (; c < columns_done; c += LANES)
                vec_store(row + c, vec_load(m.data, dtype, start + c));
        }
    } else if (m.row_stride == 1 && m.rows >= LANES && m.columns >= LANES) {
        /* The last square along each axis overlaps the one before it. */
        rows_done = m.rows;
        columns_done = m.columns;
        for (int64_t column = 0; column < m.columns; column += LANES)
            for (int64_t row = 0; row < m.rows; row += LANES)
                transpose_square(to, stride, m, dtype, int_min(row, m.rows - LANES),
                                 int_min(column, m.columns - LANES), LANES);
    }
    for (int64_t r = columns_done == m.columns ? rows_done : 0; r < m.rows; r++)
        for (int64_t c = r < rows_done ? columns_done : 0; c < m.columns; c++)
            to[r * stride + c] = load_one(m.data, dtype, r * m.row_stride + c * m.column_stride);
}

static void copy(float *destination, int64_t destination_stride, const matrix *source) {
    if (source->dtype == PLI_F32)
        copy_as(destination, destination_stride, *source, PLI_F32);
    else if (source->dtype == PLI_BF16)
        copy_as(destination, destination_stride, *source, PLI_BF16);
    else
        copy_as(destination, destination_stride, *source, PLI_F16);
}

/* Stale data in the padding might hold subnormals, which are slow to multiply. */
static void copy_panel(float *panel, const matrix *source) {
    const matrix m = *source;
    if (m.columns < PANEL) memset(panel, 0, (size_t)m.rows * PANEL * sizeof *panel);
    if (m.columns >= LANES || m.row_stride != 1 || m.rows < LANES) {
        copy(panel, PANEL, source);
        return;
    }
    for (int64_t row = 0; row < m.rows; row += LANES)
        transpose_square(panel, PANEL, m, m.dtype, int_min(row, m.rows - LANES), 0, m.columns);
}

#include "kernels/microkernels_softmax.h"

/* ---- Other loops over a row ---- */

static bool has_nan(const float *values, int64_t count) {
    vec_int found = {0};
    for (int64_t i = 0; i < count; i += LANES) {
        vec some = vec_load(values, PLI_F32, i);
        found |= some != some; // NOLINT(misc-redundant-expression)
    }
    uint64_t words[LANES / 2], any = 0;
    memcpy(words, &found, sizeof words);
    FOR_UNROLLED (i, LANES / 2) any |= words[i];
    return any;
}

static void add(float *totals, const float *values, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) totals[i] += values[i];
}

static void scale_floats(float *result, const float *values, float factor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) result[i] = values[i] * factor;
}

static void scaled_tanh(float *result, const float *values, float factor, int64_t count) {
#pragma omp simd
    for (int64_t i = 0; i < count; i++) result[i] = tanh_f32(values[i] * factor);
}

static float dot(const float *a, const float *b, int64_t count) {
    vec sums[SUM_LANES / LANES] = {0};
    int64_t i = 0;
    for (; i + SUM_LANES <= count; i += SUM_LANES)
        FOR_UNROLLED (v, SUM_LANES / LANES)
            sums[v] = vec_mul_add(vec_load(a, PLI_F32, i + v * LANES),
                                  vec_load(b, PLI_F32, i + v * LANES), sums[v]);
    float total = sum_of_lanes(sums);
    for (; i < count; i++) total = mul_add(a[i], b[i], total);
    return total;
}

static double run_at_peak(int64_t rounds) {
    static volatile float seed = 0.5F; /* opaque, so that the loop cannot be folded away */
    vec sums[2 * TILE_ROWS], factor = vec_splat(seed), term = vec_splat(seed);
    FOR_UNROLLED (i, 2 * TILE_ROWS) sums[i] = vec_splat(seed);
    for (int64_t round = 0; round < rounds; round++)
        FOR_UNROLLED (i, 2 * TILE_ROWS) sums[i] = vec_mul_add(factor, term, sums[i]);
    FOR_UNROLLED (i, 2 * TILE_ROWS) term += sums[i];
    return term[0] > 0 ? 2.0 * LANES * 2 * TILE_ROWS * (double)rounds : 0;
}

#define LIST_BY_ROWS(kernel, name, dtype, rows) \
    .kernel[OPERAND_INDEX(dtype)][rows] = kernel##_##name##_##rows,

#define MICROKERNELS                                                                              \
    FOR_EACH_HEIGHT(LIST_TILES)                                                                   \
    FOR_EACH_STREAM(LIST_BY_ROWS)                                                                 \
    FOR_EACH_SLICE(LIST_SLICE).dequantize = dequantize, .tile_rows = TILE_ROWS,                   \
    .pv_transposed = pv_transposed, .copy = copy, .copy_panel = copy_panel,                       \
    .exponentiate = exponentiate, .exponentiate_rows = exponentiate_rows, .normalize = normalize, \
    .merge = merge, .has_nan = has_nan, .drop = drop, .softmax_backward = softmax_backward,       \
    .add_rows = add_rows, .add = add, .scale = scale_floats, .scaled_tanh = scaled_tanh,          \
    .add_scaled = add_scaled, .mask_scores = mask_scores, .dot = dot, .run_at_peak = run_at_peak, \
    .scan = &scan_microkernels
