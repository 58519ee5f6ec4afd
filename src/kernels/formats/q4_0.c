/* GGUF's Q4_0: an f16 scale, and 32 nibbles. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    split_nibbles(to->codes, from + 2, 16);
}

const format_definition format_q4_0 = {"Q4_0", 4, .decode = decode, .gguf_type = 2,
                                       .gguf_bytes = 18};
