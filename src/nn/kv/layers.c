/* Which layers a caller-owned cache has, and whether a program or a file has the same. */
#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "nn/kv/cache.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Each layer gets a page at once, so without a limit a tiny file with no tokens could claim any
 * amount of memory. */
enum { MAX_TOKEN_WIDTH = 1 << 20, MAX_STATE_SIZE = MAX_TOKEN_WIDTH * KV_PAGE_TOKENS };

static const char *after(const char *string, const char *prefix) {
    return string && strncmp(string, prefix, strlen(prefix)) == 0 ? string + strlen(prefix) : NULL;
}

bool kv_tensor_from_name(const char *name, kv_tensor *tensor) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
        const char *digits = after(after(after(name, KV_PREFIX), kv_kind_name(kind)), "/");
        if (!digits) continue;
        *tensor = (kv_tensor){.name = name, .kind = kind, .window = KV_RECURRENT};
        if (kind == KV_STATES) return true;
        char *end;
        tensor->window = strtoll(digits, &end, 10);
        return tensor->window >= 0 && end != digits && *end == '/';
    }
    return false;
}

void kv_tensor_read_type(const char *type, kv_tensor *tensor) {
    char dtype[8] = "";
    size_t length = strcspn(type, "[");
    if (length < sizeof dtype) memcpy(dtype, type, length);
    tensor->dtype = pli_dtype_from_name(dtype);
    int64_t *shape = tensor->shape;
    for (tensor->rank = 0; tensor->rank < COUNT_OF(tensor->shape) && (type = strchr(type, ','));)
        shape[tensor->rank++] = strtoll(++type, NULL, 10);
    if (tensor->kind == KV_STATES) return;
    const int *axis = kv_stored_axes(tensor->kind);
    int64_t heads = shape[axis[KV_HEAD] - 1], size = shape[axis[KV_ELEMENT] - 1];
    tensor->rank = 2, shape[0] = heads, shape[1] = size;
}

static const char *layer_of(const kv_tensor *tensor) {
    const char *rest = strchr(tensor->name + strlen(KV_PREFIX), '/') + 1;
    return tensor->kind == KV_STATES ? rest : strchr(rest, '/') + 1;
}

typedef struct {
    char text[24 * PLI_MAX_RANK];
} type_text;

static type_text show_type(const kv_tensor *tensor) {
    type_text type;
    size_t room = sizeof type.text;
    int length = snprintf(type.text, room, "%s[", pli_dtype_name(tensor->dtype));
    for (int axis = 0; axis < tensor->rank; axis++)
        length += snprintf(type.text + length, room - (size_t)length, "%s%" PRId64, axis ? "," : "",
                           tensor->shape[axis]);
    snprintf(type.text + length, room - (size_t)length, "]");
    return type;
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

static bool holds_tokens(const kv_tensor *tensor) {
    if (tensor->rank != 2) return false;
    if (tensor->kind > KV_VALUES) return tensor->dtype == PLI_F32 && tensor->shape[1] == 1;
    return tensor->dtype == PLI_F32 || tensor->dtype == PLI_I8 || dtype_is_half(tensor->dtype);
}

pli_status kv_tensor_check(const kv_tensor *tensor, const char *source) {
    bool is_state = tensor->kind == KV_STATES;
    bool fits = is_state ? pli_dtype_size(tensor->dtype) > 0 : holds_tokens(tensor);
    double size = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        fits &= tensor->shape[axis] >= (is_state ? 0 : 1);
        size *= (double)int_max(tensor->shape[axis], 1);
    }
    if (!fits)
        return FAIL(PLI_ERROR_FORMAT, "the %s's %s is not a layer of a KV cache", source,
                    tensor->name);
    int most = is_state ? MAX_STATE_SIZE : MAX_TOKEN_WIDTH;
    if (size <= most) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "the %s's %s is %s, and a KV cache holds at most %d numbers for a %s", source,
                tensor->name, show_type(tensor).text, most, is_state ? "state" : "token");
}

static pli_status add_null_page(pli_store *store, const kv_tensor *tensor) {
    int64_t shape[PLI_MAX_RANK] = {1};
    if (tensor->kind == KV_STATES) {
        memcpy(shape + 1, tensor->shape, sizeof tensor->shape);
        return pli_store_zeros(store, tensor->name, tensor->dtype, tensor->rank + 1, shape);
    }
    const int *axis = kv_stored_axes(tensor->kind);
    shape[axis[KV_SLOT]] = KV_PAGE_TOKENS;
    shape[axis[KV_HEAD]] = tensor->shape[0];
    shape[axis[KV_ELEMENT]] = tensor->shape[1];
    return pli_store_zeros(store, tensor->name, tensor->dtype, KV_AXES, shape);
}

pli_status kv_layers_add(kv_layers *layers, kv_tensor tensor, const char *source) {
    TRY(kv_tensor_check(&tensor, source));
    if (!layers->store) layers->store = pli_store_new();
    if (!layers->store) return PLI_ERROR_MEMORY;
    TRY(find_pool(layers, tensor.window, &tensor.pool));
    TRY(add_null_page(layers->store, &tensor));
    layers->counts[tensor.kind]++;
    if (tensor.kind == KV_STATES) layers->state_pool = tensor.pool;

    tensor.name = arena_string(&layers->memory, tensor.name);
    kv_tensor *kept = tensor.name ? arena_copy(&layers->memory, &tensor, sizeof tensor) : NULL;
    return kept && VEC_PUSH(&layers->memory, &layers->tensors, kept) &&
                   map_put(&layers->by_name, &layers->memory, kept->name, strlen(kept->name), kept)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

pli_status kv_layers_expect(const kv_layers *layers, const kv_tensor *tensor, const char *source) {
    const kv_tensor *ours = map_get(&layers->by_name, tensor->name, strlen(tensor->name));
    if (!ours && tensor->kind == KV_STATES)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the %s is for another model: the KV cache has no recurrent layer \"%s\"",
                    source, layer_of(tensor));
    if (!ours && tensor->kind > KV_VALUES && layers->counts[tensor->kind] == 0)
        return FAIL(
            PLI_ERROR_ARGUMENT,
            "the %s is for another model: its keys and values are i8, and the KV cache's are not",
            source);
    if (!ours)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "the %s is for another model: the KV cache has no layer \"%s\" with a window "
                    "of %" PRId64 "%s",
                    source, layer_of(tensor), tensor->window, tensor->window ? "" : " (none)");
    if (ours->dtype == tensor->dtype && ours->rank == tensor->rank &&
        memcmp(ours->shape, tensor->shape, (size_t)ours->rank * sizeof *ours->shape) == 0)
        return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the %s is for another model: its %s of layer \"%s\" are %s, and the KV cache's %s",
                source, kv_kind_name(tensor->kind), layer_of(tensor), show_type(tensor).text,
                show_type(ours).text);
}

int kv_layer_count(const int counts[KV_KINDS]) {
    return (counts[KV_KEYS] + counts[KV_VALUES]) / 2 + counts[KV_STATES];
}

pli_status kv_layers_expect_counts(const kv_layers *layers, const int counts[KV_KINDS],
                                   const char *source) {
    if (memcmp(counts, layers->counts, sizeof layers->counts) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "the %s is for another model: it has %d of the KV cache's %d layers", source,
                kv_layer_count(counts), kv_layer_count(layers->counts));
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

int64_t kv_entry_bytes(const kv_tensor *tensor) {
    int64_t bytes = (int64_t)pli_dtype_size(tensor->dtype);
    for (int axis = 0; axis < tensor->rank; axis++) bytes *= tensor->shape[axis];
    return bytes;
}

int64_t kv_page_bytes(const kv_tensor *tensor) {
    return (tensor->kind == KV_STATES ? 1 : KV_PAGE_TOKENS) * kv_entry_bytes(tensor);
}
