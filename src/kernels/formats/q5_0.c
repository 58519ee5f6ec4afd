/* GGUF's Q5_0: an f16 scale, 32 high bits, and 32 nibbles. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    split_nibbles(to->codes, from + 6, 16);
    add_fifth_bits(to->codes, from + 2);
}

const format_definition format_q5_0 = {"Q5_0", 5, .decode = decode, .gguf_type = 6,
                                       .gguf_bytes = 22};
