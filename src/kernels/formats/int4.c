/* int4: each block of 32 weights uses 16 evenly spaced levels, with a fitted scale and offset. Each
 * of those is an int8 factor times a bf16 that 256 weights share: 4.625 bits a weight. */
#include "kernels/formats/format.h"

#include <math.h>

enum { LARGEST_CODE = 15, LARGEST_FACTOR = 127 };

typedef struct {
    float scale, offset;
} grid;

/* A block's weights, normalised to [0, 1], and the importance of each one's error. */
typedef struct {
    float x[BLOCK_SIDE], importance[BLOCK_SIDE];
    float total, total_x; /* of the importances, and of importance * x */
} sample;

static inline float code_of(float level) {
    level = level > 0 ? level : 0;
    return nearest_integer(level < LARGEST_CODE ? level : LARGEST_CODE);
}

/* Quantises with the grid `start`, and fits a new grid to those codes by least squares. Returns the
 * variance that the fit explains. */
static float refit(const sample *s, grid start, grid *fitted) {
    const float inverse = 1 / start.scale;
    float q = 0, qq = 0, qx = 0;
#pragma omp simd reduction(+ : q, qq, qx)
    for (int k = 0; k < BLOCK_SIDE; k++) {
        float code = code_of((s->x[k] - start.offset) * inverse),
              weighted = s->importance[k] * code;
        q += weighted;
        qq += weighted * code;
        qx += weighted * s->x[k];
    }
    float covariance = qx - q * s->total_x / s->total;
    fitted->scale = covariance / (qq - q * q / s->total);
    fitted->offset = (s->total_x - fitted->scale * q) / s->total;
    return fitted->scale * covariance;
}

/* Tries grids that clip or overshoot each end of the range by a fraction of a level. */
static grid search(const sample *s) {
    static const float margins[][2] = {{0, 0},     {0.4F, 0},  {0, 0.4F},     {0.4F, 0.4F},
                                       {-0.3F, 0}, {0, -0.3F}, {-0.3F, 0.4F}, {0.4F, -0.3F}};
    grid best = {1.0F / LARGEST_CODE, 0}, tried;
    float best_explained = 0;
    for (size_t i = 0; i < sizeof margins / sizeof *margins; i++) {
        float scale = 1 / (LARGEST_CODE + margins[i][0] + margins[i][1]),
              explained = refit(s, (grid){scale, margins[i][0] * scale}, &tried);
        if (explained <= best_explained) continue;
        best_explained = explained;
        best = tried;
    }
    return refit(s, best, &tried) > best_explained ? tried : best;
}

static grid fit_block(const float *weights) {
    float low = weights[0], high = weights[0];
#pragma omp simd reduction(min : low) reduction(max : high)
    for (int k = 0; k < BLOCK_SIDE; k++) {
        low = weights[k] < low ? weights[k] : low;
        high = weights[k] > high ? weights[k] : high;
    }
    const float range = high - low, largest = high > -low ? high : -low;
    if (range < 0x1p-120F) return (grid){0, low};
    sample s;
    float total = 0, total_x = 0;
#pragma omp simd reduction(+ : total, total_x)
    for (int k = 0; k < BLOCK_SIDE; k++) {
        /* Large weights matter more to a model than their squared error says. */
        s.importance[k] = 0.4F + fabsf(weights[k]) / largest;
        s.x[k] = (weights[k] - low) / range;
        total += s.importance[k];
        total_x += s.importance[k] * s.x[k];
    }
    s.total = total;
    s.total_x = total_x;
    grid unit = search(&s);
    return (grid){unit.scale * range, low + unit.offset * range};
}

static int8_t factor_of(float value, uint16_t unit) {
    return (int8_t)(unit ? nearest_integer(value / bf16_to_f32(unit)) : 0);
}

static void quantize(superblock *to, const float *weights, int blocks) {
    grid grids[SUPERBLOCK_BLOCKS], largest = {0, 0};
    for (int64_t b = 0; b < blocks; b++) {
        grids[b] = fit_block(weights + b * BLOCK_SIDE);
        if (grids[b].scale > largest.scale) largest.scale = grids[b].scale;
        if (fabsf(grids[b].offset) > largest.offset) largest.offset = fabsf(grids[b].offset);
    }
    to->scale = bf16_at_least(largest.scale / LARGEST_FACTOR);
    to->offset = bf16_at_least(largest.offset / LARGEST_FACTOR);
    for (int64_t b = 0; b < blocks; b++) {
        int8_t factor = factor_of(grids[b].scale, to->scale);
        to->scale_factors[b] = (int8_t)(factor ? factor : 1);
        to->offset_factors[b] = factor_of(grids[b].offset, to->offset);
        const float scale = to->scale ? bf16_to_f32(to->scale) * (float)to->scale_factors[b] : 1,
                    offset = bf16_to_f32(to->offset) * (float)to->offset_factors[b];
#pragma omp simd
        for (int64_t k = b * BLOCK_SIDE; k < (b + 1) * BLOCK_SIDE; k++)
            to->codes[k] = (uint8_t)(int)code_of((weights[k] - offset) / scale);
    }
}

const format_definition format_int4 = {
    "int4", 4 | FORMAT_BF16_SCALES | FORMAT_OFFSETS | FORMAT_SUPERBLOCKS, .quantize = quantize};
