/* A free list of cache rows. */
#include "lm/generate/row_pool.h"

#include "base/error.h"
#include "base/memory.h"

pli_status row_pool_take(row_pool *pool, int *rows, int count) {
    while (pool->spare_count < (size_t)count) {
        int row = pli_kv_cache_rows(pool->cache);
        if (!mem_reserve(&pool->spare, &pool->spare_capacity, (size_t)row + 1, sizeof row))
            return PLI_ERROR_MEMORY;
        TRY(pli_kv_cache_add_rows(pool->cache, 1));
        pool->spare[pool->spare_count++] = row;
    }
    for (int i = 0; i < count; i++) rows[i] = pool->spare[--pool->spare_count];
    return PLI_OK;
}

pli_status row_pool_fork(row_pool *pool, int source, int *row) {
    TRY(row_pool_take(pool, row, 1));
    pli_status status = pli_kv_cache_fork(pool->cache, source, *row);
    if (status != PLI_OK) row_pool_give_back(pool, row, 1);
    return status;
}

void row_pool_give_back(row_pool *pool, const int *rows, int count) {
    for (int i = 0; i < count; i++) {
        pli_kv_cache_reset(pool->cache, rows[i]);
        pool->spare[pool->spare_count++] = rows[i];
    }
}

void row_pool_free(row_pool *pool) {
    for (int row = pli_kv_cache_rows(pool->cache); row > 0; row--)
        pli_kv_cache_drop_row(pool->cache, row - 1);
    mem_free(pool->spare);
    *pool = (row_pool){0};
}
