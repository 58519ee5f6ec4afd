/* The KV cache: pages of keys and values in a store, which rows borrow and give back. */
#ifndef PLIANT_LM_KV_PAGES_H
#define PLIANT_LM_KV_PAGES_H

#include "lm/transformer.h"

enum { KV_PAGE_TOKENS = 32 };

/* Starts as {0}. */
typedef struct {
    int32_t *pages;
    size_t count, capacity;
} page_list;

typedef struct {
    const model_config *config;
    pli_dtype dtype;
    pli_store *store;
    size_t page_count;
    page_list unused; /* has room for every page, so that giving back cannot fail */
    bool uneven;      /* a resize failed part-way, and the layers differ in size */
} kv_pages;

/* Free it even after a failure. */
pli_status kv_pages_init(kv_pages *cache, const model_config *config, pli_dtype dtype);
void kv_pages_free(kv_pages *cache);

/* Lends pages to a row until it has room for this many tokens. */
pli_status kv_pages_reserve(kv_pages *cache, page_list *row, size_t tokens);

/* Takes a row's pages back, and frees its list. */
void kv_pages_release(kv_pages *cache, page_list *row);

/* Where a call's tokens go in the cache, and what its rows find there. */
typedef struct {
    const kv_pages *cache;
    pli_value *pages, *slots; /* [tokens] */
    pli_value *offsets;       /* [rows + 1] */
    pli_value *lengths;       /* [rows], this call's tokens included */
    pli_value *page_table;    /* [rows, most pages of a row] */
} kv_placement;

/* Attention that appends each layer's keys and values to the cache, and reads them all from it. */
attention_source kv_pages_attention(kv_placement *placement);

#endif
