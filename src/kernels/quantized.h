/* The memory layout of quantised weights. Generated code embeds this file's text, and may be CUDA
 * C++.
 *
 * A matrix is a sequence of panels, each with 32 outputs (columns) and all their inputs (the
 * depth). A panel is a sequence of superblocks, each a header followed by its blocks. A block
 * covers 32 inputs. A code is the integer stored for a weight, and its level is the integer it
 * stands for.
 *
 *   header: scales[32], then offsets[32] if there are any, in f16 or bf16
 *   block:  with FORMAT_SUPERBLOCKS, int8 factors[32] for each group's scales, and for the
 *           offsets if there are any; then the codes
 *   weight = (scale * factor) * level + offset * factor, where both products are exact
 *
 * 8-bit codes are signed, and stored as [depth, 32]. Narrower codes are stored in planes of [32, 4]
 * bytes, since dot-product instructions take a quad: four consecutive inputs of one column. Each of
 * the first four planes has the low nibbles of two quads, and the other planes have the high
 * bits. */
#ifndef PLIANT_KERNELS_QUANTIZED_H
#define PLIANT_KERNELS_QUANTIZED_H

#ifndef PLIANT_BASE_SCALAR_H /* generated code embeds that header already */
#include "base/scalar.h"
#endif

/* A layout, as the sum of the fields below, or 0 for floats. The code in exports reads these
 * values. */
typedef int64_t weight_format;

enum {
    FORMAT_CODE_BITS = 15,            /* 4, 5, 6 or 8 */
    FORMAT_BF16_SCALES = 1 << 4,      /* else f16 */
    FORMAT_OFFSETS = 1 << 5,          /* else a narrow code's level is code - 2^(bits - 1) */
    FORMAT_SUPERBLOCKS = 1 << 6,      /* 8 blocks share a header, or fewer at a panel's end */
    FORMAT_HALF_GROUPS = 1 << 7,      /* each half of a block has its own factor */
    FORMAT_NONLINEAR = 1 << 8,        /* a code's level is nonlinear_level(code) */
    FORMAT_INT8_ACTIVATIONS = 1 << 9, /* matmuls quantise the left operand to int8, in blocks */
    FORMAT_ID_SHIFT = 16,             /* the higher bits hold the pli_quantization */
};

enum {
    BLOCK_SIDE = 32,
    BLOCK_QUADS = BLOCK_SIDE / 4,
    PLANE_BYTES = 4 * BLOCK_SIDE,
    LOW_PLANES = 4,
    SUPERBLOCK_SHIFT = 3,
};

SCALAR int code_bits(weight_format f) { return (int)(f & FORMAT_CODE_BITS); }
SCALAR int has_offsets(weight_format f) { return (f & FORMAT_OFFSETS) != 0; }
SCALAR int groups_in_block(weight_format f) { return f & FORMAT_HALF_GROUPS ? 2 : 1; }
SCALAR int superblock_shift(weight_format f) {
    return f & FORMAT_SUPERBLOCKS ? SUPERBLOCK_SHIFT : 0;
}

/* The code whose level is zero, if codes are narrow and linear. */
SCALAR int zero_code(weight_format f) { return has_offsets(f) ? 0 : 1 << (code_bits(f) - 1); }

/* The 16 nonlinear levels, as signed bytes in ascending order. */
#define NONLINEAR_LOW 0xf6eaddcfbfad9881U
#define NONLINEAR_HIGH 0x7159453526190d01U

SCALAR int nonlinear_level(int code) {
    const uint64_t eight = code < 8 ? NONLINEAR_LOW : NONLINEAR_HIGH;
    return (int8_t)(eight >> (code % 8 * 8));
}

/* ---- Sizes and positions, in bytes from the start of a panel ---- */

SCALAR int64_t header_bytes(weight_format f) { return 2 * BLOCK_SIDE * (1 + has_offsets(f)); }

SCALAR int64_t factor_bytes(weight_format f) {
    return f & FORMAT_SUPERBLOCKS ? BLOCK_SIDE * (groups_in_block(f) + has_offsets(f)) : 0;
}

SCALAR int64_t block_bytes(weight_format f) { return factor_bytes(f) + PLANE_BYTES * code_bits(f); }

SCALAR int64_t header_start(weight_format f, int64_t block) {
    return (block >> superblock_shift(f)) *
           (header_bytes(f) + (block_bytes(f) << superblock_shift(f)));
}

SCALAR int64_t block_start(weight_format f, int64_t block) {
    return ((block >> superblock_shift(f)) + 1) * header_bytes(f) + block * block_bytes(f);
}

SCALAR int64_t panel_bytes(weight_format f, int64_t depth) {
    return depth ? block_start(f, (depth - 1) / BLOCK_SIDE) + block_bytes(f) : 0;
}

/* ---- One weight ---- */

SCALAR float header_entry(weight_format f, const uint8_t *header, int index) {
    const uint16_t half = ((const uint16_t *)(const void *)header)[index];
    return f & FORMAT_BF16_SCALES ? bf16_to_f32(half) : f16_to_f32(half);
}

SCALAR int level_in_block(weight_format f, const uint8_t *codes, int k, int column) {
    if (code_bits(f) == 8) return (int8_t)codes[k * BLOCK_SIDE + column];
    const int quad = k / 4, byte = 4 * column + k % 4, high_bits = code_bits(f) - 4;
    int code = codes[quad / 2 * PLANE_BYTES + byte] >> (quad % 2 * 4) & 15;
    if (high_bits) {
        const int first = quad * high_bits;
        code |= (codes[(LOW_PLANES + first / 8) * PLANE_BYTES + byte] >> (first % 8) &
                 ((1 << high_bits) - 1))
                << 4;
    }
    return f & FORMAT_NONLINEAR ? nonlinear_level(code) : code - zero_code(f);
}

SCALAR float quantized_weight(const void *data, weight_format f, int64_t depth, int64_t output,
                              int64_t input) {
    const uint8_t *panel = (const uint8_t *)data + output / BLOCK_SIDE * panel_bytes(f, depth),
                  *header = panel + header_start(f, input / BLOCK_SIDE),
                  *block = panel + block_start(f, input / BLOCK_SIDE);
    const int k = (int)(input % BLOCK_SIDE), column = (int)(output % BLOCK_SIDE),
              groups = groups_in_block(f);
    float scale = header_entry(f, header, column);
    if (f & FORMAT_SUPERBLOCKS)
        scale *= (float)(int8_t)block[k * groups / BLOCK_SIDE * BLOCK_SIDE + column];
    const float scaled = scale * (float)level_in_block(f, block + factor_bytes(f), k, column);
    if (!has_offsets(f)) return scaled;
    float offset = header_entry(f, header, BLOCK_SIDE + column);
    if (f & FORMAT_SUPERBLOCKS) offset *= (float)(int8_t)block[groups * BLOCK_SIDE + column];
    return scaled + offset;
}

/* Reads a weight by its index in [outputs / 32, depth rounded up to blocks, 32]. */
SCALAR float quantized_in_panels(const void *data, weight_format f, int64_t panel_stride,
                                 int64_t index) {
    return quantized_weight(data, f, panel_stride / BLOCK_SIDE,
                            index / panel_stride * BLOCK_SIDE + index % BLOCK_SIDE,
                            index % panel_stride / BLOCK_SIDE);
}

/* Reads a weight by its index in [outputs, depth]. */
SCALAR float quantized_in_rows(const void *data, weight_format f, int64_t depth, int64_t index) {
    return quantized_weight(data, f, depth, index / depth, index % depth);
}

#endif
