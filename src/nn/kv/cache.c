/* Creating and freeing a caller-owned cache, and the operations on its rows. */
#include "nn/kv/cache.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/scalar.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

/* This is more than any real use needs, and small enough that no size overflows. */
#define MAX_CAPACITY (INT64_C(1) << 48)

static pli_status start(pli_kv_cache *cache, const pli_kv_cache_options *given) {
    pli_kv_cache_options options;
    TRY(options_read(&options, sizeof options, given, "pli_kv_cache_options"));
    if (options.capacity < 0 || options.rewind_margin < 0)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "a KV cache's capacity (%" PRId64 ") and rewind_margin (%" PRId64
                    ") must be 0 or more",
                    options.capacity, options.rewind_margin);
    cache->capacity = options.capacity ? int_min(options.capacity, MAX_CAPACITY) : MAX_CAPACITY;
    cache->rewind_margin = options.rewind_margin;
    return pli_kv_cache_add_rows(cache, options.rows);
}

pli_kv_cache *pli_kv_cache_new(const pli_kv_cache_options *options) {
    pli_kv_cache *cache = mem_zeroed(1, sizeof *cache);
    if (!cache || start(cache, options) == PLI_OK) return cache;
    pli_kv_cache_free(cache);
    return NULL;
}

void pli_kv_cache_free(pli_kv_cache *cache) {
    if (!cache) return;
    pli_kv_cache_reset(cache, PLI_ALL_ROWS);
    kv_layers_free(&cache->layers);
    mem_free(cache->rows);
    mem_free(cache->arguments);
    mem_free(cache);
}

pli_status kv_cache_check(const pli_kv_cache *cache) {
    return cache ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "the KV cache is NULL");
}

pli_status kv_cache_check_row(const pli_kv_cache *cache, int row) {
    TRY(kv_cache_check(cache));
    if (row >= 0 && row < cache->row_count) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the KV cache has no row %d: it has %d rows", row,
                cache->row_count);
}

int pli_kv_cache_rows(const pli_kv_cache *cache) { return cache ? cache->row_count : 0; }

int64_t pli_kv_cache_length(const pli_kv_cache *cache, int row) {
    return kv_cache_check_row(cache, row) == PLI_OK ? cache->rows[row].length : -1;
}

/* ---- Shortening rows ---- */

pli_status pli_kv_cache_reset(pli_kv_cache *cache, int row) {
    TRY(row == PLI_ALL_ROWS ? kv_cache_check(cache) : kv_cache_check_row(cache, row));
    if (row != PLI_ALL_ROWS) kv_row_free(&cache->layers, &cache->rows[row]);
    /* Rows are freed in reverse, so that the first row gets the lowest pages again. */
    for (int i = cache->row_count - 1; row == PLI_ALL_ROWS && i >= 0; i--)
        kv_row_free(&cache->layers, &cache->rows[i]);
    return PLI_OK;
}

int64_t pli_kv_cache_rewind_limit(const pli_kv_cache *cache, int row) {
    if (kv_cache_check_row(cache, row) != PLI_OK) return -1;
    const kv_row *own = &cache->rows[row];
    if (!kv_has_states(&cache->layers)) return kv_row_window_limit(&cache->layers, own);
    return own->snapshot_count > 0 ? own->snapshots[0] : own->length;
}

int64_t pli_kv_cache_rewind_point(const pli_kv_cache *cache, int row, int64_t most) {
    if (kv_cache_check_row(cache, row) != PLI_OK) return -1;
    const kv_row *own = &cache->rows[row];
    if (most >= own->length) return own->length;
    if (most < pli_kv_cache_rewind_limit(cache, row)) return 0;
    return kv_has_states(&cache->layers) ? own->snapshots[kv_snapshots_up_to(own, most) - 1] : most;
}

pli_status pli_kv_cache_rewind(pli_kv_cache *cache, int row, int64_t length) {
    TRY(kv_cache_check_row(cache, row));
    int64_t limit = pli_kv_cache_rewind_limit(cache, row);
    if (length < 0 || length > cache->rows[row].length)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "cannot rewind row %d of the KV cache to %" PRId64 " tokens: it has %" PRId64,
                    row, length, cache->rows[row].length);
    int64_t nearest = pli_kv_cache_rewind_point(cache, row, length);
    if (nearest != length && kv_has_states(&cache->layers))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "cannot rewind row %d of the KV cache to %" PRId64
                    " tokens: recurrent layers go back only to a snapshot or to 0, and the nearest "
                    "such length below is %" PRId64,
                    row, length, nearest);
    if (nearest != length)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "cannot rewind row %d of the KV cache to %" PRId64
                    " tokens: its window has moved on, and allows no fewer than %" PRId64,
                    row, length, limit);
    kv_row_truncate(&cache->layers, &cache->rows[row], length);
    return PLI_OK;
}

pli_status pli_kv_cache_snapshot(pli_kv_cache *cache, int row) {
    TRY(kv_cache_check_row(cache, row));
    bool has_state = kv_has_states(&cache->layers) && cache->rows[row].length > 0;
    return has_state ? kv_snapshot_add(&cache->layers, &cache->rows[row]) : PLI_OK;
}

pli_status pli_kv_cache_drop_snapshot(pli_kv_cache *cache, int row, int64_t length) {
    TRY(kv_cache_check_row(cache, row));
    kv_row *own = &cache->rows[row];
    size_t count = kv_snapshots_up_to(own, length);
    if (count > 0 && own->snapshots[count - 1] == length)
        kv_snapshot_drop(&cache->layers, own, count - 1);
    return PLI_OK;
}

/* ---- Changing which rows there are ---- */

pli_status pli_kv_cache_add_rows(pli_kv_cache *cache, int count) {
    TRY(kv_cache_check(cache));
    if (count < 0 || count > INT_MAX - cache->row_count)
        return FAIL(PLI_ERROR_ARGUMENT, "cannot add %d rows to a KV cache of %d", count,
                    cache->row_count);
    if (!mem_reserve(&cache->rows, &cache->row_capacity, (size_t)cache->row_count + (size_t)count,
                     sizeof *cache->rows))
        return PLI_ERROR_MEMORY;
    while (count-- > 0) cache->rows[cache->row_count++] = (kv_row){0};
    return PLI_OK;
}

pli_status pli_kv_cache_drop_row(pli_kv_cache *cache, int row) {
    TRY(kv_cache_check_row(cache, row));
    kv_row_free(&cache->layers, &cache->rows[row]);
    cache->row_count--;
    memmove(cache->rows + row, cache->rows + row + 1,
            (size_t)(cache->row_count - row) * sizeof *cache->rows);
    return PLI_OK;
}

pli_status pli_kv_cache_fork(pli_kv_cache *cache, int row, int into) {
    TRY(kv_cache_check_row(cache, row));
    bool is_new = into == cache->row_count;
    if (!is_new) TRY(kv_cache_check_row(cache, into));
    kv_row copy;
    TRY(kv_row_copy(&cache->layers, &cache->rows[row], &copy));
    pli_status status = pli_kv_cache_add_rows(cache, is_new);
    kv_row_free(&cache->layers, status == PLI_OK ? &cache->rows[into] : &copy);
    if (status == PLI_OK) cache->rows[into] = copy;
    return status;
}

/* The first use of a source row moves it, and marks both the old and the new row so that neither is
 * freed. Only further uses cost a copy. */
static pli_status gather_rows(pli_kv_cache *cache, int count, const int *sources, kv_row *rows) {
    for (int i = 0; i < count; i++) {
        kv_row *source = &cache->rows[sources[i]];
        if (source->marked) {
            TRY(kv_row_copy(&cache->layers, source, &rows[i]));
            continue;
        }
        source->marked = true;
        rows[i] = *source;
    }
    return PLI_OK;
}

static void free_unmarked(pli_kv_cache *cache, kv_row *rows, int count) {
    for (int i = 0; i < count; i++)
        if (!rows[i].marked) kv_row_free(&cache->layers, &rows[i]);
    mem_free(rows);
}

pli_status pli_kv_cache_reorder(pli_kv_cache *cache, int count, const int *sources) {
    TRY(kv_cache_check(cache));
    if (count < 0 || (count > 0 && !sources))
        return FAIL(PLI_ERROR_ARGUMENT, "sources does not hold count (%d) rows", count);
    for (int i = 0; i < count; i++) TRY(kv_cache_check_row(cache, sources[i]));
    kv_row *rows = mem_zeroed((size_t)count, sizeof *rows);
    if (!rows) return PLI_ERROR_MEMORY;
    pli_status status = gather_rows(cache, count, sources, rows);
    if (status == PLI_OK) {
        free_unmarked(cache, cache->rows, cache->row_count);
        cache->rows = rows;
        cache->row_count = count;
        cache->row_capacity = (size_t)count;
    } else {
        free_unmarked(cache, rows, count);
    }
    for (int i = 0; i < cache->row_count; i++) cache->rows[i].marked = false;
    return status;
}

/* ---- Memory ---- */

pli_status pli_kv_cache_trim(pli_kv_cache *cache) {
    TRY(kv_cache_check(cache));
    for (int pool = 0; pool < cache->layers.pools.count; pool++)
        TRY(kv_pool_compact(cache, pool, 0));
    return PLI_OK;
}

pli_status pli_kv_cache_set_budget(pli_kv_cache *cache, int64_t bytes) {
    TRY(kv_cache_check(cache));
    if (bytes < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "a KV cache's budget must be 0 or more, not %" PRId64,
                    bytes);
    cache->budget = int_min(bytes, INT64_MAX / 2);
    return PLI_OK;
}

pli_status pli_kv_cache_get_info(const pli_kv_cache *cache, pli_kv_cache_info *info) {
    TRY(kv_cache_check(cache));
    const kv_layers *layers = &cache->layers;
    pli_kv_cache_info ours = {.layers = kv_layer_count(layers->counts),
                              .recurrent_layers = layers->counts[KV_STATES]};
    for (int row = 0; row < cache->row_count; row++) ours.tokens += cache->rows[row].length;
    for (int i = 0; i < layers->tensors.count; i++) {
        const kv_tensor *tensor = layers->tensors.items[i];
        const kv_pool *pool = &layers->pools.items[tensor->pool];
        ours.live_bytes += kv_page_bytes(tensor) * (int64_t)kv_pool_live(pool);
        ours.bytes += kv_page_bytes(tensor) * (int64_t)pool->page_count;
        if (tensor->kind == KV_STATES) ours.state_bytes += kv_page_bytes(tensor);
        if (pool->window > 0 && (!ours.window || pool->window < ours.window))
            ours.window = pool->window;
    }
    return options_write(info, &ours, sizeof ours, "pli_kv_cache_info");
}
