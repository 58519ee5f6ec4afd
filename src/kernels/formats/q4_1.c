/* GGUF's Q4_1: an f16 scale and offset, and 32 nibbles. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    to->offset = half_at(from + 2);
    split_nibbles(to->codes, from + 4, 16);
}

const format_definition format_q4_1 = {"Q4_1", 4 | FORMAT_OFFSETS, .decode = decode, .gguf_type = 3,
                                       .gguf_bytes = 20};
