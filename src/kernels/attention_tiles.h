/* Finding a tile of keys or values, in the forms that the products of `isa` read. */
#ifndef PLIANT_KERNELS_ATTENTION_TILES_H
#define PLIANT_KERNELS_ATTENTION_TILES_H

#include "kernels/attention_rows.h"

/* Part of one tile of one head. */
typedef struct {
    const kernel_problem *problem;
    const attention_row *row;
    int64_t kv_head;
    key_range range;
} tile_place;

static inline int64_t tile_buffer_floats(int64_t head_size) {
    return KEY_TILE * round_up(head_size, PANEL);
}

/* The keys or the values (`which`) for `score`, and for `mix`. They are read where they lie if they
 * can be, and otherwise copied to `buffer`; also if they are scattered and will be read `often`. */
tile_panels tile_for_scoring(const isa *set, const tile_place *place, int which, bool often,
                             float *buffer);
tile_panels tile_for_mixing(const isa *set, const tile_place *place, int which, bool often,
                            float *buffer);

/* Their memory, if it is in runs of whole panels; else none. */
upcoming_tile tile_memory(const tile_place *place, int which);

/* Rows of f32, `stride` apart, for `mix`. */
tile_panels tile_of_rows(const float *rows, int64_t stride);

static inline int64_t slice_floats(int64_t size) {
    return SLICE_ROWS * round_up(size, SLICE_CHUNK);
}

/* Copies rows to their places, from `first` on, in a series of slices for `score`. */
void copy_to_slices(const isa *set, float *slices, int64_t first, const matrix *rows);

static inline slice_product product_over(key_range range, const float *left,
                                         const tile_panels *right, int64_t size, float *result) {
    int begin = (int)(range.begin % KEY_TILE);
    return (slice_product){left, right,  begin, begin + (int)(range.end - range.begin),
                           size, result, NULL};
}

#endif
