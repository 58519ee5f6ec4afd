/* The arguments of the CUDA kernels. Generated code embeds this file's text.
 *
 * A kernel takes two pointers into device memory: to one of these structs, and to the status word.
 * A launch therefore holds no size and no tensor's address, so a CUDA graph stays valid when those
 * change. */
#ifndef PLIANT_RUNTIME_CUDA_ARGUMENTS_H
#define PLIANT_RUNTIME_CUDA_ARGUMENTS_H

#include "kernels/kernel_ops.h"

#include <stdint.h>

/* Each struct begins with `order`: its launch's number, shifted left by this many bits. A check
 * that fails lowers the status word to its order plus the position of the bad element. A kernel
 * does nothing if the word is below its own order, so the failure cancels all later launches. */
enum { ORDER_SHIFT = 40 };

enum {
    WARP = 32,
    BLOCK_THREADS = 256,
    MAX_BLOCK_THREADS = 1024,
    ARGUMENT_ALIGNMENT = 128,
    PREFETCHED_LINES = 16, /* of later launches' arguments */
};

/* The values of pli_dtype, and one more for quantised weights. */
enum { OF_BOOL = 1, OF_I32, OF_I64, OF_F16, OF_BF16, OF_F32, OF_F64, OF_QUANTIZED, ELEMENT_KINDS };

/* The later dtypes, which only sorting reads. It never meets OF_QUANTIZED. */
enum { OF_I8 = OF_F64 + 1, OF_I16, OF_U8, OF_U16, OF_U32, OF_U64 };

/* ---- Generated nests ---- */

/* A matmul's result. A row is the sum of `planes` consecutive rows of the data. */
typedef struct {
    float *data;
    int64_t stride, planes;
} product_view;

/* In memory this is followed by the addresses of the nest's buffers and then its sizes, as 64-bit
 * words. */
typedef struct {
    uint64_t order;
    int64_t items;   /* the units of work: see emit/cuda_loops.c */
    int64_t columns; /* of the nest */
    int64_t updates; /* of a scatter, which must keep their order */
    /* `team` threads cooperate on an item, and their indices are `member_stride` apart. For a
     * scatter, `team` is the number of warps among which the destinations are divided. */
    int32_t team, member_stride;
    /* A long reduction takes two launches. In the first, blockIdx.y selects a slice, whose result
     * goes to `partials`. The second has `merges` set, and combines those. */
    void *partials;
    int32_t slices, merges;
    product_view product;
} nest_arguments;

enum { VECTOR = 4 }; /* an item's columns, in a nest with vector loads and stores */

/* ---- Moving and checking ---- */

typedef struct {
    uint64_t order;
    void *to;
    const void *from; /* NULL to fill with `word` */
    int64_t bytes, word;
} copy_arguments;

typedef struct {
    uint64_t order;
    const void *values;
    int64_t dtype, count, min, limit;
} check_arguments;

enum { MAX_AXES = 8 };

typedef struct {
    int64_t rank, shape[MAX_AXES], strides[MAX_AXES];
} axes_view;

/* For a copy from any strides to row-major order. */
typedef struct {
    uint64_t order;
    void *to;
    const void *from;
    int64_t count, element_bytes;
    axes_view axes;
} gather_arguments;

/* ---- Matmul ---- */

enum {
    PACKED = 8, /* elements that a thread loads at once */
    PLANES = 3, /* an f32 is exactly the sum of this many bf16 */
    FEW_ROWS = 4,
    ALONG_THREADS = 128,
    STRIP_COLUMNS = 2 * PACKED,
    STRIP_SHARED_FLOATS = BLOCK_THREADS / WARP * FEW_ROWS * STRIP_COLUMNS,
};

/* For a copy from any strides to rows that are padded with zeros. */
typedef struct {
    uint64_t order;
    void *to;
    const void *from;
    int64_t to_dtype, from_dtype, planes;
    int64_t rows, columns, padded_columns;
    int64_t column_stride;
    int64_t format, panels_cross_rows; /* of one quantised matrix, which has no strides */
    axes_view row_axes;
} pack_arguments;

/* In memory this is followed by the epilogue's nest_arguments. */
typedef struct {
    uint64_t order;
    const void *left, *right;
    int64_t batches, rows, depth, columns;
    int64_t left_batch_stride, left_stride;
    int64_t right_batch_stride, right_stride;
    int64_t format;   /* of quantised weights, in panels of columns */
    int64_t epilogue; /* the epilogue's kernel number, or 0 to store the product */
} few_rows_arguments;

typedef struct {
    uint64_t order;
    product_view product;
    float *to;
    int64_t rows, columns, stride, adds;
} store_arguments;

/* ---- Attention ---- */

enum {
    TILE = 32,        /* the queries or keys in a tile */
    TILE_WIDTH = 128, /* the most elements of a head that a tile holds at once */
    MAX_SPLITS = WARP /* the most blocks that share a row's keys */
};

/* Which axis may be read PACKED elements at a time. */
enum { READ_SINGLY, READ_ALONG_HEAD, READ_ALONG_KEYS };

typedef struct {
    const void *data; /* NULL if absent */
    int64_t strides[4];
    int32_t dtype, reading;
} attention_operand;

typedef struct {
    uint64_t order;
    int64_t rows, queries; /* `queries` is batch * tokens * heads */
    int64_t tokens, heads, kv_heads, keys, mask_keys, key_size, value_size;
    int64_t causal, window, reach;
    int64_t blocks, chunks, splits; /* there are blocks * chunks * splits * kv_heads items */
    int64_t pitch;                  /* of a tile's rows in shared memory */
    float *results[ATTENTION_GRADIENTS];
    /* In a forward pass with splits, each query's maxima, sums and weighted values. In the backward
     * pass, each query's delta. */
    float *partial;
    attention_operand operands[ATTENTION_BACKWARD_OPERANDS];
} __attribute__((aligned(16))) attention_arguments;

/* Shared memory holds a copy of the arguments, TILE by TILE weights, and then the tiles. */
enum {
    ATTENTION_ARGUMENT_FLOATS = 288,
    ATTENTION_FIXED_FLOATS = ATTENTION_ARGUMENT_FLOATS + TILE * TILE,
    FORWARD_TILES = 3,
    BACKWARD_TILES = 4,
    MAX_SHARED_BYTES = 4 * (ATTENTION_FIXED_FLOATS + BACKWARD_TILES * TILE * (TILE_WIDTH + 4)),
};

/* ---- Cross-entropy: `count` is a chunk's tokens, or all of them for total_loss ---- */

typedef struct {
    uint64_t order;
    float *logits, *losses, *total, *bias_gradient;
    const int64_t *targets;
    const float *weights, *bias;
    int64_t target_stride, weight_stride, bias_stride;
    int64_t first, count, classes, stride, wants_gradients;
} cross_entropy_arguments;

/* ---- Sorting ---- */

typedef struct {
    uint64_t order;
    const void *values;
    int64_t dtype, row_stride, stride, descending;
    int64_t count, length, run; /* sorted runs of this length are merged in pairs */
    const uint64_t *keys;
    const int64_t *indices;
    uint64_t *new_keys;
    int64_t *new_indices;
} sort_arguments;

/* ---- The hand-written kernels, apart from those of few_rows.cuh ---- */

#define LIBRARY_KERNELS(X) \
    X(copy_bytes)          \
    X(gather_elements)     \
    X(check_range)         \
    X(pack_rows)           \
    X(store_product)       \
    X(attend)              \
    X(merge_splits)        \
    X(find_deltas)         \
    X(query_gradients)     \
    X(key_gradients)       \
    X(score_tokens)        \
    X(add_bias_gradient)   \
    X(total_loss)          \
    X(make_keys)           \
    X(merge_runs)

#endif
