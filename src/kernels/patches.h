/* The patches of a convolution's input, as a matrix that is never stored whole. A position is a
 * window of one row of the batch, and the depth runs over the taps and one group's channels. */
#ifndef PLIANT_KERNELS_PATCHES_H
#define PLIANT_KERNELS_PATCHES_H

#include "kernels/kernels.h"

typedef struct {
    int64_t size, stride, dilation, before, count; /* as in kernels/kernel_ops.h */
    int64_t length, step;                          /* of the input; `step` is its stride there */
} patch_axis;

typedef struct {
    const isa *set;
    const strided *x;                    /* [batch, spatial..., channels] */
    patch_axis axes[PATCH_SPATIAL_AXES]; /* any that x lacks come first, and have one entry */
    int64_t windows, taps, channels;     /* of a row; of a window; of a group */
    int64_t tap_step, channel_step;      /* along the depth */
} patch_matrix;

typedef struct {
    int64_t begin, end;
} span;

static inline int64_t span_length(span s) { return s.end - s.begin; }

typedef struct {
    int64_t group;
    span positions, depth;
} patch_block;

/* `attrs` are those of patch_matmul. */
patch_matrix patches_of_windows(const isa *set, const strided *x, const int64_t *attrs);

/* A tensor [batch, windows, channels], as the patches of one tap. */
patch_matrix patches_of_rows(const isa *set, const strided *x, int64_t groups);

/* Rows of this stride start on cache lines, and spread over the sets of a cache. */
static inline int64_t spread_stride(int64_t columns) { return round_up(columns, 16) | 16; }

/* These copy a block to f32, with either its positions or its depth as the columns. Rows are
 * spread_stride apart, and suit a matmul's left operand. Panels suit its right one. */
matrix pack_patch_rows(const patch_matrix *patches, patch_block block, bool position_columns,
                       float *to);
strided pack_patch_panels(const patch_matrix *patches, patch_block block, bool position_columns,
                          float *to);

#endif
