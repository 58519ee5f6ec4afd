/* GGUF's Q6_K: 256 nibbles, 256 pairs of high bits, a signed factor for each 16 weights, and an f16
 * scale. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    const uint8_t *high = from + 128;
    for (int64_t half = 0; half < 2; half++)
        split_nibbles(to->codes + 128 * half, from + 64 * half, 64);
    for (int b = 0; b < SUPERBLOCK_BLOCKS; b++)
#pragma omp simd
        for (int k = 0; k < BLOCK_SIDE; k++)
            to->codes[b * BLOCK_SIDE + k] |= (high[b / 4 * BLOCK_SIDE + k] >> (b % 4 * 2) & 3) << 4;
    memcpy(to->scale_factors, from + 192, 16);
    to->scale = half_at(from + 208);
}

const format_definition format_q6_k = {"Q6_K", 6 | FORMAT_SUPERBLOCKS | FORMAT_HALF_GROUPS,
                                       .decode = decode, .gguf_type = 14, .gguf_bytes = 210};
