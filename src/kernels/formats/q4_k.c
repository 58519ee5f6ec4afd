/* GGUF's Q4_K: an f16 scale and minimum, 6-bit factors of both for each of 8 blocks, and 256
 * nibbles. */
#include "kernels/formats/format.h"

/* The first four blocks have a byte for each factor. The last four share four bytes for their low
 * nibbles, and use the spare bits of the first eight. The minimum is subtracted. */
void decode_k_scales(superblock *to, const uint8_t *from) {
    const uint8_t *scales = from + 4, *minimums = from + 8, *nibbles = from + 12;
    to->scale = half_at(from);
    to->offset = half_at(from + 2) ^ 0x8000;
    for (int i = 0; i < 4; i++) {
        to->scale_factors[i] = (int8_t)(scales[i] & 63);
        to->offset_factors[i] = (int8_t)(minimums[i] & 63);
        to->scale_factors[4 + i] = (int8_t)((nibbles[i] & 15) | scales[i] >> 6 << 4);
        to->offset_factors[4 + i] = (int8_t)(nibbles[i] >> 4 | minimums[i] >> 6 << 4);
    }
}

static void decode(superblock *to, const uint8_t *from) {
    decode_k_scales(to, from);
    for (int64_t i = 0; i < 4; i++) split_nibbles(to->codes + 64 * i, from + 16 + 32 * i, 32);
}

const format_definition format_q4_k = {"Q4_K", 4 | FORMAT_OFFSETS | FORMAT_SUPERBLOCKS,
                                       .decode = decode, .gguf_type = 12, .gguf_bytes = 144};
