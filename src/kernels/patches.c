/* Packs blocks of a convolution's patches. For one tap, neighbouring windows of some channels are a
 * strided matrix within the input, so each such run is one copy. */
#include "kernels/patches.h"

#include <string.h>

enum { INNER = PATCH_SPATIAL_AXES - 1, WIDEST_VECTOR = 16, NARROWEST_VECTOR = 4 };

static patch_matrix patches_of_one_tap(const isa *set, const strided *x, int64_t groups) {
    patch_matrix p = {set, x, .windows = 1, 1, x->shape[x->rank - 1] / groups, 1, 1};
    for (int i = 0; i < PATCH_SPATIAL_AXES; i++) {
        const int axis = i - INNER + x->rank - 2;
        const int64_t length = axis > 0 ? x->shape[axis] : 1;
        p.axes[i] = (patch_axis){1, 1, 1, 0, length, length, axis > 0 ? x->strides[axis] : 0};
    }
    return p;
}

patch_matrix patches_of_rows(const isa *set, const strided *x, int64_t groups) {
    patch_matrix p = patches_of_one_tap(set, x, groups);
    p.windows = x->shape[1];
    return p;
}

patch_matrix patches_of_windows(const isa *set, const strided *x, const int64_t *attrs) {
    patch_matrix p = patches_of_one_tap(set, x, attrs[PATCH_GROUPS]);
    const int64_t *of = attrs + PATCH_FIRST_AXIS;
    for (int i = PATCH_SPATIAL_AXES - (x->rank - 2); i <= INNER; i++, of += PATCH_AXIS_ATTRS) {
        p.axes[i] =
            (patch_axis){of[PATCH_SIZE],  of[PATCH_STRIDE], of[PATCH_DILATION], of[PATCH_BEFORE],
                         of[PATCH_COUNT], p.axes[i].length, p.axes[i].step};
        p.windows *= of[PATCH_COUNT];
        p.taps *= of[PATCH_SIZE];
    }
    p.tap_step = attrs[PATCH_CHANNELS_FIRST] ? 1 : p.channels;
    p.channel_step = attrs[PATCH_CHANNELS_FIRST] ? p.taps : 1;
    return p;
}

/* ---- One run ---- */

/* Where some positions of some channels go. One of the two strides is 1. */
typedef struct {
    float *data;
    int64_t position_stride, channel_stride, channels;
} destination;

/* An image's rows are short, and `copy` takes what is left of a vector an entry at a time. */
static void copy_rows(const isa *set, float *to, int64_t stride, matrix m) {
    if (m.dtype != PLI_F32 || m.column_stride != 1 || m.columns < NARROWEST_VECTOR ||
        m.columns % WIDEST_VECTOR == 0) {
        set->copy(to, stride, &m);
        return;
    }
    const float *from = m.data;
    const int64_t last = m.columns - NARROWEST_VECTOR;
    for (int64_t row = 0; row < m.rows; row++, to += stride, from += m.row_stride) {
        for (int64_t at = 0; at < last; at += NARROWEST_VECTOR)
            memcpy(to + at, from + at, NARROWEST_VECTOR * sizeof(float));
        memcpy(to + last, from + last, NARROWEST_VECTOR * sizeof(float));
    }
}

static void fill_zeros(destination to, int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; position++) {
        float *first = to.data + position * to.position_stride;
        if (to.channel_stride == 1)
            memset(first, 0, (size_t)to.channels * sizeof(float));
        else
            for (int64_t c = 0; c < to.channels; c++) first[c * to.channel_stride] = 0;
    }
}

/* How many of the `most` numbers 0, step, 2 * step... are below `limit`. */
static int64_t steps_below(int64_t limit, int64_t step, int64_t most) {
    return limit <= 0 ? 0 : int_min(step == 1 ? limit : ceil_div(limit, step), most);
}

/* Copies `count` windows from `window` on. `offset` is that of the row and of the first channel. */
static void pack_run(const patch_matrix *p, int64_t offset, const int64_t *window,
                     const int64_t *tap, int64_t count, destination to) {
    const patch_axis *inner = &p->axes[INNER];
    span inside = {0, count};
    for (int i = 0; i <= INNER; i++) {
        const patch_axis *a = &p->axes[i];
        int64_t at = window[i] * a->stride + tap[i] * a->dilation - a->before;
        if (i == INNER) {
            inside = (span){steps_below(-at, a->stride, count),
                            steps_below(a->length - at, a->stride, count)};
            at += inside.begin * a->stride;
        }
        if (at < 0 || at >= a->length || span_length(inside) <= 0) {
            fill_zeros(to, 0, count);
            return;
        }
        offset += at * a->step;
    }
    const matrix run = {element_at(p->x->data, p->x->dtype, offset),
                        p->x->dtype,
                        span_length(inside),
                        to.channels,
                        inner->stride * inner->step,
                        p->x->strides[p->x->rank - 1]};
    float *first = to.data + inside.begin * to.position_stride;
    if (to.position_stride == 1)
        copy_rows(p->set, first, to.channel_stride, transposed(run));
    else
        copy_rows(p->set, first, to.position_stride, run);
    fill_zeros(to, 0, inside.begin);
    fill_zeros(to, inside.end, count);
}

/* ---- A block ---- */

static void pack_tap(const patch_matrix *p, int64_t offset, const int64_t *first_window,
                     const int64_t *tap, int64_t positions, destination to) {
    int64_t window[PATCH_SPATIAL_AXES];
    memcpy(window, first_window, sizeof window);
    while (positions > 0) {
        const int64_t count = int_min(positions, p->axes[INNER].count - window[INNER]);
        pack_run(p, offset, window, tap, count, to);
        positions -= count;
        to.data += count * to.position_stride;
        int i = INNER;
        do window[i--] = 0;
        while (i >= 0 && ++window[i] == p->axes[i].count);
        if (i < 0) offset += p->x->strides[0];
    }
}

/* `stride` is between the rows of `to`. The block may hold only some of the taps. */
static void pack(const patch_matrix *p, patch_block b, bool position_columns, float *to,
                 int64_t stride) {
    const int64_t depth_stride = position_columns ? stride : 1, first = b.depth.begin / p->tap_step,
                  taps = int_min(p->taps, ceil_div(b.depth.end, p->tap_step) - first);
    int64_t window[PATCH_SPATIAL_AXES], tap[PATCH_SPATIAL_AXES], row = b.positions.begin, t = first;
    for (int i = INNER; i >= 0; row /= p->axes[i--].count) window[i] = row % p->axes[i].count;
    for (int i = INNER; i >= 0; t /= p->axes[i--].size) tap[i] = t % p->axes[i].size;
    for (t = first; t < first + taps; t++) {
        const int64_t start = t % p->taps * p->tap_step;
        const span own = {steps_below(b.depth.begin - start, p->channel_step, p->channels),
                          steps_below(b.depth.end - start, p->channel_step, p->channels)};
        const int64_t channel = b.group * p->channels + own.begin,
                      depth = start + own.begin * p->channel_step - b.depth.begin;
        if (span_length(own) > 0)
            pack_tap(p, row * p->x->strides[0] + channel * p->x->strides[p->x->rank - 1], window,
                     tap, span_length(b.positions),
                     (destination){to + depth * depth_stride, position_columns ? 1 : stride,
                                   p->channel_step * depth_stride, span_length(own)});
        for (int i = INNER; i >= 0 && ++tap[i] == p->axes[i].size; i--) tap[i] = 0;
    }
}

static matrix shape_of(patch_block b, bool position_columns, const float *data) {
    const int64_t rows = span_length(position_columns ? b.depth : b.positions),
                  columns = span_length(position_columns ? b.positions : b.depth);
    return (matrix){data, PLI_F32, rows, columns, spread_stride(columns), 1};
}

matrix pack_patch_rows(const patch_matrix *patches, patch_block block, bool position_columns,
                       float *to) {
    const matrix packed = shape_of(block, position_columns, to);
    pack(patches, block, position_columns, to, packed.row_stride);
    return packed;
}

strided pack_patch_panels(const patch_matrix *patches, patch_block block, bool position_columns,
                          float *to) {
    strided packed = strided_matrix(shape_of(block, position_columns, to));
    packed.strides[0] = PANEL;
    packed.panel_stride = PANEL * packed.shape[0];
    span *columns = position_columns ? &block.positions : &block.depth;
    for (const int64_t end = columns->end; columns->begin < end; to += packed.panel_stride) {
        columns->end = int_min(columns->begin + PANEL, end);
        pack(patches, block, position_columns, to, PANEL);
        columns->begin = columns->end;
    }
    return packed;
}
