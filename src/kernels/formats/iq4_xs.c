/* GGUF's IQ4_XS: an f16 scale, a 6-bit factor for each of 8 blocks (their high bits, then their low
 * nibbles), and 256 nibbles as in IQ4_NL. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    const int high = half_at(from + 2);
    to->scale = half_at(from);
    for (int64_t b = 0; b < SUPERBLOCK_BLOCKS; b++) {
        int low = from[4 + b / 2] >> (b % 2 * 4) & 15;
        to->scale_factors[b] = (int8_t)((low | (high >> (2 * b) & 3) << 4) - 32);
        split_nibbles(to->codes + b * BLOCK_SIDE, from + 8 + 16 * b, 16);
    }
}

const format_definition format_iq4_xs = {"IQ4_XS", 4 | FORMAT_NONLINEAR | FORMAT_SUPERBLOCKS,
                                         .decode = decode, .gguf_type = 23, .gguf_bytes = 136};
