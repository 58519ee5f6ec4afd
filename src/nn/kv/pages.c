/* Pools of reference-counted pages, and each row's list of pages. Shared pages are copy-on-write: a
 * row copies one before it appends to it. */
#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "nn/kv/cache.h"

#include <string.h>

/* ---- Pools ---- */

static pli_status resize_tensors(kv_layers *layers, int pool_index, size_t page_count) {
    layers->pools.items[pool_index].uneven = true;
    for (int i = 0; i < layers->tensors.count; i++)
        if (layers->tensors.items[i]->pool == pool_index)
            TRY(pli_store_resize(layers->store, layers->tensors.items[i]->name,
                                 (int64_t)page_count));
    layers->pools.items[pool_index].uneven = false;
    return PLI_OK;
}

/* Rebuilds the free list. The lowest page is taken first, so that a row reads memory in order. */
static void rebuild_free_list(kv_pool *pool) {
    pool->unused_count = 0;
    for (size_t page = pool->page_count - 1; page > KV_NULL_PAGE; page--)
        if (pool->ref_counts[page] == 0) pool->unused[pool->unused_count++] = (int32_t)page;
}

static bool resize_list(int32_t **list, size_t count) {
    int32_t *resized = mem_resize(*list, count, sizeof **list);
    if (resized) *list = resized;
    return resized;
}

/* If the pool must grow, it does so by at least `least` pages. */
static pli_status reserve(kv_layers *layers, int pool_index, size_t count, size_t least) {
    kv_pool *pool = &layers->pools.items[pool_index];
    if (count <= pool->unused_count)
        return pool->uneven ? resize_tensors(layers, pool_index, pool->page_count) : PLI_OK;
    size_t missing = count - pool->unused_count;
    size_t total = pool->page_count + (missing > least ? missing : least);
    if (total > INT32_MAX)
        return FAIL(PLI_ERROR_MEMORY, "out of memory: a KV cache cannot have %zu pages", total);
    TRY(resize_tensors(layers, pool_index, total));
    pool->uneven = true;
    if (!resize_list(&pool->ref_counts, total) || !resize_list(&pool->unused, total))
        return PLI_ERROR_MEMORY;
    memset(pool->ref_counts + pool->page_count, 0,
           (total - pool->page_count) * sizeof *pool->ref_counts);
    pool->page_count = total;
    pool->uneven = false;
    rebuild_free_list(pool);
    return PLI_OK;
}

/* Growing by an eighth keeps the total copying linear, and wastes little. */
pli_status kv_pool_reserve(kv_layers *layers, int pool_index, size_t count) {
    return reserve(layers, pool_index, count, layers->pools.items[pool_index].page_count / 8);
}

int64_t kv_pool_page_bytes(const kv_layers *layers, int pool_index) {
    int64_t bytes = 0;
    for (int i = 0; i < layers->tensors.count; i++)
        if (layers->tensors.items[i]->pool == pool_index)
            bytes += kv_page_bytes(layers->tensors.items[i]);
    return bytes;
}

pli_status kv_pool_reserve_in_budget(pli_kv_cache *cache, int pool_index, size_t count) {
    enum { SMALL_POOL = 16 };
    kv_layers *layers = &cache->layers;
    const kv_pool *pools = layers->pools.items, *pool = &pools[pool_index];
    if (!cache->budget || count <= pool->unused_count)
        return kv_pool_reserve(layers, pool_index, count);
    int64_t left = cache->budget, page_bytes = kv_pool_page_bytes(layers, pool_index);
    for (int i = 0; i < layers->pools.count; i++)
        left -= kv_pool_page_bytes(layers, i) * (int64_t)(pools[i].page_count - 1);
    int64_t room = left / int_max(page_bytes, 1), missing = (int64_t)(count - pool->unused_count);
    int64_t pages = (int64_t)pool->page_count;
    if (missing <= room) {
        /* The machine may lack the memory for a step that is larger than it need be. */
        size_t step = pages < SMALL_POOL ? 0 : (size_t)int_min(room, pages);
        if (step > (size_t)missing && reserve(layers, pool_index, count, step) == PLI_OK)
            return PLI_OK;
        return reserve(layers, pool_index, count, (size_t)int_min(room, pages / 8));
    }
    /* Without this slack, pools that trade a page would be copied at every call. */
    bool is_far_over = int_max(missing, pages / 8) * page_bytes - left > cache->budget / 4;
    for (int i = 0; is_far_over && i < layers->pools.count; i++)
        if (i != pool_index) TRY(kv_pool_compact(cache, i, kv_pool_live(&pools[i]) / 16));
    return kv_pool_reserve(layers, pool_index, count);
}

/* Only a GPU that has failed can make this fail, and then so does the next call. */
static void copy_page(const kv_layers *layers, int pool, int32_t from, int32_t to) {
    for (int i = 0; i < layers->tensors.count; i++)
        if (layers->tensors.items[i]->pool == pool)
            pli_store_copy_entry(layers->store, layers->tensors.items[i]->name, from, to);
}

pli_status kv_pool_compact(pli_kv_cache *cache, int pool_index, size_t spare) {
    kv_pool *pool = &cache->layers.pools.items[pool_index];
    if (pool->unused_count <= spare) return kv_pool_reserve(&cache->layers, pool_index, 0);
    int32_t total = (int32_t)(kv_pool_live(pool) + spare + 1), vacant = KV_NULL_PAGE + 1;
    int32_t *moved_to = pool->unused; /* borrows the free list, which is rebuilt below */
    for (int32_t page = total; page < (int32_t)pool->page_count; page++) {
        if (pool->ref_counts[page] == 0) continue;
        while (pool->ref_counts[vacant] > 0) vacant++;
        copy_page(&cache->layers, pool_index, page, vacant);
        pool->ref_counts[vacant] = pool->ref_counts[page];
        moved_to[page] = vacant;
    }
    for (int row = 0; row < cache->row_count; row++) {
        kv_page_list *list = cache->rows[row].lists ? &cache->rows[row].lists[pool_index] : NULL;
        for (size_t i = 0; list && i < list->count; i++)
            if (list->pages[i] >= total) list->pages[i] = moved_to[list->pages[i]];
    }
    pool->page_count = (size_t)total;
    rebuild_free_list(pool);
    return resize_tensors(&cache->layers, pool_index, pool->page_count);
}

int32_t kv_page_take(kv_pool *pool) {
    int32_t page = pool->unused[--pool->unused_count];
    pool->ref_counts[page] = 1;
    return page;
}

int32_t kv_page_share(kv_pool *pool, int32_t page) {
    if (page != KV_NULL_PAGE) pool->ref_counts[page]++;
    return page;
}

void kv_page_give_back(kv_pool *pool, int32_t page) {
    if (page != KV_NULL_PAGE && --pool->ref_counts[page] == 0)
        pool->unused[pool->unused_count++] = page;
}

/* ---- Rows ---- */

static size_t pages_up_to(const kv_page_list *list, int64_t length) {
    return (size_t)int_max(ceil_div(length, KV_PAGE_TOKENS) - list->first, 0);
}

static bool must_copy(const kv_layers *layers, const kv_row *row, int pool, int64_t length) {
    const kv_page_list *list = &row->lists[pool];
    return length > row->length && row->length % KV_PAGE_TOKENS != 0 &&
           layers->pools.items[pool].ref_counts[list->pages[list->count - 1]] > 1;
}

size_t kv_row_pages_needed(const kv_layers *layers, const kv_row *row, int pool, int64_t length) {
    if (layers->pools.items[pool].window == KV_RECURRENT) return 1;
    if (!row->lists) return (size_t)ceil_div(length, KV_PAGE_TOKENS);
    const kv_page_list *list = &row->lists[pool];
    return pages_up_to(list, length) - list->count + must_copy(layers, row, pool, length);
}

pli_status kv_row_extend(kv_layers *layers, kv_row *row, int pool_index, int64_t length) {
    kv_pool *pool = &layers->pools.items[pool_index];
    if (pool->window == KV_RECURRENT) return kv_states_extend(layers, row);
    kv_page_list *list = &row->lists[pool_index];
    size_t count = pages_up_to(list, length);
    if (!mem_reserve(&list->pages, &list->capacity, count, sizeof *list->pages))
        return PLI_ERROR_MEMORY;
    if (must_copy(layers, row, pool_index, length)) {
        int32_t *last = &list->pages[list->count - 1], shared = *last;
        *last = kv_page_take(pool);
        copy_page(layers, pool_index, shared, *last);
        kv_page_give_back(pool, shared);
    }
    while (list->count < count) list->pages[list->count++] = kv_page_take(pool);
    return PLI_OK;
}

pli_status kv_row_open(const kv_layers *layers, kv_row *row) {
    if (!row->lists) row->lists = mem_zeroed((size_t)layers->pools.count, sizeof *row->lists);
    return row->lists ? PLI_OK : PLI_ERROR_MEMORY;
}

void kv_row_truncate(kv_layers *layers, kv_row *row, int64_t length) {
    if (row->lists && kv_has_states(layers)) kv_states_truncate(layers, row, length);
    row->length = length;
    for (int i = 0; row->lists && i < layers->pools.count; i++) {
        if (layers->pools.items[i].window == KV_RECURRENT) continue;
        kv_page_list *list = &row->lists[i];
        for (size_t kept = pages_up_to(list, length); list->count > kept;)
            kv_page_give_back(&layers->pools.items[i], list->pages[--list->count]);
        if (length == 0) list->first = 0;
    }
}

void kv_row_slide(kv_layers *layers, kv_row *row, int64_t position) {
    for (int i = 0; i < layers->pools.count; i++) {
        kv_pool *pool = &layers->pools.items[i];
        kv_page_list *list = &row->lists[i];
        if (pool->window <= 0 || position < pool->window) continue;
        int64_t gone = (position - pool->window + 1) / KV_PAGE_TOKENS - list->first;
        if (gone <= 0) continue;
        for (int64_t page = 0; page < gone; page++) kv_page_give_back(pool, list->pages[page]);
        list->first += gone;
        list->count -= (size_t)gone;
        memmove(list->pages, list->pages + gone, list->count * sizeof *list->pages);
    }
    while (row->snapshot_count > 0 && row->snapshots[0] < kv_row_window_limit(layers, row))
        kv_snapshot_drop(layers, row, 0);
}

int64_t kv_row_window_limit(const kv_layers *layers, const kv_row *row) {
    int64_t limit = 0;
    for (int i = 0; row->lists && i < layers->pools.count; i++)
        if (row->lists[i].first > 0)
            limit = int_max(limit, row->lists[i].first * KV_PAGE_TOKENS +
                                       layers->pools.items[i].window - 1);
    return limit;
}

/* Makes room in an empty row for a copy of `row`. */
static bool reserve_like(const kv_layers *layers, const kv_row *row, kv_row *copy) {
    if (kv_row_open(layers, copy) != PLI_OK) return false;
    for (int i = 0; i < layers->pools.count; i++) {
        kv_page_list *list = &copy->lists[i];
        if (!mem_reserve(&list->pages, &list->capacity, row->lists[i].count, sizeof *list->pages))
            return false;
    }
    return mem_reserve(&copy->snapshots, &copy->snapshot_capacity, row->snapshot_count,
                       sizeof *copy->snapshots);
}

pli_status kv_row_copy(kv_layers *layers, const kv_row *row, kv_row *copy) {
    *copy = (kv_row){0};
    if (row->length == 0) return PLI_OK;
    if (!reserve_like(layers, row, copy)) {
        kv_row_free(layers, copy);
        return PLI_ERROR_MEMORY;
    }
    copy->length = row->length;
    for (int i = 0; i < layers->pools.count; i++) {
        const kv_page_list *from = &row->lists[i];
        kv_page_list *to = &copy->lists[i];
        for (to->first = from->first; to->count < from->count; to->count++)
            to->pages[to->count] = kv_page_share(&layers->pools.items[i], from->pages[to->count]);
    }
    for (; copy->snapshot_count < row->snapshot_count; copy->snapshot_count++)
        copy->snapshots[copy->snapshot_count] = row->snapshots[copy->snapshot_count];
    return PLI_OK;
}

void kv_row_free(kv_layers *layers, kv_row *row) {
    kv_row_truncate(layers, row, 0);
    for (int i = 0; row->lists && i < layers->pools.count; i++) mem_free(row->lists[i].pages);
    mem_free(row->lists);
    mem_free(row->snapshots);
    *row = (kv_row){0};
}
