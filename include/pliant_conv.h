/* Convolution and pooling, built from the ops of pliant.h, and so fused and differentiated like
 * them. Errors and option structs work as there. */
#ifndef PLIANT_CONV_H
#define PLIANT_CONV_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

#define PLI_MAX_SPATIAL_AXES 3

/* How windows lie along some axes. Each array has an entry for each axis, or is NULL. Padding and
 * dilation of the input come first, and then there are this many windows, or none:
 *
 *     (padded length - (dilation * (window's size - 1) + 1)) / stride + 1 */
typedef struct {
    size_t size;
    const int64_t *strides;           /* default 1, as for the next two */
    const int64_t *dilations;         /* the distance between a window's elements */
    const int64_t *input_dilations;   /* the distance between those of x, with padding in between */
    pli_value *const *padding_before; /* sizes, default 0; a negative one crops */
    pli_value *const *padding_after;

    /* For a convolution; default 1. Group i of the outputs is made from group i of the channels of
     * x, or from group i of its batch. A weight's gradient needs the latter. */
    int64_t groups, batch_groups;
} pli_window_options;

/* x is [batch, spatial..., channels], `kernel` [spatial..., channels / groups, outputs], and `bias`
 * [outputs] or NULL. The result is [batch / batch_groups, windows..., outputs]. The kernel is not
 * flipped. Any size may be symbolic, the kernel's too. Pass other layouts through pli_permute,
 * which costs nothing: the work follows the order of x in memory. */
PLI_API pli_value *pli_convolution(pli_value *x, pli_value *kernel, pli_value *bias,
                                   const pli_window_options *options);

/* These reduce each window over the last `count` axes of x. A window has these `sizes`, each 1 or
 * more. Padding has no effect, and a window of padding alone gives what an empty axis would. A NaN
 * wins. The gradient of an extreme goes to the first that a window has, in row-major order. */
PLI_API pli_value *pli_sum_pool(pli_value *x, int count, pli_value *const *sizes,
                                const pli_window_options *options);
PLI_API pli_value *pli_max_pool(pli_value *x, int count, pli_value *const *sizes,
                                const pli_window_options *options);
PLI_API pli_value *pli_min_pool(pli_value *x, int count, pli_value *const *sizes,
                                const pli_window_options *options);

/* Where that extreme is: its row-major i64 position within those axes of x, or -1 if none. */
PLI_API pli_value *pli_argmax_pool(pli_value *x, int count, pli_value *const *sizes,
                                   const pli_window_options *options);
PLI_API pli_value *pli_argmin_pool(pli_value *x, int count, pli_value *const *sizes,
                                   const pli_window_options *options);

/* Adaptive pooling cuts each of the last `count` axes into as many windows as `counts` says. Of m
 * windows over n entries, window i runs from floor(i * n / m) up to ceil((i + 1) * n / m). */
PLI_API pli_value *pli_adaptive_mean_pool(pli_value *x, int count, pli_value *const *counts);
PLI_API pli_value *pli_adaptive_argmax_pool(pli_value *x, int count, pli_value *const *counts);

/* The windows along one axis, as torch.unfold gives them: that axis counts the windows, and a new
 * last axis runs within each. */
PLI_API pli_value *pli_windows(pli_value *x, int axis, pli_value *size, int64_t stride,
                               int64_t dilation);

/* As pli_pad, but `dilation` - 1 entries of the scalar `fill` also go between neighbours, and a
 * negative margin crops. */
PLI_API pli_value *pli_pad_dilated(pli_value *x, int axis, pli_value *before, pli_value *after,
                                   int64_t dilation, pli_value *fill);

#ifdef __cplusplus
}
#endif
#endif
