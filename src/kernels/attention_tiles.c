/* Finds tiles of keys and values in their pages, and packs those that cannot be read in place. */
#include "kernels/attention_tiles.h"

#include "kernels/read_ahead.h"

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
               cache_bytes(cache->dtype);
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

/* Finds the tile's panels in place, and those of its scales. */
static bool find_tile(const tile_region *at, int which, bool live_only, tile_panels *tile) {
    const strided *scales = optional_operand(at->problem, ATTENTION_SCALES_OF(which));
    return find_panels(at, &at->problem->operands[which], live_only, tile->panels) &&
           (!scales ||
            (scales->strides[1] == 1 && find_panels(at, scales, live_only, tile->scales)));
}

/* Converts the `run` of keys from `key` to f32, or its transpose. */
static void copy_run(const isa *set, const tile_region *at, int which, int64_t key, matrix run,
                     bool transposes, float *to, int64_t stride) {
    const matrix from = transposes ? transposed(run) : run;
    const strided *scales = optional_operand(at->problem, ATTENTION_SCALES_OF(which));
    if (!scales) {
        set->copy(to, stride, &from);
        return;
    }
    int64_t unused;
    matrix factors = {
        locate(at, scales, key, &unused), PLI_F32, run.rows, run.columns, scales->strides[1], 0};
    if (transposes) factors = transposed(factors);
    set->dequantize(to, stride, &from, &factors);
}

tile_panels tile_for_qk(const isa *set, const tile_region *region, int which, bool reused,
                        float *buffer) {
    const strided *cache = &region->problem->operands[which];
    tile_panels tile = {.dtype = cache->dtype, .stride = cache->strides[3]};
    if (cache->strides[1] == 1 && (!reused || (tile.stride == PANEL && tile.dtype != PLI_I8)) &&
        find_tile(region, which, false, &tile))
        return tile;
    int64_t floats = PANEL * cache->shape[3];
    for (int64_t key = region->range.begin; key < region->range.end;) {
        const matrix run = run_from(region, cache, key, PANEL - key % PANEL),
                     columns = transposed(run);
        float *panel = buffer + key % KEY_TILE / PANEL * floats;
        if (key % PANEL == 0 && run.dtype != PLI_I8) {
            set->copy_panel(panel, &columns);
        } else {
            if (run.rows < PANEL && (key % PANEL == 0 || key == region->range.begin))
                memset(panel, 0, (size_t)floats * sizeof *panel);
            copy_run(set, region, which, key, run, true, panel + key % PANEL, PANEL);
        }
        key += run.rows;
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
    if (cache->strides[3] == 1 && size == stride &&
        (!reused || (tile.stride == size && tile.dtype != PLI_I8)) &&
        find_tile(region, which, true, &tile))
        return tile;
    for (int64_t key = region->range.begin; key < region->range.end;) {
        matrix run = run_from(region, cache, key, KEY_TILE);
        float *rows = buffer + key % KEY_TILE * stride;
        if (size < stride) memset(rows, 0, (size_t)(run.rows * stride) * sizeof *rows);
        copy_run(set, region, which, key, run, false, rows, stride);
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
    const strided *scales = optional_operand(region->problem, ATTENTION_SCALES_OF(which));
    if (region->range.begin >= region->range.end) return;
    if (!has_dense_panels(cache))
        queue_rows(queue, run_from(region, cache, region->range.begin, KEY_TILE));
    for (int64_t key = from_panel_start(region->range).begin, run;
         scales && key < region->range.end; key += PANEL) {
        const char *first = locate(region, scales, key, &run);
        for (size_t at = 0; at < PANEL * sizeof(float); at += CACHE_LINE)
            __builtin_prefetch(first + at);
    }
}

prefetch_list tile_prefetch_list(const isa *set, const tile_region *region, int which) {
    const strided *cache = &region->problem->operands[which];
    prefetch_list memory = {.in_order = prefers_one_stream(set)};
    if (region->range.begin >= region->range.end || !has_dense_panels(cache)) return memory;
    memory.bytes = PANEL * cache->shape[3] * cache_bytes(cache->dtype);
    for (int64_t key = region->range.begin / PANEL * PANEL, run; key < region->range.end;
         key += PANEL)
        memory.panels[memory.count++] = locate(region, cache, key, &run);
    return memory;
}

void lists_ahead(const isa *set, const tile_region *region, const tile_region *next,
                 bool reads_once, prefetch_list *during_qk, prefetch_list *during_pv) {
    *during_qk = tile_prefetch_list(set, region, ATTENTION_VALUES);
    *during_pv = tile_prefetch_list(set, next, ATTENTION_KEYS);
    if (!reads_once || !during_qk->in_order || !during_qk->bytes) return;
    const prefetch_list keys = tile_prefetch_list(set, region, ATTENTION_KEYS),
                        *in_turn[] = {&keys, during_qk, during_pv};
    if (keys.bytes != during_qk->bytes) return;
    const char *stream[COUNT_OF(in_turn) * TILE_PANELS];
    int total = 0;
    for (int i = 0; i < COUNT_OF(in_turn); i++)
        for (int j = 0; j < in_turn[i]->count; j++) stream[total++] = in_turn[i]->panels[j];
    /* QK may read two panels at once. */
    int at = (int)int_min(int_max(READ_AHEAD_BYTES / keys.bytes, 2), TILE_PANELS);
    for (int i = 0; i < 2; i++) {
        prefetch_list *list = i ? during_pv : during_qk;
        list->bytes = keys.bytes;
        for (list->count = 0; list->count < keys.count && at < total;)
            list->panels[list->count++] = stream[at++];
    }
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
    part.data = (const char *)part.data + column * part.column_stride * cache_bytes(part.dtype);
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
