/* The formats of quantised weights. Each has a file here and a row in table.c, and says only how
 * its codes and scales are obtained. Kernels follow the layout in kernels/quantized.h, and name no
 * format. */
#ifndef PLIANT_KERNELS_FORMATS_FORMAT_H
#define PLIANT_KERNELS_FORMATS_FORMAT_H

#include "kernels/quantized.h"
#include "pliant.h"

#include <string.h>

enum {
    SUPERBLOCK_BLOCKS = 1 << SUPERBLOCK_SHIFT,
    SUPERBLOCK_DEPTH = SUPERBLOCK_BLOCKS * BLOCK_SIDE
};

/* One output's part of a superblock, with a byte for each code. */
typedef struct {
    uint8_t codes[SUPERBLOCK_DEPTH];
    int8_t scale_factors[2 * SUPERBLOCK_BLOCKS], offset_factors[SUPERBLOCK_BLOCKS];
    uint16_t scale, offset;
} superblock;

typedef struct {
    const char *name;
    weight_format layout;

    /* Pliant's own formats quantise floats. The weights are finite, and fill `blocks` blocks. */
    void (*quantize)(superblock *to, const float *weights, int blocks);

    /* GGUF's formats decode a block of the file, which becomes one superblock here. */
    void (*decode)(superblock *to, const uint8_t *from);
    int gguf_type, gguf_bytes;
} format_definition;

/* Returns NULL for PLI_QUANTIZATION_NONE and for an unknown value. */
const format_definition *format_find(pli_quantization quantization);

static inline pli_quantization quantization_of(weight_format format) {
    return (pli_quantization)(format >> FORMAT_ID_SHIFT);
}

static inline int64_t superblock_depth(weight_format format) {
    return BLOCK_SIDE << superblock_shift(format);
}

static inline double bits_per_weight(weight_format format) {
    return 8.0 * (double)panel_bytes(format, SUPERBLOCK_DEPTH) / (SUPERBLOCK_DEPTH * BLOCK_SIDE);
}

/* ---- pack.c ---- */

/* Writes one column of the superblock at `header`. */
void superblock_pack(uint8_t *header, weight_format format, int column, const superblock *from,
                     int blocks);

/* Whether each scale and offset of a panel is finite. */
bool panel_is_finite(const uint8_t *panel, weight_format format, int64_t depth);

/* ---- For the formats ---- */

static inline uint16_t half_at(const uint8_t *bytes) {
    return (uint16_t)(bytes[0] | bytes[1] << 8);
}

/* Rounds a scale up to bf16, so that no code overflows. */
static inline uint16_t bf16_at_least(float positive) {
    return (uint16_t)((f32_bits(positive) + 0xffff) >> 16);
}

static inline float nearest_integer(float small) { return small + 0x1.8p23F - 0x1.8p23F; }

/* GGUF stores `count` codes in the low nibbles of `count` bytes, and the next `count` in the high
 * nibbles. */
static inline void split_nibbles(uint8_t *restrict codes, const uint8_t *restrict bytes,
                                 int count) {
#pragma omp simd
    for (int i = 0; i < count; i++) {
        codes[i] = bytes[i] & 15;
        codes[count + i] = bytes[i] >> 4;
    }
}

/* Bit i of the four bytes at `bits` is the fifth bit of code i. The multiplication spreads a nibble
 * over four bytes. */
static inline void add_fifth_bits(uint8_t *codes, const uint8_t *bits) {
    for (size_t quad = 0; quad < BLOCK_QUADS; quad++) {
        uint32_t four;
        memcpy(&four, codes + 4 * quad, sizeof four);
        four |= ((bits[quad / 2] >> (quad % 2 * 4) & 15U) * 0x204081U & 0x01010101U) << 4;
        memcpy(codes + 4 * quad, &four, sizeof four);
    }
}

/* Decodes the 16 bytes that begin a block of Q4_K or Q5_K. It is defined in q4_k.c. */
void decode_k_scales(superblock *to, const uint8_t *from);

#endif
