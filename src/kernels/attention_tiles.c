/* Finds tiles of keys and values in their pages, and packs those that cannot be read in place. */
#include "kernels/attention_tiles.h"

#include "kernels/unrolling.h"

#include <string.h>

/* Returns a key's address in `cache`. `run` receives the number of keys from there to the end of
 * its page. */
INLINE const char *locate(const tile_region *at, const strided *cache, int64_t key, int64_t *run) {
    const strided *table = optional_operand(at->problem, ATTENTION_PAGE_TABLE);
    int64_t page = optional_operand(at->problem, ATTENTION_KEY_OFFSETS) ? 0 : at->row->index,
            slot = at->row->first_key + key;
    if (table) {
        int64_t column = cache->shape[1] == PANEL ? key / PANEL : key / cache->shape[1];
        page = ((const int64_t *)
                    table->data)[at->row->index * table->strides[0] + column * table->strides[1]];
        slot = key - column * cache->shape[1];
    }
    *run = cache->shape[1] - slot;
    return (const char *)cache->data +
           (page * cache->strides[0] + slot * cache->strides[1] + at->kv_head * cache->strides[2]) *
               element_bytes(cache->dtype);
}

/* Returns false if a page ends within a panel. With `live_only`, keys past the range do not
 * count. */
static bool find_panels(const tile_region *at, const strided *cache, bool live_only,
                        const char *panels[TILE_PANELS]) {
    for (int64_t key = at->range.begin / PANEL * PANEL, run; key < at->range.end; key += PANEL) {
        panels[key % KEY_TILE / PANEL] = locate(at, cache, key, &run);
        if (run < (live_only ? int_min(PANEL, at->range.end - key) : PANEL)) return false;
    }
    return true;
}

INLINE matrix run_from(const tile_region *at, const strided *cache, int64_t key, int64_t limit) {
    matrix run = {NULL, cache->dtype, 0, cache->shape[3], cache->strides[1], cache->strides[3]};
    run.data = locate(at, cache, key, &run.rows);
    run.rows = int_min(int_min(run.rows, limit), at->range.end - key);
    return run;
}

tile_panels tile_for_qk(const isa *set, const tile_region *region, int which, bool reused,
                        float *buffer) {
    const strided *cache = &region->problem->operands[which];
    tile_panels tile = {.dtype = cache->dtype, .stride = cache->strides[3]};
    if (cache->strides[1] == 1 && (!reused || tile.stride == PANEL) &&
        find_panels(region, cache, false, tile.panels))
        return tile;
    int64_t floats = PANEL * cache->shape[3];
    for (int64_t key = region->range.begin; key < region->range.end;) {
        matrix run = transposed(run_from(region, cache, key, PANEL - key % PANEL));
        float *panel = buffer + key % KEY_TILE / PANEL * floats;
        if (key % PANEL == 0) {
            set->copy_panel(panel, &run);
        } else {
            if (key == region->range.begin) memset(panel, 0, (size_t)floats * sizeof *panel);
            set->copy(panel + key % PANEL, PANEL, &run);
        }
        key += run.columns;
    }
    tile = (tile_panels){.dtype = PLI_F32, .stride = PANEL};
    for (int i = 0; i < TILE_PANELS; i++) tile.panels[i] = (const char *)(buffer + i * floats);
    return tile;
}

tile_panels tile_of_rows(const float *rows, int64_t stride) {
    tile_panels tile = {.dtype = PLI_F32, .stride = stride};
    for (int i = 0; i < TILE_PANELS; i++)
        tile.panels[i] = (const char *)(rows + i * PANEL * stride);
    return tile;
}

void copy_in_panels(const isa *set, float *rows, const matrix *from) {
    const int64_t stride = round_up(from->columns, PANEL);
    if (from->columns < stride) memset(rows, 0, (size_t)(from->rows * stride) * sizeof *rows);
    set->copy(rows, stride, from);
}

tile_panels tile_for_pv(const isa *set, const tile_region *region, int which, bool reused,
                        float *buffer) {
    const strided *cache = &region->problem->operands[which];
    tile_panels tile = {.dtype = cache->dtype, .stride = cache->strides[1]};
    int64_t size = cache->shape[3], stride = round_up(size, PANEL);
    if (cache->strides[3] == 1 && size == stride && (!reused || tile.stride == size) &&
        find_panels(region, cache, true, tile.panels))
        return tile;
    for (int64_t key = region->range.begin; key < region->range.end;) {
        matrix run = run_from(region, cache, key, KEY_TILE);
        copy_in_panels(set, buffer + key % KEY_TILE * stride, &run);
        key += run.rows;
    }
    return tile_of_rows(buffer, stride);
}

static bool has_dense_panels(const strided *cache) {
    const int64_t *strides = cache->strides;
    return (strides[1] == 1 && strides[3] == PANEL) ||
           (strides[3] == 1 && strides[1] == cache->shape[3]);
}

void queue_tile(prefetch_queue *queue, const tile_region *region, int which) {
    const strided *cache = &region->problem->operands[which];
    if (region->range.begin < region->range.end && !has_dense_panels(cache))
        queue_rows(queue, run_from(region, cache, region->range.begin, KEY_TILE));
}

prefetch_list tile_prefetch_list(const isa *set, const tile_region *region, int which) {
    const strided *cache = &region->problem->operands[which];
    prefetch_list memory = {.in_order = prefers_one_stream(set)};
    if (region->range.begin >= region->range.end || !has_dense_panels(cache)) return memory;
    memory.bytes = PANEL * cache->shape[3] * element_bytes(cache->dtype);
    for (int64_t key = region->range.begin / PANEL * PANEL, run; key < region->range.end;
         key += PANEL)
        memory.panels[memory.count++] = locate(region, cache, key, &run);
    return memory;
}

void find_matrices(const isa *set, const tile_region *region, int which, float *buffer,
                   tile_matrices *found) {
    const strided *cache = &region->problem->operands[which];
    const int64_t size = cache->shape[3];
    for (int64_t key = from_panel_start(region->range).begin; key < region->range.end;
         key += PANEL) {
        matrix *panel = &found->panels[key % KEY_TILE / PANEL];
        int64_t count = int_min(PANEL, region->range.end - key);
        *panel = run_from(region, cache, key, count);
        if (panel->rows == count) continue;
        float *rows = buffer + key % KEY_TILE * size;
        for (int64_t done = 0; done < count;) {
            matrix run = run_from(region, cache, key + done, count - done);
            set->copy(rows + done * size, size, &run);
            done += run.rows;
        }
        *panel = (matrix){rows, PLI_F32, count, size, size, 1};
    }
}

void pack_for_qk(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                 const prefetch_list *prefetch) {
    matrix part = transposed(*panel_at(tile, key));
    unit->pack_right(to, &part, prefetch);
}

void pack_for_pv(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile, int64_t key,
                 int64_t column, const prefetch_list *prefetch) {
    matrix part = *panel_at(tile, key);
    part.data = (const char *)part.data + column * part.column_stride * element_bytes(part.dtype);
    part.columns = int_min(PANEL, part.columns - column);
    unit->pack_right(to, &part, prefetch);
}

void pack_tile_for_qk(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                      key_range keys) {
    for (int64_t key = keys.begin; key < keys.end; key += PANEL)
        pack_for_qk(unit, to + qk_offset(key, panel_at(tile, key)->columns), tile, key, NULL);
}

void pack_tile_for_pv(const matrix_unit *unit, uint16_t *to, const tile_matrices *tile,
                      key_range keys) {
    for (int64_t key = keys.begin; key < keys.end; key += PANEL)
        for (int64_t column = 0; column < panel_at(tile, key)->columns; column += PANEL)
            pack_for_pv(unit, to + pv_offset(key, column), tile, key, column, NULL);
}
