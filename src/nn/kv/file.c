/* Saving and loading a caller-owned cache. docs/reference/caches.md describes the file, which holds
 * tokens and not pages: nothing stale from beyond a row's length gets into it. */
#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "nn/files/checksummed_file.h"
#include "nn/kv/cache.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

#define MODEL KV_PREFIX "model"
#define SNAPSHOTS KV_PREFIX "snapshots"
#define SNAPSHOT_COUNTS KV_PREFIX "snapshot_counts"

static const checksummed_format format = {"KV cache file", KV_PREFIX "version", 2};

/* Hashes copies of the weights, because a view would unpack a tensor permanently. */
static pli_status hash_weights(pli_store *weights, uint64_t *hash) {
    *hash = 0;
    for (int i = 0; i < pli_store_count(weights); i++) {
        const char *name = pli_store_name(weights, i);
        pli_tensor copy;
        TRY(pli_store_get(weights, name, &copy));
        *hash += named_tensor_hash(name, &copy);
        pli_tensor_free(&copy);
    }
    return PLI_OK;
}

static int64_t first_kept(const kv_row *row, int pool) {
    return row->lists ? row->lists[pool].first * KV_PAGE_TOKENS : 0;
}

/* The states that a row has in a file: those of its snapshots, and then its own. */
static int64_t states_kept(const kv_row *row) {
    return (int64_t)row->snapshot_count + (row->length > 0);
}

static int64_t entries_kept(const pli_kv_cache *cache, const kv_tensor *tensor) {
    int64_t count = 0;
    for (int i = 0; i < cache->row_count; i++) {
        const kv_row *row = &cache->rows[i];
        count += tensor->kind == KV_STATES ? states_kept(row)
                                           : row->length - first_kept(row, tensor->pool);
    }
    return count;
}

/* Copies between a page and `count` tokens [count, heads, size]. */
static void copy_tokens(const kv_tensor *tensor, char *page, char *tokens, int64_t count,
                        bool saving) {
    int64_t heads = tensor->shape[0], size = tensor->shape[1];
    int64_t bytes = (int64_t)pli_dtype_size(tensor->dtype), run = 1;
    int64_t slot_stride = 1, element_stride = KV_PAGE_TOKENS;
    if (tensor->kind == KV_VALUES) slot_stride = run = size, element_stride = 1;
    for (int64_t slot = 0; slot < count; slot++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t element = 0; element < size; element += run, tokens += run * bytes) {
                char *cell = page + bytes * (head * size * KV_PAGE_TOKENS + slot * slot_stride +
                                             element * element_stride);
                memcpy(saving ? tokens : cell, saving ? cell : tokens, (size_t)(run * bytes));
            }
}

/* Both copy between the pages and one row's entries, and return the end of those. */
static char *copy_keys(const kv_row *row, const kv_tensor *tensor, char *pages, char *tokens,
                       bool saving) {
    int64_t left = row->length - first_kept(row, tensor->pool);
    for (size_t i = 0; left > 0; i++, left -= KV_PAGE_TOKENS) {
        int64_t count = int_min(left, KV_PAGE_TOKENS);
        char *page = pages + row->lists[tensor->pool].pages[i] * kv_page_bytes(tensor);
        copy_tokens(tensor, page, tokens, count, saving);
        tokens += kv_entry_bytes(tensor) * count;
    }
    return tokens;
}

static char *copy_states(const kv_row *row, const kv_tensor *tensor, char *pages, char *states,
                         bool saving) {
    int64_t bytes = kv_entry_bytes(tensor);
    for (size_t i = 0; bytes > 0 && i < (size_t)states_kept(row); i++, states += bytes) {
        size_t index = i < row->snapshot_count ? KV_FIRST_SNAPSHOT + i : KV_OLD_STATE;
        char *page = pages + row->lists[tensor->pool].pages[index] * bytes;
        memcpy(saving ? states : page, saving ? page : states, (size_t)bytes);
    }
    return states;
}

/* Copies between the pages and the entries of all rows, which lie end to end. */
static pli_status copy_rows(const pli_kv_cache *cache, const kv_tensor *tensor, char *entries,
                            bool saving) {
    pli_tensor pages;
    TRY(pli_store_view(cache->layers.store, tensor->name, &pages));
    for (int i = 0; i < cache->row_count; i++)
        entries = (tensor->kind == KV_STATES ? copy_states : copy_keys)(
            &cache->rows[i], tensor, pages.data, entries, saving);
    pli_store_end_view(cache->layers.store, tensor->name);
    return PLI_OK;
}

/* ---- Saving ---- */

static pli_status list_tensor(tensor_list *all, const pli_kv_cache *cache,
                              const kv_tensor *tensor) {
    int64_t sizes[PLI_MAX_RANK] = {entries_kept(cache, tensor)};
    memcpy(sizes + 1, tensor->shape, sizeof tensor->shape);
    const int64_t *shape = arena_copy(&all->memory, sizes, sizeof sizes);
    char *entries = arena_alloc(&all->memory, (size_t)(sizes[0] * kv_entry_bytes(tensor)) + 1, 1);
    if (!shape || !entries) return PLI_ERROR_MEMORY;
    TRY(copy_rows(cache, tensor, entries, true));
    return tensor_list_add(all, tensor->name,
                           (pli_tensor){entries, tensor->dtype, tensor->rank + 1, shape, NULL});
}

/* `counts` has room for each row. */
static pli_status list_snapshots(tensor_list *all, const pli_kv_cache *cache, int64_t *counts) {
    VEC(int64_t) lengths = {0};
    for (int i = 0; i < cache->row_count; i++) {
        const kv_row *row = &cache->rows[i];
        counts[i] = (int64_t)row->snapshot_count;
        for (size_t j = 0; j < row->snapshot_count; j++)
            if (!VEC_PUSH(&all->memory, &lengths, row->snapshots[j])) return PLI_ERROR_MEMORY;
    }
    TRY(tensor_list_add_words(all, SNAPSHOT_COUNTS, counts,
                              (size_t)cache->row_count * sizeof *counts));
    return tensor_list_add_words(all, SNAPSHOTS, lengths.count ? lengths.items : counts,
                                 (size_t)lengths.count * sizeof *counts);
}

static pli_status save(tensor_list *all, const pli_kv_cache *cache, const char *path,
                       pli_store *weights) {
    const kv_layers *layers = &cache->layers;
    uint64_t model;
    TRY(hash_weights(weights, &model));
    TRY(tensor_list_add_integer(all, MODEL, (int64_t)model));
    int64_t *words = ARENA_NEW(&all->memory, int64_t, (size_t)cache->row_count + 1);
    if (!words) return PLI_ERROR_MEMORY;
    size_t bytes = (size_t)cache->row_count * sizeof *words;
    for (int i = 0; i < cache->row_count; i++) words[i] = cache->rows[i].length;
    TRY(tensor_list_add_words(all, KV_LENGTHS, words, bytes));
    for (int pool = 0; pool < layers->pools.count; pool++) {
        if (layers->pools.items[pool].window == KV_RECURRENT) continue;
        for (int i = 0; i < cache->row_count; i++) words[i] = first_kept(&cache->rows[i], pool);
        TRY(tensor_list_add_words(all, layers->pools.items[pool].origins_name, words, bytes));
    }
    if (kv_has_states(layers)) TRY(list_snapshots(all, cache, words));
    for (int i = 0; i < layers->tensors.count; i++)
        TRY(list_tensor(all, cache, layers->tensors.items[i]));
    return checksummed_write(&format, all, path);
}

pli_status pli_kv_cache_save(const pli_kv_cache *cache, const char *path, pli_store *weights) {
    TRY(kv_cache_check(cache));
    if (!path) return FAIL(PLI_ERROR_ARGUMENT, "the KV cache file's path is NULL");
    tensor_list all = {0};
    pli_status status = save(&all, cache, path, weights);
    arena_free(&all.memory);
    return status;
}

/* ---- Loading: into a new cache, which takes the old one's place once it is whole ---- */

static pli_status damaged(const char *name) {
    return FAIL(PLI_ERROR_FORMAT, "the KV cache file is damaged: %s does not fit the rest", name);
}

static pli_status check_model(const pli_tensor_file *file, pli_store *weights) {
    int64_t saved;
    uint64_t ours;
    TRY(checksummed_read_integer(&format, file, MODEL, &saved));
    TRY(hash_weights(weights, &ours));
    if ((uint64_t)saved == ours) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the file is for another model: its weights have the hash %016" PRIx64
                ", and these %016" PRIx64,
                (uint64_t)saved, ours);
}

static pli_status read_layers(kv_layers *layers, const kv_layers *old,
                              const pli_tensor_file *file) {
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        kv_tensor tensor;
        pli_tensor saved;
        if (!kv_tensor_from_name(pli_tensor_file_name(file, i), &tensor)) continue;
        TRY(pli_tensor_file_get(file, tensor.name, &saved));
        if (tensor.kind == KV_STATES ? saved.rank < 1 : saved.rank != 3)
            return damaged(tensor.name);
        tensor.dtype = saved.dtype;
        tensor.rank = saved.rank - 1;
        memcpy(tensor.shape, saved.shape + 1, (size_t)tensor.rank * sizeof *tensor.shape);
        if (old->tensors.count > 0) TRY(kv_layers_expect(old, &tensor, "file"));
        TRY(kv_layers_add(layers, tensor, "file"));
    }
    bool both = old->tensors.count > 0 && layers->tensors.count > 0;
    return both ? kv_layers_expect_counts(old, layers->counts, "file") : PLI_OK;
}

static pli_status expect_entries(const kv_layers *layers, const pli_tensor_file *file, int pool,
                                 int64_t count) {
    for (int i = 0; i < layers->tensors.count; i++) {
        const kv_tensor *tensor = layers->tensors.items[i];
        pli_tensor saved;
        TRY(pli_tensor_file_get(file, tensor->name, &saved));
        if (tensor->pool == pool && saved.shape[0] != count) return damaged(tensor->name);
    }
    return PLI_OK;
}

/* Sets where each row's pages of a pool begin, and checks that against the pool's tensors. */
static pli_status read_origins(pli_kv_cache *cache, const pli_tensor_file *file,
                               const pli_tensor *lengths, int index) {
    const kv_pool *pool = &cache->layers.pools.items[index];
    pli_tensor origins;
    TRY(checksummed_read_words(&format, file, pool->origins_name, cache->row_count, &origins));
    int64_t tokens = 0;
    for (int i = 0; i < cache->row_count; i++) {
        int64_t first = word_at(&origins, i), length = word_at(lengths, i);
        int64_t latest = pool->window ? int_max(length - pool->window + 1, 0) : 0;
        if (first < 0 || first > latest || first % KV_PAGE_TOKENS != 0 ||
            __builtin_add_overflow(tokens, length - first, &tokens))
            return damaged(pool->origins_name);
        TRY(kv_row_open(&cache->layers, &cache->rows[i]));
        cache->rows[i].lists[index].first = first / KV_PAGE_TOKENS;
    }
    return expect_entries(&cache->layers, file, index, tokens);
}

static pli_status take_pages(pli_kv_cache *cache, const pli_tensor *lengths, int pool) {
    size_t needed = 0;
    for (int i = 0; i < cache->row_count; i++)
        needed += kv_row_pages_needed(&cache->layers, &cache->rows[i], pool, word_at(lengths, i));
    TRY(kv_pool_reserve(&cache->layers, pool, needed));
    for (int i = 0; i < cache->row_count; i++)
        TRY(kv_row_extend(&cache->layers, &cache->rows[i], pool, word_at(lengths, i)));
    return PLI_OK;
}

/* Gives a row a page for its state at a greater length, as a call would. */
static pli_status take_state(kv_layers *layers, kv_row *row, int64_t length) {
    TRY(kv_row_open(layers, row));
    TRY(kv_states_extend(layers, row));
    kv_states_truncate(layers, row, length);
    row->length = length;
    return PLI_OK;
}

/* This sets the rows' lengths, so it comes after the other pools have taken their pages. */
static pli_status take_states(pli_kv_cache *cache, const pli_tensor_file *file,
                              const pli_tensor *lengths) {
    kv_layers *layers = &cache->layers;
    pli_tensor counts, snapshots;
    TRY(checksummed_read_words(&format, file, SNAPSHOT_COUNTS, cache->row_count, &counts));
    TRY(checksummed_read_words(&format, file, SNAPSHOTS, 0, &snapshots));
    int64_t total = pli_tensor_count(&snapshots), states = total, next = 0;
    for (int i = 0; i < cache->row_count; i++) states += word_at(lengths, i) > 0;
    TRY(expect_entries(layers, file, layers->state_pool, states));
    TRY(kv_pool_reserve(layers, layers->state_pool, (size_t)states));
    for (int i = 0; i < cache->row_count; i++) {
        kv_row *row = &cache->rows[i];
        int64_t count = word_at(&counts, i), length = word_at(lengths, i);
        if (count < 0 || count > total - next) return damaged(SNAPSHOT_COUNTS);
        for (; count > 0; count--) {
            int64_t at = word_at(&snapshots, next++);
            if (at <= row->length || at > length || at < kv_row_window_limit(layers, row))
                return damaged(SNAPSHOTS);
            TRY(take_state(layers, row, at));
            TRY(kv_snapshot_add(layers, row));
        }
        if (length > row->length) TRY(take_state(layers, row, length));
    }
    return next == total ? PLI_OK : damaged(SNAPSHOT_COUNTS);
}

static pli_status read_rows(pli_kv_cache *cache, const pli_tensor_file *file) {
    pli_tensor lengths;
    TRY(checksummed_read_words(&format, file, KV_LENGTHS, 0, &lengths));
    if (pli_tensor_count(&lengths) > INT_MAX) return damaged(KV_LENGTHS);
    TRY(pli_kv_cache_add_rows(cache, (int)pli_tensor_count(&lengths)));
    for (int i = 0; i < cache->row_count; i++) {
        int64_t length = word_at(&lengths, i);
        if (length < 0 || (length > 0 && cache->layers.pools.count == 0))
            return damaged(KV_LENGTHS);
        if (length > cache->capacity)
            return FAIL(PLI_ERROR_ARGUMENT,
                        "row %d has %" PRId64 " tokens, and the KV cache's capacity is %" PRId64, i,
                        length, cache->capacity);
    }
    for (int pool = 0; pool < cache->layers.pools.count; pool++) {
        if (cache->layers.pools.items[pool].window == KV_RECURRENT) continue;
        TRY(read_origins(cache, file, &lengths, pool));
        TRY(take_pages(cache, &lengths, pool));
    }
    if (kv_has_states(&cache->layers)) TRY(take_states(cache, file, &lengths));
    for (int i = 0; i < cache->row_count; i++) cache->rows[i].length = word_at(&lengths, i);
    return PLI_OK;
}

static pli_status load(pli_kv_cache *cache, const kv_layers *old, const pli_tensor_file *file,
                       pli_store *weights) {
    TRY(checksummed_check_version(&format, file));
    TRY(checksummed_verify(&format, file));
    TRY(read_layers(&cache->layers, old, file));
    TRY(check_model(file, weights));
    TRY(read_rows(cache, file));
    for (int i = 0; i < cache->layers.tensors.count; i++) {
        const kv_tensor *tensor = cache->layers.tensors.items[i];
        pli_tensor saved;
        TRY(pli_tensor_file_get(file, tensor->name, &saved));
        TRY(copy_rows(cache, tensor, saved.data, false));
        pli_tensor_file_evict(file, tensor->name);
    }
    return PLI_OK;
}

pli_status pli_kv_cache_load(pli_kv_cache *cache, const char *path, pli_store *weights) {
    TRY(kv_cache_check(cache));
    pli_tensor_file *file = pli_tensor_file_open(path);
    if (!file) return pli_last_status();
    pli_kv_cache *loaded =
        pli_kv_cache_new(&(pli_kv_cache_options){.size = sizeof(pli_kv_cache_options),
                                                 .capacity = cache->capacity,
                                                 .rewind_margin = cache->rewind_margin});
    pli_status status = loaded ? load(loaded, &cache->layers, file, weights) : PLI_ERROR_MEMORY;
    if (status == PLI_OK) {
        pli_kv_cache old = *cache;
        *cache = *loaded;
        *loaded = old;
    }
    pli_kv_cache_free(loaded);
    return checksummed_close(file, path, status);
}
