/* The rows of a KV cache that are free to take. Rows keep their numbers. */
#ifndef PLIANT_LM_GENERATE_ROW_POOL_H
#define PLIANT_LM_GENERATE_ROW_POOL_H

#include "pliant_kv.h"

/* Starts with only its cache set, which has no rows. */
typedef struct {
    pli_kv_cache *cache;
    int *spare; /* has room for every row, so that freeing one cannot fail */
    size_t spare_count, spare_capacity;
} row_pool;

/* Takes `count` empty rows, or none. */
pli_status row_pool_take(row_pool *pool, int *rows, int count);

/* Takes one row that is a copy of `source`. */
pli_status row_pool_fork(row_pool *pool, int source, int *row);

void row_pool_give_back(row_pool *pool, const int *rows, int count);

/* Leaves the cache with no rows. */
void row_pool_free(row_pool *pool);

#endif
