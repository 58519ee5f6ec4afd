/* GGUF's Q8_0: an f16 scale, and 32 signed bytes. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    memcpy(to->codes, from + 2, BLOCK_SIDE);
}

const format_definition format_q8_0 = {"Q8_0", 8, .decode = decode, .gguf_type = 8,
                                       .gguf_bytes = 34};
