/* The pages that hold a row's recurrent state and its snapshots. A state is never changed once its
 * call has ended, so rows and snapshots share one with no copy. */
#include "base/error.h"
#include "base/memory.h"
#include "nn/kv/cache.h"

#include <string.h>

static kv_pool *pool_of(const kv_layers *layers) {
    return &layers->pools.items[layers->state_pool];
}

pli_status kv_states_extend(kv_layers *layers, kv_row *row) {
    kv_page_list *list = &row->lists[layers->state_pool];
    if (!mem_reserve(&list->pages, &list->capacity, KV_FIRST_SNAPSHOT, sizeof *list->pages))
        return PLI_ERROR_MEMORY;
    while (list->count < KV_FIRST_SNAPSHOT) list->pages[list->count++] = KV_NULL_PAGE;
    list->pages[KV_NEW_STATE] = kv_page_take(pool_of(layers));
    return PLI_OK;
}

void kv_states_truncate(kv_layers *layers, kv_row *row, int64_t length) {
    kv_pool *pool = pool_of(layers);
    kv_page_list *list = &row->lists[layers->state_pool];
    if (list->count == 0) return;
    int32_t *pages = list->pages, kept = pages[KV_OLD_STATE];
    if (length > row->length) kept = pages[KV_NEW_STATE];
    if (length < row->length) {
        for (size_t count = kv_snapshots_up_to(row, length); row->snapshot_count > count;)
            kv_snapshot_drop(layers, row, row->snapshot_count - 1);
        kept = length > 0 ? pages[list->count - 1] : KV_NULL_PAGE;
    }
    kv_page_share(pool, kept);
    kv_page_give_back(pool, pages[KV_OLD_STATE]);
    kv_page_give_back(pool, pages[KV_NEW_STATE]);
    pages[KV_OLD_STATE] = kept;
    pages[KV_NEW_STATE] = KV_NULL_PAGE;
}

pli_status kv_snapshot_add(kv_layers *layers, kv_row *row) {
    kv_page_list *list = &row->lists[layers->state_pool];
    size_t count = row->snapshot_count;
    if (count > 0 && row->snapshots[count - 1] == row->length) return PLI_OK;
    if (!mem_reserve(&list->pages, &list->capacity, list->count + 1, sizeof *list->pages) ||
        !mem_reserve(&row->snapshots, &row->snapshot_capacity, count + 1, sizeof *row->snapshots))
        return PLI_ERROR_MEMORY;
    list->pages[list->count++] = kv_page_share(pool_of(layers), list->pages[KV_OLD_STATE]);
    row->snapshots[row->snapshot_count++] = row->length;
    return PLI_OK;
}

void kv_snapshot_drop(kv_layers *layers, kv_row *row, size_t index) {
    kv_page_list *list = &row->lists[layers->state_pool];
    int32_t *page = &list->pages[KV_FIRST_SNAPSHOT + index];
    kv_page_give_back(pool_of(layers), *page);
    list->count--;
    size_t later = --row->snapshot_count - index;
    memmove(page, page + 1, later * sizeof *page);
    memmove(row->snapshots + index, row->snapshots + index + 1, later * sizeof *row->snapshots);
}

size_t kv_snapshots_up_to(const kv_row *row, int64_t length) {
    size_t count = row->snapshot_count;
    while (count > 0 && row->snapshots[count - 1] > length) count--;
    return count;
}
