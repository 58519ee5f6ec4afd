/* Many rows times one panel: one step of a matmul. */
#ifndef PLIANT_KERNELS_PANEL_H
#define PLIANT_KERNELS_PANEL_H

#include "kernels/isa.h"

enum { PANEL_BUFFER_FLOATS = DEPTH_BLOCK * PANEL };

typedef struct {
    int64_t rows;
    const float *left; /* [rows, depth] */
    int64_t left_stride;
    matrix right;           /* [depth <= DEPTH_BLOCK, columns <= PANEL] */
    const void *next;       /* where a panel like this one starts, to prefetch; or NULL */
    bool next_is_run;       /* `next` is instead as many bytes in one piece */
    int64_t next_row_bytes; /* in such a piece, for each step of the depth */

    float *result; /* [rows, PANEL]: all of it is written, however narrow the panel */
    int64_t result_stride;
    bool accumulate;
    bool fills_buffer; /* even if it can be read where it lies */
} panel_product;

/* `buffer` takes the panel in f32, if it cannot be read where it lies. */
void panel_multiply(const isa *set, const panel_product *product, float *buffer);

#endif
