/* What each instruction set provides. matmul.c and attention.c are written once over this.
 *
 * Every product is one chain of multiply-adds over the depth, in order, starting from zero.
 * Blocking, the number of rows, layout and threads never change that chain, so they never change a
 * bit. */
#ifndef PLIANT_KERNELS_ISA_H
#define PLIANT_KERNELS_ISA_H

#include "pliant.h"

enum {
    PANEL = 32,                        /* columns that are computed, and packed, together */
    DEPTH_BLOCK = 256,                 /* most depth in one pass over a panel */
    LEFT_STRIDE = DEPTH_BLOCK + PANEL, /* floats between copied rows, to spread over cache sets */
    MAX_TILE_ROWS = 12,
    OPERAND_DTYPES = 3,
    STREAM_ROWS = 4,       /* most rows of a product that only streams its right operand */
    STREAM_COLUMNS = 2048, /* and its most columns */
    STREAM_STRIDE = STREAM_COLUMNS + 16,
    TILE_PANELS = DEPTH_BLOCK / PANEL, /* in attention's tile of keys */
    SLICE_ROWS = 6,                    /* most queries in one of its products */
    SLICE_CHUNK = 128,                 /* elements of a query that lie together */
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
    const char *upcoming;  /* NULL, or memory to prefetch at an even pace */
    int64_t upcoming_step; /* bytes of it for each step of the depth */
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
    float *result; /* rows are STREAM_STRIDE apart */
} stream_product;

typedef void stream_function(const stream_product *product);

/* A tile of keys or values, in runs of PANEL keys. */
typedef struct {
    const char *panels[TILE_PANELS];
    pli_dtype dtype;
    int64_t stride; /* along the axis whose stride is not 1 */
} tile_panels;

typedef struct {
    const char *panels[TILE_PANELS];
    int count;
    int64_t bytes; /* of each */
} upcoming_tile;

/* A product over the keys from `begin` to `end` of a tile.
 *   score: result[rows, keys] = left[rows, size] * right[size, keys], with a stride of 1 along
 * keys. `left` is in chunks of [SLICE_ROWS, SLICE_CHUNK]. The rest of each panel may be written.
 *   mix:   result[rows, size] = left[rows, keys] * right[keys, size], with a stride of 1 along
 * size, which `right` and `result` round up to whole panels. Rows of keys are LEFT_STRIDE apart. */
typedef struct {
    const float *left;
    const tile_panels *right;
    int begin, end;
    int64_t size;
    float *result;
    const upcoming_tile *upcoming; /* NULL, or memory to prefetch */
} slice_product;

typedef void slice_function(const slice_product *product);

/* A matrix to be copied into f32 rows. */
typedef struct {
    const void *data;
    pli_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;
} matrix;

static inline matrix transposed(matrix m) {
    return (matrix){m.data, m.dtype, m.columns, m.rows, m.column_stride, m.row_stride};
}

/* scores[first, last) become exp(scale * score - max), and the rest of [from, to), widened to
 * multiples of 16, -0. Scores of -inf become -0 too, which marks a key as masked. */
typedef struct {
    float *scores;
    float scale;
    const float *given_max; /* NULL: their own */
    int first, last, from, to;
} score_row;

typedef struct {
    const uint8_t *allowed; /* either may be NULL */
    const float *bias;
    int64_t allowed_stride, bias_stride;
} score_masks;

typedef struct {
    float max, sum; /* of some scores, and of exp(score - max) */
} softmax_part;

typedef struct matrix_unit matrix_unit;
typedef struct integer_isa integer_isa;

typedef struct isa {
    const char *name;
    bool (*supported)(void);            /* NULL: on every CPU */
    const char *const *compiler_flags;  /* for generated code; ends with NULL */
    const matrix_unit *unit;            /* or NULL */
    const integer_isa *const *integers; /* best first, up to one that needs no more than this set */
    const struct isa *without_unit;     /* then: the set that runs the same generated code */
    int tile_rows;
    void (*multiply[OPERAND_DTYPES][MAX_TILE_ROWS + 1])(const tile_product *product);

    /* By dtype and rows: for a right operand with a stride of 1 within panels, or down columns. */
    stream_function *stream_panels[OPERAND_DTYPES][STREAM_ROWS + 1];
    stream_function *stream_columns[OPERAND_DTYPES][STREAM_ROWS + 1];

    slice_function *score[OPERAND_DTYPES][SLICE_ROWS + 1], *mix[OPERAND_DTYPES][SLICE_ROWS + 1];
    slice_function *mix_transposed; /* of f32, with left[keys, SLICE_ROWS] */

    void (*copy)(float *destination, int64_t destination_stride, const matrix *source);

    /* scores = scores * scale + bias, or -inf where the mask or the bias rules a key out. */
    void (*mask_scores)(float *scores, int64_t count, float scale, const score_masks *masks);

    softmax_part (*exponentiate)(const score_row *row);

    /* Dropout: weight i is kept if the random number for counter + i is at least `rate`. */
    void (*drop)(float *weights, int64_t count, float rate, int64_t key, int64_t counter);

    /* slopes = scale * (dropped * slopes - probabilities * share), and 0 where a key is masked. */
    void (*softmax_slopes)(float *slopes, const float *dropped, const float *probabilities,
                           float share, float scale, int64_t count);

    /* Folds one row's part, with its weighted values, into the running total. */
    void (*merge)(softmax_part *total, float *total_values, softmax_part part, const float *values,
                  int64_t count);
    bool (*has_nan)(const float *values, int64_t count); /* rounded up to whole vectors */
    void (*add)(float *totals, const float *values, int64_t count);
    void (*scale)(float *result, const float *values, float factor, int64_t count);

    /* One step of `mix` for one row, with the same rounding. */
    void (*add_scaled)(float *totals, float weight, const tile_panels *values, int key,
                       int64_t count);

    float (*dot)(const float *a, const float *b, int64_t count);

    /* Returns the floating-point operations done by `steps` rounds of independent multiply-adds:
     * the ceiling that benchmarks compare with. */
    double (*saturate)(int64_t steps);
} isa;

extern const isa isa_portable, isa_avx2, isa_avx512, isa_amx, isa_neon;
bool cpu_has_avx2(void);
bool cpu_has_avx512(void);
bool cpu_has_amx(void); /* for bf16 and int8; the first call asks Linux for the tiles */

/* All that this build holds, best first; ends with NULL. */
extern const isa *const all_isas[];

/* The one that PLIANT_ISA names, else the CPU's best. NULL, with the thread's error set. */
const isa *isa_select(void);

#endif
