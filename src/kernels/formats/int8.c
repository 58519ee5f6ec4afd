/* int8: each block of 32 weights is signed bytes times a bf16 scale, which puts the largest
 * magnitude at 127 or just under. */
#include "kernels/formats/format.h"

#include <math.h>

enum { LARGEST_LEVEL = 127 };

static void quantize(superblock *to, const float *weights, int blocks) {
    (void)blocks;
    float largest = 0;
#pragma omp simd reduction(max : largest)
    for (int k = 0; k < BLOCK_SIDE; k++)
        largest = fabsf(weights[k]) > largest ? fabsf(weights[k]) : largest;
    to->scale = bf16_at_least(largest / LARGEST_LEVEL);
    const float divisor = to->scale ? bf16_to_f32(to->scale) : 1;
#pragma omp simd
    for (int k = 0; k < BLOCK_SIDE; k++)
        to->codes[k] = (uint8_t)(int)nearest_integer(weights[k] / divisor);
}

const format_definition format_int8 = {"int8", 8 | FORMAT_BF16_SCALES, .quantize = quantize};
