/* The microkernels that each instruction set provides. The matmul and attention drivers are written
 * once, over this table.
 *
 * A matmul is left[rows, depth] * right[depth, columns], which BLAS calls M, K and N. A panel is
 * PANEL columns of the right operand (BLIS's micropanel, with NR = PANEL), and a tile is the part
 * of the result that a microkernel keeps in registers (MR = tile_rows).
 *
 * Each output is one chain of multiply-adds over the depth, in order, starting from zero. Blocking,
 * the number of rows, layout and threads never change that chain, so they never change a bit. */
#ifndef PLIANT_KERNELS_ISA_H
#define PLIANT_KERNELS_ISA_H

#include "pliant.h"

enum {
    PANEL = 32,                        /* columns that are computed and packed together */
    CHUNK_DEPTH = 256,                 /* the greatest depth of one microkernel call */
    LEFT_STRIDE = CHUNK_DEPTH + PANEL, /* floats between copied rows, padded for the cache */
    MAX_TILE_ROWS = 12,
    OPERAND_DTYPES = 3,
    STREAM_ROWS = 4,       /* the most rows that a streaming (GEMV-like) microkernel takes */
    STREAM_COLUMNS = 2048, /* the most columns that it takes */
    STREAM_STRIDE = STREAM_COLUMNS + 16,
    TILE_PANELS = CHUNK_DEPTH / PANEL, /* panels in one of attention's tiles of keys */
    SLICE_ROWS = 6,                    /* the most queries in a QK or PV microkernel */
};

#define OPERAND_INDEX(dtype) ((int)(dtype)-PLI_F16)

static inline int64_t element_bytes(pli_dtype operand) { return operand == PLI_F32 ? 4 : 2; }

/* result[rows, PANEL] = (accumulate ? result : 0) + left[rows, depth] * right[depth, PANEL] */
typedef struct {
    int64_t depth;
    const float *left;
    int64_t left_stride;
    const void *right;
    int64_t right_stride;
    const char *prefetch;    /* NULL, or memory to prefetch at an even pace */
    int64_t prefetch_stride; /* bytes to prefetch for each unit of depth */
    float *result;
    int64_t result_stride;
    bool accumulate;
} tile_product;

/* result[rows, columns] = left[rows, depth] * right[depth, columns], in whole panels. */
typedef struct {
    int64_t depth, columns;
    const float *left;
    int64_t left_stride;
    const void *right;
    int64_t right_stride; /* along the axis whose stride is not 1 */
    int64_t panel_stride;
    float *result;   /* rows are STREAM_STRIDE apart */
    bool one_stream; /* what the set's prefers_one_stream says */
} stream_product;

typedef void stream_function(const stream_product *product);

/* Keys and values may also be i8, with a scale for each key. The kernels multiply the two as they
 * load them, so their results have the bits that those products in f32 would give. */
enum { CACHE_DTYPES = OPERAND_DTYPES + 1 };
#define CACHE_INDEX(dtype) ((dtype) == PLI_I8 ? OPERAND_DTYPES : OPERAND_INDEX(dtype))

static inline int64_t cache_bytes(pli_dtype dtype) {
    return dtype == PLI_I8 ? 1 : element_bytes(dtype);
}

/* A tile of keys or values, as panels of PANEL keys each. */
typedef struct {
    const char *panels[TILE_PANELS];
    const char *scales[TILE_PANELS]; /* with i8: each panel's, as contiguous f32 */
    pli_dtype dtype;
    int64_t stride; /* along the axis whose stride is not 1 */
} tile_panels;

/* Panels of memory to prefetch. */
typedef struct {
    const char *panels[TILE_PANELS];
    int count;
    int64_t bytes; /* of each panel */
    bool in_order; /* one panel after another, and not a little of each in turn */
} prefetch_list;

/* One of attention's two products, for a slice of queries and keys `begin` to `end` of a tile.
 *
 * QK: result[rows, keys] = left[rows, size] * right[size, keys]. `right` is contiguous along the
 * keys, and the rows of `left` are `left_stride` apart. Whole panels may be written.
 *
 * PV: result[rows, size] = left[rows, keys] * right[keys, size]. `right` and `result` are
 * contiguous along the size, and padded to whole panels.
 *
 * The rows of QK's result and of PV's left operand are LEFT_STRIDE apart. */
typedef struct {
    const float *left;
    const tile_panels *right;
    int begin, end;
    int64_t size;
    float *result;
    const prefetch_list *prefetch; /* NULL, or memory to prefetch */
    int64_t left_stride;           /* QK only */
    bool accumulate;               /* PV only: the sums continue from `result` */
} slice_product;

typedef void slice_function(const slice_product *product);

/* A strided 2-D view. */
typedef struct {
    const void *data;
    pli_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
} matrix;

static inline matrix transposed(matrix m) {
    return (matrix){m.data, m.dtype, m.columns, m.rows, m.column_stride, m.row_stride};
}

/* One query's scores, for a softmax in place. scores[first, last) become exp(scale * score - max).
 * The rest of [from, to), rounded out to multiples of 16, become -0, which marks a key as masked.
 * Scores of -inf become -0 too. */
typedef struct {
    float *scores;
    float scale;
    const float *given_max; /* if NULL, the maximum of these scores is used */
    int first, last, from, to;
} score_row;

typedef struct {
    const uint8_t *allowed; /* either may be NULL */
    const float *bias;
    int64_t allowed_stride, bias_stride;
} score_masks;

typedef struct {
    float max, sum; /* the online softmax's m and l: sum adds up exp(score - max) */
} softmax_stats;

typedef struct matrix_unit matrix_unit;
typedef struct integer_isa integer_isa;
typedef struct scan_kernels scan_kernels;

typedef struct isa {
    const char *name;
    bool (*supported)(void); /* NULL if every CPU is supported */
    bool (*pays)(void);      /* where false, only PLIANT_ISA chooses the set; NULL means always */
    const char *const *compiler_flags; /* for generated code; ends with NULL */
    const matrix_unit *unit;           /* or NULL */
    /* Best first. The last one needs nothing beyond this instruction set. */
    const integer_isa *const *integers;
    /* If there is a unit, this is the next best set, which runs the same generated code. */
    const struct isa *without_unit;
    /* Whether a core reads memory faster from one stream that is prefetched far ahead than from
     * several at once. NULL means no. */
    bool (*prefers_one_stream)(void);
    int tile_rows;
    void (*multiply[OPERAND_DTYPES][MAX_TILE_ROWS + 1])(const tile_product *product);

    /* Indexed by dtype and rows. stream_panels takes a right operand whose rows are contiguous
     * within a panel, and stream_columns one whose columns are contiguous. */
    stream_function *stream_panels[OPERAND_DTYPES][STREAM_ROWS + 1];
    stream_function *stream_columns[OPERAND_DTYPES][STREAM_ROWS + 1];

    slice_function *qk[CACHE_DTYPES][SLICE_ROWS + 1], *pv[CACHE_DTYPES][SLICE_ROWS + 1];
    slice_function *pv_transposed; /* in f32, with `left` as [keys, SLICE_ROWS] */

    /* Converts a matrix to rows of f32. */
    void (*copy)(float *destination, int64_t destination_stride, const matrix *source);

    /* The same into a panel [rows, PANEL], which it pads with zeros. */
    void (*copy_panel)(float *panel, const matrix *source);

    /* Converts i8 to rows of f32, times `scales`, which are f32 of the same shape. */
    void (*dequantize)(float *destination, int64_t destination_stride, const matrix *codes,
                       const matrix *scales);

    /* scores = scores * scale + bias, or -inf where the mask or the bias rules a key out. */
    void (*mask_scores)(float *scores, int64_t count, float scale, const score_masks *masks);

    /* result = tanh(factor * values), for a soft cap. The two may be the same array. */
    void (*scaled_tanh)(float *result, const float *values, float factor, int64_t count);

    softmax_stats (*exponentiate)(const score_row *row);

    /* The same with the same bits, and faster on short rows. The rows are LEFT_STRIDE apart, and
     * have the same `scale`, `from` and `to`. */
    void (*exponentiate_rows)(const score_row *rows, int count, softmax_stats *stats);

    /* Divides each row of PV's result by its softmax's sum. A sum of 0 gives zeros. */
    void (*normalize)(float *result, int64_t result_stride, const matrix *values,
                      const softmax_stats *stats);

    /* Dropout: weight i is kept if the random number for counter + i is at least `rate`. */
    void (*drop)(float *weights, int64_t count, float rate, int64_t key, int64_t counter);

    /* The softmax's backward pass, which turns dP into dS in place, for `rows` that hold weights
     * after dropout. `gradients` and `probabilities` are laid out as those are. Masked keys get 0.
     *   gradients = scale * (weights * gradients - probabilities * delta) */
    void (*softmax_backward)(float *gradients, const score_row *rows, int count,
                             const float *probabilities, const float *deltas, float scale);

    /* Adds contiguous rows of f32 to those of `totals`. */
    void (*add_rows)(float *totals, int64_t totals_stride, const matrix *values);

    /* The online softmax's update: merges one tile's statistics and weighted values into a query's
     * running totals. */
    void (*merge)(softmax_stats *total, float *total_values, softmax_stats stats,
                  const float *values, int64_t count);
    bool (*has_nan)(const float *values, int64_t count); /* reads whole vectors */
    void (*add)(float *totals, const float *values, int64_t count);
    void (*scale)(float *result, const float *values, float factor, int64_t count);

    /* Adds one key's term of PV for one row, with the same rounding as `pv`. */
    void (*add_scaled)(float *totals, float weight, const tile_panels *values, int key,
                       int64_t count);

    float (*dot)(const float *a, const float *b, int64_t count);

    /* Runs rounds of independent multiply-adds, and returns the number of floating-point
     * operations. Its speed is the peak that benchmarks compare with. */
    double (*run_at_peak)(int64_t rounds);

    const scan_kernels *scan;
} isa;

static inline bool prefers_one_stream(const isa *set) {
    return set->prefers_one_stream && set->prefers_one_stream();
}

extern const isa isa_portable, isa_avx2, isa_avx512, isa_avx512_bf16, isa_amx, isa_neon;
bool cpu_has_avx2(void);
bool cpu_has_avx512(void);
bool cpu_has_avx512_bf16(void);
bool cpu_has_fast_avx512_bf16(void);
bool cpu_prefers_one_stream(void);
bool cpu_has_amx(void); /* for bf16 and int8; the first call asks Linux for the tiles */

/* The instruction sets in this build, best first. The list ends with NULL. */
extern const isa *const all_isas[];

/* Returns the set that PLIANT_ISA names, or else the CPU's best. On failure it returns NULL and
 * sets the thread's error. */
const isa *isa_select(void);

#endif
