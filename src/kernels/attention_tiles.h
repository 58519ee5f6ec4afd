/* Finding a tile of keys or values, in the forms that the products of `isa` and of its matrix
 * unit read. */
#ifndef PLIANT_KERNELS_ATTENTION_TILES_H
#define PLIANT_KERNELS_ATTENTION_TILES_H

#include "kernels/attention_rows.h"
#include "kernels/matrix_unit.h"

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

/* ---- For the matrix unit ---- */

/* The dtypes alone choose it, and never a size. NULL for multiply-adds in f32. */
static inline const matrix_unit *attention_unit(const isa *set, const kernel_problem *problem) {
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++)
        if (problem->operands[i].dtype != PLI_BF16) return NULL;
    return set->unit;
}

/* The unit's steps over keys begin at fixed positions, so that chunks change no bit. */
static inline key_range from_panel_start(key_range range) {
    return (key_range){range.begin / PANEL * PANEL, range.end};
}

/* Each panel of the place as [keys, size], where it lies, or in `buffer` if a page ends within it.
 */
typedef struct {
    matrix panels[TILE_PANELS];
} tile_matrices;

void find_matrices(const isa *set, const tile_place *place, int which, float *buffer,
                   tile_matrices *found);

static inline const matrix *panel_at(const tile_matrices *tile, int64_t key) {
    return &tile->panels[key % KEY_TILE / PANEL];
}

/* Packs the panel from `key` as a right operand whose depth is the head size. */
void pack_for_scoring(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                      const upcoming_tile *upcoming);

/* Packs PANEL of its columns as one step of a right operand whose depth is the tile's keys. */
void pack_for_mixing(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                     int64_t column, const upcoming_tile *upcoming);

/* These pack every panel of `keys`, each part at its offset below. */
void pack_tile_for_scoring(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                           key_range keys);
void pack_tile_for_mixing(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                          key_range keys);

static inline int64_t scoring_offset(int64_t key, int64_t size) {
    return key % KEY_TILE * round_up(size, UNIT_DEPTH);
}

static inline int64_t mixing_offset(int64_t key, int64_t column) {
    return column * KEY_TILE + key % KEY_TILE * PANEL;
}

/* Hands out a workspace in whole cache lines. Without memory, it only counts. */
typedef struct {
    float *memory;
    int64_t floats;
} workspace_cursor;

static inline float *take_floats(workspace_cursor *at, int64_t count) {
    float *part = at->memory ? at->memory + at->floats : NULL;
    at->floats += round_up(count, PANEL);
    return part;
}

static inline uint16_t *take_bf16(workspace_cursor *at, int64_t count) {
    return (uint16_t *)take_floats(at, ceil_div(count, 2));
}

#endif
