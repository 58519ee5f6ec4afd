/* Sliding windows, which convolution and pooling share. */
#ifndef PLIANT_GRAPH_WINDOW_H
#define PLIANT_GRAPH_WINDOW_H

#include "graph/graph.h"
#include "pliant_conv.h"

/* The windows along one axis. Element j of window i is entry i * stride + j * dilation of the axis,
 * once that is dilated and padded. */
typedef struct {
    const sym *count, *size;
    int64_t stride, dilation, input_dilation;
    const sym *before;
    bool reads_padding; /* false only if that is proved */
} window_axis;

/* Up to this many elements of a window are unrolled, as slices. That leaves one loop, which
 * vectorises in any layout. */
enum { MAX_UNROLLED_WINDOW = 32 };

/* As numpy.moveaxis. */
pli_value *move_axis(pli_value *x, int from, int to);

bool read_window_options(pli_graph *g, const pli_window_options *given, pli_window_options *o);

/* Lays windows of `size` along `length` entries, by entry `index` of the options. False after
 * rejecting. */
bool lay_windows(pli_graph *g, const pli_window_options *o, int index, const sym *length,
                 const sym *size, window_axis *w);

/* x, with the padding and dilation that the windows read. */
pli_value *pad_for_windows(pli_value *x, int axis, const window_axis *w, pli_value *fill);

/* Element j of each window of a padded x, as a view. */
pli_value *window_elements(pli_value *padded, int axis, const window_axis *w, int64_t j);

/* The same as pad_for_windows, but long enough that window_indices are provably in range. */
pli_value *pad_for_gather(pli_value *x, int axis, const window_axis *w, pli_value *fill);

/* The place of each element of each window, along two axes of a tensor of `rank`. */
pli_value *window_indices(pli_graph *g, const window_axis *w, int rank, int count_axis,
                          int size_axis);

/* The windows of x, with their elements along a new last axis. */
pli_value *gather_windows(pli_value *x, int axis, const window_axis *w, pli_value *fill);

#endif
