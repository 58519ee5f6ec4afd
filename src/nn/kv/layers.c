/* Which layers a caller-owned cache has, and whether a program or a file has the same. */
#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"
#include "nn/kv/cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each layer gets a page at once, so without a limit a tiny file with no tokens could claim any
 * amount of memory. */
enum { MAX_TOKEN_WIDTH = 1 << 20 };

static const char *after(const char *string, const char *prefix) {
    return string && strncmp(string, prefix, strlen(prefix)) == 0 ? string + strlen(prefix) : NULL;
}

bool kv_tensor_from_name(const char *name, kv_tensor *tensor) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
        const char *digits = after(after(after(name, KV_PREFIX), kv_kind_name(kind)), "/");
        if (!digits) continue;
        char *end;
        *tensor = (kv_tensor){.name = name, .kind = kind, .window = strtoll(digits, &end, 10)};
        return tensor->window >= 0 && end != digits && *end == '/';
    }
    return false;
}

static const char *layer_of(const kv_tensor *tensor) {
    return strchr(strchr(tensor->name + strlen(KV_PREFIX), '/') + 1, '/') + 1;
}

static const char *name_for_window(arena *memory, const char *prefix, int64_t window) {
    char name[64];
    snprintf(name, sizeof name, "%s%" PRId64, prefix, window);
    return arena_string(memory, name);
}

static pli_status find_pool(kv_layers *layers, int64_t window, int *index) {
    for (*index = 0; *index < layers->pools.count; ++*index)
        if (layers->pools.items[*index].window == window) return PLI_OK;
    kv_pool pool = {.window = window,
                    .table_name = name_for_window(&layers->memory, KV_TABLE, window),
                    .origins_name = name_for_window(&layers->memory, KV_ORIGINS, window),
                    .page_count = 1};
    return pool.table_name && pool.origins_name && VEC_PUSH(&layers->memory, &layers->pools, pool)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

pli_status kv_layers_add(kv_layers *layers, kv_tensor tensor, const char *source) {
    if ((tensor.dtype != PLI_F32 && !dtype_is_half(tensor.dtype)) || tensor.heads < 1 ||
        tensor.size < 1)
        return FAIL(PLI_ERROR_FORMAT, "the %s's %s is not a layer of a KV cache", source,
                    tensor.name);
    if (tensor.heads > MAX_TOKEN_WIDTH / tensor.size)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "the %s's %s has %" PRId64 " heads of size %" PRId64
                    ", and a KV cache holds at most %d numbers for a token",
                    source, tensor.name, tensor.heads, tensor.size, MAX_TOKEN_WIDTH);
    if (!layers->store) layers->store = pli_store_new();
    if (!layers->store) return PLI_ERROR_MEMORY;
    TRY(find_pool(layers, tensor.window, &tensor.pool));
    const int *axis = kv_stored_axes(tensor.kind);
    int64_t shape[KV_AXES];
    shape[axis[KV_PAGE]] = 1;
    shape[axis[KV_SLOT]] = KV_PAGE_TOKENS;
    shape[axis[KV_HEAD]] = tensor.heads;
    shape[axis[KV_ELEMENT]] = tensor.size;
    TRY(pli_store_zeros(layers->store, tensor.name, tensor.dtype, KV_AXES, shape));

    tensor.name = arena_string(&layers->memory, tensor.name);
    kv_tensor *kept = tensor.name ? arena_copy(&layers->memory, &tensor, sizeof tensor) : NULL;
    return kept && VEC_PUSH(&layers->memory, &layers->tensors, kept) &&
                   map_put(&layers->by_name, &layers->memory, kept->name, strlen(kept->name), kept)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

pli_status kv_layers_expect(const kv_layers *layers, const kv_tensor *tensor, const char *source) {
    const kv_tensor *ours = map_get(&layers->by_name, tensor->name, strlen(tensor->name));
    if (!ours)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the %s is for another model: the KV cache has no layer \"%s\" with a window "
                    "of %" PRId64 "%s",
                    source, layer_of(tensor), tensor->window, tensor->window ? "" : " (none)");
    if (ours->dtype == tensor->dtype && ours->heads == tensor->heads && ours->size == tensor->size)
        return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the %s is for another model: its %s of layer \"%s\" are %s[%" PRId64 ",%" PRId64
                "], and the KV cache's %s[%" PRId64 ",%" PRId64 "]",
                source, kv_kind_name(tensor->kind), layer_of(tensor), pli_dtype_name(tensor->dtype),
                tensor->heads, tensor->size, pli_dtype_name(ours->dtype), ours->heads, ours->size);
}

pli_status kv_layers_expect_count(const kv_layers *layers, int count, const char *source) {
    if (count == layers->tensors.count) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the %s is for another model: it has %d of the KV cache's %d layers", source,
                count / KV_KINDS, layers->tensors.count / KV_KINDS);
}

void kv_layers_free(kv_layers *layers) {
    for (int i = 0; i < layers->pools.count; i++) {
        mem_free(layers->pools.items[i].ref_counts);
        mem_free(layers->pools.items[i].unused);
    }
    pli_store_free(layers->store);
    arena_free(&layers->memory);
    *layers = (kv_layers){0};
}

int64_t kv_page_bytes(const kv_tensor *tensor) {
    return KV_PAGE_TOKENS * tensor->heads * tensor->size * (int64_t)pli_dtype_size(tensor->dtype);
}
