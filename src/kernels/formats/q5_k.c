/* GGUF's Q5_K: like Q4_K, with 32 more bytes before the nibbles. Bit b of byte k is the fifth bit
 * of code k in block b. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    const uint8_t *high = from + 16, *nibbles = from + 48;
    decode_k_scales(to, from);
    for (int64_t i = 0; i < 4; i++) split_nibbles(to->codes + 64 * i, nibbles + 32 * i, 32);
    for (int b = 0; b < SUPERBLOCK_BLOCKS; b++)
#pragma omp simd
        for (int k = 0; k < BLOCK_SIDE; k++)
            to->codes[b * BLOCK_SIDE + k] |= (high[k] >> b & 1) << 4;
}

const format_definition format_q5_k = {"Q5_K", 5 | FORMAT_OFFSETS | FORMAT_SUPERBLOCKS,
                                       .decode = decode, .gguf_type = 13, .gguf_bytes = 176};
