/* GGUF's Q5_1: an f16 scale and offset, 32 high bits, and 32 nibbles. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    to->offset = half_at(from + 2);
    split_nibbles(to->codes, from + 8, 16);
    add_fifth_bits(to->codes, from + 4);
}

const format_definition format_q5_1 = {"Q5_1", 5 | FORMAT_OFFSETS, .decode = decode, .gguf_type = 7,
                                       .gguf_bytes = 24};
