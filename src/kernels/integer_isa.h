/* What each set of integer dot-product instructions provides for quantised weights.
 *
 * With FORMAT_INT8_ACTIVATIONS, each block of a left row is rounded to bytes times a scale. A
 * group's dot product is then an exact integer, whichever instructions find it, and every kernel
 * adds the groups in order, with the same multiply-adds. So one row and many give the same bits. */
#ifndef PLIANT_KERNELS_INTEGER_ISA_H
#define PLIANT_KERNELS_INTEGER_ISA_H

#include "kernels/isa.h"
#include "kernels/quantized.h"

_Static_assert((int)BLOCK_SIDE == (int)PANEL, "a block is as wide as a panel");

/* A block of a left row. */
typedef struct {
    float scale, sum;  /* the sum of its rounded values, for weights with offsets */
    int32_t starts[2]; /* of each group's integer sum: these undo the weights' bias */
    int8_t codes[];    /* 32 bytes, or 32 int16 */
} rounded_block;

/* A block of a panel, unpacked for many rows. */
typedef struct {
    float scales[2][PANEL];
    union {
        float offsets[PANEL];
        int32_t starts[PANEL]; /* for int16, which no format with offsets takes */
    };
    int8_t
        codes[]; /* a plane for each quad; for int16, one for its even pair and one for its odd */
} expanded_block;

/* How the operands of `multiply` lie. Formats with the same `rounding` can share a left operand. */
typedef struct {
    int64_t left_bytes, right_bytes; /* of a rounded_block and an expanded_block */
    int rounding;                    /* a key, which only needs to compare */
} integer_layout;

/* result[rows, PANEL] = (accumulate ? result : 0) + left * right, in whole tiles of rows. */
typedef struct {
    weight_format format;
    int64_t rows, blocks;
    const char *left;    /* [tiles, blocks, tile_rows] of rounded_block */
    int64_t left_stride; /* bytes between tiles */
    const char *right;   /* [blocks] of expanded_block */
    float *result;
    int64_t result_stride;
    bool accumulate;
    const char *upcoming; /* memory to prefetch at an even pace */
    int64_t upcoming_bytes;
} integer_product;

/* result[rows, panels * PANEL] = a few rows times whole panels, as they stream from memory. */
typedef struct {
    weight_format format;
    int64_t rows, depth, panels;
    const char
        *left; /* [rows, blocks] of rounded_block or, without FORMAT_INT8_ACTIVATIONS, of f32 */
    const char *right;
    float *result;
    int64_t result_stride;
} quantized_stream;

/* The same weights in f32 arithmetic, which depends only on the width of the vectors. */
typedef struct {
    /* Gives a panel's blocks from `first` on, as [depth, PANEL]. */
    void (*widen)(float *to, const char *panel, weight_format format, int64_t first,
                  int64_t blocks);
    void (*stream)(const quantized_stream *product);
} float_kernels;

extern const float_kernels floats_portable, floats_256, floats_512, floats_neon;

struct integer_isa {
    const char *name;
    bool (*supported)(void); /* NULL: wherever its `isa` is */
    const float_kernels *floats;
    int tile_rows;

    /* `streams`: for `stream`, and not `multiply`. */
    integer_layout (*layout)(weight_format format, bool streams);

    /* Rounds whole blocks of a row, and puts them `stride` bytes apart. */
    void (*round)(char *to, int64_t stride, const float *row, int64_t blocks, weight_format format,
                  bool streams);

    /* Takes a panel's blocks from `first` on. */
    void (*expand)(char *to, const char *panel, weight_format format, int64_t first,
                   int64_t blocks);

    /* Around a thread's use of `multiply`, or NULL. */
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

/* The best of the set's that this CPU has. */
static inline const integer_isa *integer_isa_of(const isa *set) {
    const integer_isa *const *choice = set->integers;
    while ((*choice)->supported && !(*choice)->supported()) choice++;
    return *choice;
}

#endif
