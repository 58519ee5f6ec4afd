/* What the host tells each CUDA kernel. Generated code embeds this file's text.
 *
 * A kernel takes two pointers into device memory: to one of these structs, and to the status word.
 * A launch so holds no size and no tensor's address, and a graph of launches outlives both. */
#ifndef PLIANT_RUNTIME_CUDA_ARGUMENTS_H
#define PLIANT_RUNTIME_CUDA_ARGUMENTS_H

#include "kernels/kernel_ops.h"

#include <stdint.h>

/* Each struct begins with its launch's `order`: its number, shifted by this many bits. A check that
 * fails lowers the status word to its order plus the position of the bad entry, and a kernel does
 * nothing if the word is below its own order. */
enum { ORDER_SHIFT = 40 };

enum {
    WARP = 32,
    BLOCK_THREADS = 256,
    MOST_THREADS = 1024,
    ARGUMENT_ALIGNMENT = 128,
    PREFETCHED_LINES = 16, /* of later launches' arguments */
};

/* The values of pli_dtype, and quantised weights. */
enum { OF_BOOL = 1, OF_I32, OF_I64, OF_F16, OF_BF16, OF_F32, OF_F64, OF_QUANTIZED, ELEMENT_KINDS };

/* ---- Generated nests ---- */

/* A matmul's result. A row is the sum of `planes` consecutive rows of the data. */
typedef struct {
    float *data;
    int64_t stride, planes;
} product_view;

/* The addresses of the nest's buffers follow it, and then its sizes, as 64-bit words. */
typedef struct {
    uint64_t order;
    int64_t items;   /* that threads share out */
    int64_t columns; /* of the nest */
    int64_t updates; /* of a scatter, which must keep their order */
    /* The threads that share an item: how many, and how far apart. For a scatter `team` is the
     * number of warps among which the destinations are divided. */
    int32_t team, spread;
    /* A long reduction takes two launches. In the first, the grid's y counts its slices, which
     * leave their results in `partials`. The second merges those. */
    void *partials;
    int32_t slices, merges;
    product_view product;
} nest_arguments;

enum { VECTOR = 4 }; /* the columns of an item, where a nest's loads and stores are vectors */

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

enum { MOST_AXES = 8 };

typedef struct {
    int64_t rank, shape[MOST_AXES], strides[MOST_AXES];
} axes_view;

/* From any strides to row-major order. */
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
    PLANES = 3, /* of bf16, whose sum is exactly an f32 */
    FEW_ROWS = 4,
    ALONG_THREADS = 128,
    STRIP_COLUMNS = 2 * PACKED,
    STRIP_SHARED_FLOATS = BLOCK_THREADS / WARP * FEW_ROWS * STRIP_COLUMNS,
};

/* From any strides to rows that are padded with zeros. */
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

/* The epilogue's nest_arguments follow it. */
typedef struct {
    uint64_t order;
    const void *left, *right;
    int64_t batches, rows, depth, columns;
    int64_t left_batch_stride, left_stride;
    int64_t right_batch_stride, right_stride;
    int64_t format;   /* of quantised weights, whose panels cross the columns */
    int64_t epilogue; /* its kernel's number; 0 stores the product */
} few_rows_arguments;

typedef struct {
    uint64_t order;
    product_view product;
    float *to;
    int64_t rows, columns, stride, adds;
} store_arguments;

/* ---- Attention ---- */

enum {
    TILE = 32,         /* queries, and keys */
    TILE_WIDTH = 128,  /* the most elements of a head that a tile holds at once */
    MOST_SPLITS = WARP /* of a row's keys among blocks */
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
    int64_t rows, queries; /* queries count through all batches, tokens and heads */
    int64_t tokens, heads, kv_heads, keys, mask_keys, key_size, value_size;
    int64_t causal, window;
    int64_t blocks, chunks, splits; /* a unit of work is one of each, and a kv head */
    int64_t pitch;                  /* of a tile's rows in shared memory */
    float *results[ATTENTION_GRADIENTS];
    /* Forward with splits: each query's maxima, sums and weighted values. Backward: each query's
     * result times its cotangent. */
    float *partial;
    attention_operand operands[ATTENTION_BACKWARD_OPERANDS];
} __attribute__((aligned(16))) attention_arguments;

/* Shared memory holds a copy of the arguments, a square of weights, and then the tiles. */
enum {
    ATTENTION_ARGUMENT_FLOATS = 256,
    ATTENTION_FIXED_FLOATS = ATTENTION_ARGUMENT_FLOATS + TILE * TILE,
    FORWARD_TILES = 3,
    BACKWARD_TILES = 4,
    MOST_SHARED_BYTES = 4 * (ATTENTION_FIXED_FLOATS + BACKWARD_TILES * TILE * (TILE_WIDTH + 4)),
};

/* ---- Cross-entropy: a chunk's tokens, or for the total all of them ---- */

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
    const int64_t *places;
    uint64_t *new_keys;
    int64_t *new_places;
} sort_arguments;

/* ---- The kernels that are written by hand, apart from those for few rows ---- */

#define LIBRARY_KERNELS(X) \
    X(copy_bytes)          \
    X(gather_elements)     \
    X(check_range)         \
    X(pack_rows)           \
    X(store_product)       \
    X(attend)              \
    X(merge_splits)        \
    X(find_shares)         \
    X(query_gradients)     \
    X(key_gradients)       \
    X(score_tokens)        \
    X(add_bias_gradient)   \
    X(total_loss)          \
    X(make_keys)           \
    X(merge_runs)

#endif
