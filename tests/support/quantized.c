#include "support/quantized.h"

#include "kernels/formats/format.h"
#include "support/testing.h"

#include <stdlib.h>

void store_random_weights(pli_store *store, const char *name, const int64_t shape[2],
                          pli_weight_options options, int fill) {
    const weight_format format = format_find(options.quantization)->layout;
    const int64_t depth = shape[1 - options.output_axis], size = panel_bytes(format, depth),
                  bytes = ceil_div(shape[options.output_axis], BLOCK_SIDE) * size;
    uint8_t *data = malloc((size_t)bytes);
    assert_non_null(data);
    for (int64_t i = 0; i < bytes; i++)
        data[i] = (uint8_t)(fill < 0 ? random_bits(bytes, i) : fill);
    for (int64_t panel = 0; panel < bytes; panel += size)
        for (int64_t k = 0; k < depth; k += superblock_depth(format)) {
            uint16_t *halves = (void *)(data + panel + header_start(format, k / BLOCK_SIDE));
            for (int64_t i = 0; i < header_bytes(format) / 2; i++) {
                float scale = (float)(random_bits(panel + k, i) % 1000) * 1e-5F;
                halves[i] = format & FORMAT_BF16_SCALES ? f32_to_bf16(scale) : f32_to_f16(scale);
            }
        }
    options.size = sizeof options;
    assert_ok(pli_store_set_packed(store, name, shape, data, (size_t)bytes, &options));
    free(data);
}
