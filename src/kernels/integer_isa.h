/* The kernels that each set of integer dot-product instructions provides for quantised weights.
 *
 * With FORMAT_INT8_ACTIVATIONS, each block of a left row is quantised to int8 with its own scale. A
 * group's dot product is then an exact integer, whichever instructions compute it, and every kernel
 * adds the groups in order, with the same multiply-adds. So one row and many give the same bits. */
#ifndef PLIANT_KERNELS_INTEGER_ISA_H
#define PLIANT_KERNELS_INTEGER_ISA_H

#include "kernels/isa.h"
#include "kernels/quantized.h"

_Static_assert((int)BLOCK_SIDE == (int)PANEL, "a block is as wide as a panel");

/* One quantised block of a row of the left operand. */
typedef struct {
    /* `sum` adds up the dequantised values, and is multiplied by the weights' offsets. */
    float scale, sum;
    /* Each group's integer sum starts from this value, which cancels the bias added to the
     * weights. */
    int32_t compensation[2];
    int8_t codes[]; /* 32 bytes, or 32 int16 */
} activation_block;

/* One block of a panel, unpacked so that many rows can reuse it. */
typedef struct {
    float scales[2][PANEL];
    union {
        float offsets[PANEL];
        int32_t compensation[PANEL]; /* only for int16 codes, which never have offsets */
    };
    /* A plane for each quad. In int16 a quad has two planes, for its even and its odd codes. */
    int8_t codes[];
} unpacked_block;

/* The sizes of the operands of `multiply`. Formats with the same `left_key` can share a left
 * operand. */
typedef struct {
    int64_t left_bytes, right_bytes; /* of an activation_block and an unpacked_block */
    int left_key;                    /* identifies how activations are quantised and stored */
} integer_layout;

/* result[rows, PANEL] = (accumulate ? result : 0) + left * right, in whole tiles of rows. */
typedef struct {
    weight_format format;
    int64_t rows, blocks;
    const char *left;    /* [tiles, blocks, tile_rows] of activation_block */
    int64_t left_stride; /* bytes between tiles */
    const char *right;   /* [blocks] of unpacked_block */
    float *result;
    int64_t result_stride;
    bool accumulate;
    const char *prefetch; /* memory to prefetch at an even pace */
    int64_t prefetch_bytes;
} integer_product;

/* result[rows, panels * PANEL] = at most STREAM_ROWS rows times whole panels, as they stream from
 * memory. */
typedef struct {
    weight_format format;
    int64_t rows, depth, panels;
    /* [rows, blocks] of activation_block or, without FORMAT_INT8_ACTIVATIONS, of f32. */
    const char *left;
    const char *right;
    float *result;
    int64_t result_stride;
    bool one_stream; /* what the set's prefers_one_stream says */
} quantized_stream;

/* Kernels for quantised weights in f32 arithmetic. There is one table for each vector width. */
typedef struct {
    /* Converts `blocks` blocks of a panel, starting at block `first`, to [depth, PANEL]. */
    void (*dequantize)(float *to, const char *panel, weight_format format, int64_t first,
                       int64_t blocks);
    void (*stream)(const quantized_stream *product);
} float_kernels;

extern const float_kernels floats_portable, floats_256, floats_512, floats_neon;

struct integer_isa {
    const char *name;
    bool (*supported)(void); /* NULL if it needs nothing beyond its `isa` */
    const float_kernels *floats;
    int tile_rows;

    /* `streams` says that the operands are for `stream` rather than `multiply`. */
    integer_layout (*layout)(weight_format format, bool streams);

    /* Quantises whole blocks of a row of activations, and stores them `stride` bytes apart. */
    void (*quantize)(char *to, int64_t stride, const float *row, int64_t blocks,
                     weight_format format, bool streams);

    /* Converts `blocks` blocks of a panel, starting at block `first`, to unpacked_blocks. */
    void (*unpack)(char *to, const char *panel, weight_format format, int64_t first,
                   int64_t blocks);

    /* Each thread calls these around its calls of `multiply`. They may be NULL. */
    void (*begin)(weight_format format);
    void (*end)(void);

    void (*multiply)(const integer_product *product);
    void (*stream)(const quantized_stream *product);
};

extern const integer_isa integer_portable, integer_avx2, integer_avx_vnni, integer_avx512_vnni,
    integer_amx, integer_neon_dot;
bool cpu_has_avx_vnni(void);
bool cpu_has_avx512_vnni(void);
bool cpu_has_neon_dot(void);

/* Returns the best integer kernels of `set` that this CPU supports. */
static inline const integer_isa *integer_isa_of(const isa *set) {
    const integer_isa *const *choice = set->integers;
    while ((*choice)->supported && !(*choice)->supported()) choice++;
    return *choice;
}

#endif
