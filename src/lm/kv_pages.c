/* The cache's layout, its free list, and attention through it. */
#include "lm/kv_pages.h"

#include "base/error.h"
#include "base/memory.h"

#include <stdio.h>

enum { KEYS, VALUES, KINDS };
enum { PAGE, SLOT, HEAD, ELEMENT, AXES };

/* Where each axis is stored. These are the layouts that attention reads fastest. */
static const int stored_axis[KINDS][AXES] = {
    [KEYS] = {[PAGE] = 0, [HEAD] = 1, [ELEMENT] = 2, [SLOT] = 3},
    [VALUES] = {[PAGE] = 0, [HEAD] = 1, [SLOT] = 2, [ELEMENT] = 3},
};

typedef struct {
    char name[32];
    int64_t shape[AXES]; /* with no pages */
} cache_tensor;

static cache_tensor describe(const kv_pages *cache, int layer, int kind) {
    cache_tensor tensor = {0};
    snprintf(tensor.name, sizeof tensor.name, "cache.%d.%s", layer, kind == KEYS ? "k" : "v");
    tensor.shape[stored_axis[kind][SLOT]] = KV_PAGE_TOKENS;
    tensor.shape[stored_axis[kind][HEAD]] = cache->config->kv_heads;
    tensor.shape[stored_axis[kind][ELEMENT]] = cache->config->head_size;
    return tensor;
}

pli_status kv_pages_init(kv_pages *cache, const model_config *config, pli_dtype dtype) {
    *cache = (kv_pages){.config = config, .dtype = dtype, .store = pli_store_new()};
    if (!cache->store) return pli_last_status();
    for (int i = 0; i < config->layer_count * KINDS; i++) {
        cache_tensor tensor = describe(cache, i / KINDS, i % KINDS);
        TRY(pli_store_zeros(cache->store, tensor.name, dtype, AXES, tensor.shape));
    }
    return PLI_OK;
}

void kv_pages_free(kv_pages *cache) {
    pli_store_free(cache->store);
    mem_free(cache->unused.pages);
    *cache = (kv_pages){0};
}

static bool make_room(page_list *list, size_t count) {
    return mem_reserve(&list->pages, &list->capacity, count, sizeof *list->pages);
}

static pli_status grow(kv_pages *cache, size_t more) {
    /* An eighth keeps the copying linear, and the unused share small. */
    size_t least = cache->page_count / 8;
    size_t count = cache->page_count + (more > least ? more : least);
    if (!make_room(&cache->unused, count)) return PLI_ERROR_MEMORY;
    cache->uneven = true;
    for (int i = 0; i < cache->config->layer_count * KINDS; i++) {
        cache_tensor tensor = describe(cache, i / KINDS, i % KINDS);
        TRY(pli_store_resize(cache->store, tensor.name, (int64_t)count));
    }
    cache->uneven = false;
    /* The lowest is lent first, so that a row reads its pages in the order of memory. */
    for (size_t page = count; page > cache->page_count; page--)
        cache->unused.pages[cache->unused.count++] = (int32_t)(page - 1);
    cache->page_count = count;
    return PLI_OK;
}

pli_status kv_pages_reserve(kv_pages *cache, page_list *row, size_t tokens) {
    size_t needed = (tokens + KV_PAGE_TOKENS - 1) / KV_PAGE_TOKENS;
    if (needed <= row->count) return PLI_OK;
    if (!make_room(row, needed)) return PLI_ERROR_MEMORY;
    size_t available = row->count + cache->unused.count;
    if (needed > available || cache->uneven)
        TRY(grow(cache, needed > available ? needed - available : 0));
    while (row->count < needed)
        row->pages[row->count++] = cache->unused.pages[--cache->unused.count];
    return PLI_OK;
}

void kv_pages_release(kv_pages *cache, page_list *row) {
    while (row->count > 0) cache->unused.pages[cache->unused.count++] = row->pages[--row->count];
    mem_free(row->pages);
    *row = (page_list){0};
}

static pli_value *per_token(pli_value *x) { return pli_unsqueeze(pli_unsqueeze(x, 1), 2); }

/* Writes x [tokens, kv heads, d], and gives the whole cache as [pages, slots, kv heads, d]. */
static pli_value *append(const kv_placement *at, int layer, int kind, pli_value *x) {
    if (!x) return NULL;
    pli_graph *graph = pli_graph_of(x);
    cache_tensor tensor = describe(at->cache, layer, kind);
    char type[96];
    snprintf(type, sizeof type, "%s[pages, %d, %d, %d]", pli_dtype_name(at->cache->dtype),
             (int)tensor.shape[1], (int)tensor.shape[2], (int)tensor.shape[3]);
    pli_value *state = pli_state(graph, tensor.name, type);

    const int *axis = stored_axis[kind];
    pli_value *zero = pli_int(graph, 0), *indices[AXES];
    indices[axis[PAGE]] = per_token(at->pages);
    indices[axis[SLOT]] = per_token(at->slots);
    indices[axis[HEAD]] = pli_unsqueeze(pli_arange(zero, pli_dim(x, 1)), 1);
    indices[axis[ELEMENT]] = pli_arange(zero, pli_dim(x, 2));
    pli_value *next = pli_scatter_nd(state, AXES, indices, pli_cast(x, at->cache->dtype));
    return pli_permute(pli_assign(state, next), AXES, axis);
}

static pli_value *attend(void *context, int layer, pli_value *q, pli_value *k, pli_value *v,
                         pli_attention_options options) {
    const kv_placement *at = context;
    options.query_offsets = at->offsets;
    options.key_lengths = at->lengths;
    options.page_table = at->page_table;
    pli_value *keys = append(at, layer, KEYS, k), *values = append(at, layer, VALUES, v);
    return pli_attention(q, keys, values, &options);
}

attention_source kv_pages_attention(kv_placement *placement) {
    return (attention_source){.attend = attend, .context = placement};
}
