/* The loop around the f32 microkernel: many rows times one panel. */
#ifndef PLIANT_KERNELS_PANEL_H
#define PLIANT_KERNELS_PANEL_H

#include "kernels/isa.h"

enum { PANEL_BUFFER_FLOATS = CHUNK_DEPTH * PANEL };

typedef struct {
    int64_t rows;
    const float *left; /* [rows, depth] */
    int64_t left_stride;
    matrix right;            /* [depth <= CHUNK_DEPTH, columns <= PANEL] */
    const void *next;        /* NULL, or the next panel, which is prefetched if contiguous */
    bool next_is_contiguous; /* `next` is one run of bytes, whatever `right` is like */
    int64_t next_row_bytes;  /* the bytes of such a run for each unit of depth */

    float *result; /* [rows, PANEL]: all of it is written, however narrow the panel */
    int64_t result_stride;
    bool accumulate;
    bool fills_buffer; /* copy the panel to the buffer even if it can be read in place */
} panel_product;

/* `buffer` receives the panel in f32 if it cannot be read in place. */
void panel_multiply(const isa *set, const panel_product *product, float *buffer);

#endif
