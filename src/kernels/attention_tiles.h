/* Gives a tile of keys or values in the layouts that the QK and PV microkernels and the matrix unit
 * read. */
#ifndef PLIANT_KERNELS_ATTENTION_TILES_H
#define PLIANT_KERNELS_ATTENTION_TILES_H

#include "kernels/attention_prefetch.h"
#include "kernels/attention_rows.h"
#include "kernels/matrix_unit.h"

/* A range of keys within one tile of one kv head. */
typedef struct {
    const kernel_problem *problem;
    const attention_row *row;
    int64_t kv_head;
    key_range range;
} tile_region;

static inline int64_t tile_buffer_floats(int64_t head_size) {
    return KEY_TILE * round_up(head_size, PANEL);
}

/* Return the keys or the values (`which`) as the right operand of `qk` or of `pv`. They are read in
 * place if possible, and otherwise copied to `buffer`. They are also copied if they will be
 * `reused`, and are i8 or not dense. */
tile_panels tile_for_qk(const isa *set, const tile_region *region, int which, bool reused,
                        float *buffer);
tile_panels tile_for_pv(const isa *set, const tile_region *region, int which, bool reused,
                        float *buffer);

/* Returns the tile's memory for prefetching, or an empty list if its panels are not contiguous. */
prefetch_list tile_prefetch_list(const isa *set, const tile_region *region, int which);

/* What to prefetch during a tile's two products: its values, and then the keys of `next`. For a
 * tile that `reads_once`, on a core that prefers one stream, they instead run a few panels ahead of
 * the reads. */
void lists_ahead(const isa *set, const tile_region *region, const tile_region *next,
                 bool reads_once, prefetch_list *during_qk, prefetch_list *during_pv);

/* Adds the tile's rows to a queue, unless tile_prefetch_list covers them. Its few scales are
 * prefetched at once. */
void queue_tile(prefetch_queue *queue, const tile_region *region, int which);

/* Copies a matrix to rows of f32, and pads them with zeros to whole panels. */
void copy_in_panels(const isa *set, float *rows, const matrix *from);

/* Describes rows of f32 that are `stride` apart as the right operand of `pv`. */
tile_panels tile_of_rows(const float *rows, int64_t stride);

static inline slice_product product_over(key_range range, const float *left,
                                         const tile_panels *right, int64_t size, float *result) {
    int begin = (int)(range.begin % KEY_TILE);
    return (slice_product){left, right,           begin, begin + (int)(range.end - range.begin),
                           size, .result = result};
}

/* ---- For the matrix unit ---- */

/* Returns the matrix unit, or NULL for f32 multiply-adds. The dtypes alone decide, never a size. */
static inline const matrix_unit *attention_unit(const isa *set, const kernel_problem *problem) {
    for (int i = ATTENTION_QUERIES; i <= ATTENTION_VALUES; i++)
        if (problem->operands[i].dtype != PLI_BF16) return NULL;
    return set->unit;
}

/* The unit's blocks of keys begin at fixed positions, so that chunked prefill changes no bit. */
static inline key_range from_panel_start(key_range range) {
    return (key_range){range.begin / PANEL * PANEL, range.end};
}

/* Each panel of a region as a [keys, size] matrix. It is read in place, or from `buffer` if a page
 * ends within it. */
typedef struct {
    matrix panels[TILE_PANELS];
} tile_matrices;

void find_matrices(const isa *set, const tile_region *region, int which, float *buffer,
                   tile_matrices *found);

static inline const matrix *panel_at(const tile_matrices *tile, int64_t key) {
    return &tile->panels[key % KEY_TILE / PANEL];
}

/* Packs the panel from `key` as a right operand whose depth is the head size. */
void pack_for_qk(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                 const prefetch_list *prefetch);

/* Packs PANEL columns of the panel from `key`, as one block of a right operand whose depth is the
 * tile's keys. */
void pack_for_pv(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                 int64_t column, const prefetch_list *prefetch);

/* These pack every panel of `keys`, at the offsets that qk_offset and pv_offset give. */
void pack_tile_for_qk(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                      key_range keys);
void pack_tile_for_pv(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                      key_range keys);

static inline int64_t qk_offset(int64_t key, int64_t size) {
    return key % KEY_TILE * round_up(size, UNIT_DEPTH);
}

static inline int64_t pv_offset(int64_t key, int64_t column) {
    return column * KEY_TILE + key % KEY_TILE * PANEL;
}

/* A bump allocator over a workspace, in whole cache lines. If `memory` is NULL, it only counts. */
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
