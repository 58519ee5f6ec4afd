/* Writes superblocks in the layout of kernels/quantized.h, and checks their scales. */
#include "kernels/formats/format.h"

static void pack_codes(uint8_t *planes, int bits, int64_t column, const uint8_t *codes) {
    if (bits == 8) {
        for (int64_t k = 0; k < BLOCK_SIDE; k++) planes[k * BLOCK_SIDE + column] = codes[k];
        return;
    }
    const uint32_t nibbles = 0x0f0f0f0fU;
    uint32_t quads[BLOCK_QUADS], words[BLOCK_QUADS] = {0};
    memcpy(quads, codes, sizeof quads);
    for (int64_t i = 0; i < LOW_PLANES; i++)
        words[i] = (quads[2 * i] & nibbles) | (quads[2 * i + 1] & nibbles) << 4;
    for (int quad = 0, first = 0; bits > 4 && quad < BLOCK_QUADS; quad++, first += bits - 4)
        words[LOW_PLANES + first / 8] |= (quads[quad] >> 4 & nibbles) << (first % 8);
    for (int64_t i = 0; i < bits; i++)
        memcpy(planes + i * PLANE_BYTES + 4 * column, &words[i], sizeof *words);
}

void superblock_pack(uint8_t *header, weight_format format, int column, const superblock *from,
                     int blocks) {
    uint16_t *halves = (uint16_t *)(void *)header;
    halves[column] = from->scale;
    if (has_offsets(format)) halves[BLOCK_SIDE + column] = from->offset;
    const int64_t groups = groups_in_block(format);
    for (int64_t b = 0; b < blocks; b++) {
        uint8_t *block = header + block_start(format, b);
        if (format & FORMAT_SUPERBLOCKS) {
            for (int64_t g = 0; g < groups; g++)
                block[g * BLOCK_SIDE + column] = (uint8_t)from->scale_factors[b * groups + g];
            if (has_offsets(format))
                block[groups * BLOCK_SIDE + column] = (uint8_t)from->offset_factors[b];
        }
        pack_codes(block + factor_bytes(format), code_bits(format), column,
                   from->codes + b * BLOCK_SIDE);
    }
}

bool panel_is_finite(const uint8_t *panel, weight_format format, int64_t depth) {
    const uint16_t exponent = format & FORMAT_BF16_SCALES ? 0x7f80 : 0x7c00;
    uint16_t found = 0;
    for (int64_t k = 0; k < depth; k += superblock_depth(format)) {
        const uint16_t *halves = (const void *)(panel + header_start(format, k / BLOCK_SIDE));
#pragma omp simd reduction(| : found)
        for (int64_t i = 0; i < header_bytes(format) / 2; i++)
            found |= (halves[i] & exponent) == exponent;
    }
    return !found;
}
