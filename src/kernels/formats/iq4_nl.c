/* GGUF's IQ4_NL: an f16 scale, and 32 nibbles that choose among uneven levels. */
#include "kernels/formats/format.h"

static void decode(superblock *to, const uint8_t *from) {
    to->scale = half_at(from);
    split_nibbles(to->codes, from + 2, 16);
}

const format_definition format_iq4_nl = {"IQ4_NL", 4 | FORMAT_NONLINEAR, .decode = decode,
                                         .gguf_type = 20, .gguf_bytes = 18};
