/* The store's public functions, which add, read, resize and list its named tensors. */
#include "runtime/store.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"
#include "runtime/device.h"

#include <inttypes.h>
#include <limits.h>
#include <string.h>

pli_store *pli_store_new(void) { return mem_zeroed(1, sizeof(pli_store)); }

void store_end_change(pli_store *store) {
    dequantization_note dequantized =
        store->has_warned ? (dequantization_note){0} : store->first_dequantized;
    store->has_warned |= dequantized.name != NULL;
    lock_end_change(&store->lock);
    if (dequantized.name)
        pli_report(
            PLI_LOG_WARNING,
            "%s is needed in another layout, so it is now held in f32 %s %s; others may follow",
            dequantized.name, dequantized.is_copy ? "as well as" : "and not",
            pli_quantization_name(dequantized.quantization));
}

static void release(stored_tensor *tensor) {
    placement_drop_dequantized(tensor);
    if (tensor->data && !tensor->borrowed) tensor->device->release(tensor->data, tensor->capacity);
}

void pli_store_free(pli_store *store) {
    if (!store) return;
    for (int i = 0; i < store->tensors.count; i++) release(store->tensors.items[i]);
    page_source_close(&store->pages);
    arena_free(&store->memory);
    mem_free(store);
}

stored_tensor *store_find(const pli_store *store, const char *name) {
    return map_get(&store->by_name, name, strlen(name));
}

pli_status store_check_arguments(const pli_store *store, const char *name) {
    return store && name ? PLI_OK
                         : FAIL(PLI_ERROR_ARGUMENT, "the %s is NULL", store ? "name" : "store");
}

pli_status store_missing(const char *name) {
    return FAIL(PLI_ERROR_ARGUMENT, "the store has no tensor named %s", name);
}

pli_status store_describe(stored_tensor *tensor, const char *name, pli_dtype dtype, int rank,
                          const int64_t *shape) {
    int64_t bytes;
    TRY(shape_bytes(name, dtype, rank, shape, &bytes));
    *tensor = (stored_tensor){.dtype = dtype,
                              .rank = rank,
                              .device = &cpu_device,
                              .bytes = (size_t)bytes,
                              .capacity = (size_t)bytes,
                              .panel_axis = NO_AXIS};
    if (rank) memcpy(tensor->shape, shape, (size_t)rank * sizeof *shape);
    return PLI_OK;
}

static stored_tensor *new_entry(pli_store *store, const char *name) {
    stored_tensor *entry = ARENA_NEW(&store->memory, stored_tensor, 1);
    if (entry) entry->name = arena_string(&store->memory, name);
    if (!entry || !entry->name || !VEC_PUSH(&store->memory, &store->tensors, entry)) return NULL;
    if (map_put(&store->by_name, &store->memory, name, strlen(name), entry)) return entry;
    store->tensors.count--;
    return NULL;
}

/* Takes ownership of the tensor's memory, and frees it on failure. The caller holds the write
 * lock. */
static pli_status install(pli_store *store, const char *name, stored_tensor *tensor) {
    stored_tensor *entry = store_find(store, name);
    if (!entry) entry = new_entry(store, name);
    release(entry ? entry : tensor);
    if (!entry) return PLI_ERROR_MEMORY;
    tensor->name = entry->name;
    *entry = *tensor;
    store->version++;
    return PLI_OK;
}

/* Adds a tensor: borrowed, a copy of `contents`, or zeros. */
static pli_status add(pli_store *store, const char *name, stored_tensor *tensor,
                      const pli_tensor *contents) {
    lock_begin_change(&store->lock);
    if (!tensor->borrowed) tensor->data = pages_alloc(&store->pages, tensor->bytes);
    if (tensor->data && contents) tensor_copy(tensor->data, tensor->dtype, contents);
    pli_status status =
        tensor->data || tensor->borrowed ? install(store, name, tensor) : PLI_ERROR_MEMORY;
    store_end_change(store);
    return status;
}

pli_status pli_store_set(pli_store *store, const char *name, const pli_tensor *tensor,
                         pli_dtype dtype) {
    int64_t bytes;
    stored_tensor copy;
    TRY(store_check_arguments(store, name));
    TRY(tensor_bytes(name, tensor, &bytes));
    TRY(placement_check_on_host(name, tensor->data));
    TRY(store_describe(&copy, name, dtype ? dtype : tensor->dtype, tensor->rank, tensor->shape));
    return add(store, name, &copy, tensor);
}

pli_status store_add_filled(pli_store *store, const char *name, stored_tensor *tensor,
                            pli_status (*fill)(void *context), void *context) {
    lock_begin_change(&store->lock);
    tensor->data = pages_alloc(&store->pages, tensor->bytes);
    store_end_change(store);
    pli_status status = !tensor->data ? PLI_ERROR_MEMORY : fill ? fill(context) : PLI_OK;
    if (status != PLI_OK) {
        release(tensor);
        return status;
    }
    lock_begin_change(&store->lock);
    status = install(store, name, tensor);
    store_end_change(store);
    return status;
}

pli_status pli_store_zeros(pli_store *store, const char *name, pli_dtype dtype, int rank,
                           const int64_t *shape) {
    stored_tensor zeros;
    TRY(store_check_arguments(store, name));
    TRY(store_describe(&zeros, name, dtype, rank, shape));
    return add(store, name, &zeros, NULL);
}

pli_status pli_store_borrow(pli_store *store, const char *name, const pli_tensor *tensor) {
    int64_t bytes;
    stored_tensor borrowed;
    TRY(store_check_arguments(store, name));
    TRY(tensor_bytes(name, tensor, &bytes));
    if (bytes && !tensor_is_plain(tensor))
        return FAIL(
            PLI_ERROR_ARGUMENT,
            "%s: only a row-major, aligned tensor can be borrowed; copy it with pli_store_set",
            name);
    TRY(store_describe(&borrowed, name, tensor->dtype, tensor->rank, tensor->shape));
    borrowed.data = tensor->data;
    borrowed.borrowed = true;
    return add(store, name, &borrowed, NULL);
}

static pli_status resize(pli_store *store, const char *name, int64_t size) {
    stored_tensor *old = store_find(store, name), resized;
    if (!old) return store_missing(name);
    if (old->borrowed || old->rank == 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: a %s cannot be resized", name,
                    old->borrowed ? "borrowed tensor" : "scalar");
    int64_t shape[PLI_MAX_RANK];
    memcpy(shape, old->shape, sizeof shape);
    shape[0] = size;
    TRY(store_describe(&resized, name, old->dtype, old->rank, shape));
    TRY(placement_adapt(store, old, old->device, NO_PANELS));
    TRY(placement_resize(store, old, resized.bytes));
    old->shape[0] = size;
    old->views = 0;
    old->stays_row_major = false;
    return PLI_OK;
}

static pli_status copy_entry(pli_store *store, const char *name, int64_t from, int64_t to) {
    stored_tensor *tensor = store_find(store, name);
    if (!tensor) return store_missing(name);
    int64_t count = tensor->rank ? tensor->shape[0] : 0;
    if (from < 0 || from >= count || to < 0 || to >= count)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: cannot copy entry %" PRId64 " to %" PRId64 ", since there are %" PRId64,
                    name, from, to, count);
    TRY(placement_adapt(store, tensor, tensor->device, NO_PANELS));
    size_t bytes = tensor->bytes / (size_t)count;
    if (from == to || bytes == 0) return PLI_OK;
    char *data = tensor->data;
    return placement_holder(tensor)->copy(data + (size_t)to * bytes, data + (size_t)from * bytes,
                                          bytes);
}

pli_status pli_store_copy_entry(pli_store *store, const char *name, int64_t from, int64_t to) {
    TRY(store_check_arguments(store, name));
    lock_begin_change(&store->lock);
    pli_status status = copy_entry(store, name, from, to);
    store_end_change(store);
    return status;
}

pli_status pli_store_resize(pli_store *store, const char *name, int64_t size) {
    TRY(store_check_arguments(store, name));
    lock_begin_change(&store->lock);
    pli_status status = resize(store, name, size);
    store_end_change(store);
    return status;
}

pli_status pli_store_get(pli_store *store, const char *name, pli_tensor *copy) {
    TRY(store_check_arguments(store, name));
    if (!copy) return FAIL(PLI_ERROR_ARGUMENT, "%s: the place for the copy is NULL", name);
    *copy = (pli_tensor){0};
    lock_to_read(&store->lock);
    const stored_tensor *tensor = store_find(store, name);
    pli_status status = tensor ? tensor_allocate(copy, tensor->dtype, tensor->rank, tensor->shape)
                               : store_missing(name);
    if (status == PLI_OK) status = placement_read(tensor, copy->data);
    if (status != PLI_OK) pli_tensor_free(copy);
    lock_release(&store->lock);
    return status;
}

static pli_status expose(pli_store *store, const char *name, bool with_data, pli_tensor *view) {
    TRY(store_check_arguments(store, name));
    if (!view) return FAIL(PLI_ERROR_ARGUMENT, "%s: the place for the result is NULL", name);
    (with_data ? lock_begin_change : lock_to_read)(&store->lock);
    stored_tensor *tensor = store_find(store, name);
    pli_status status = !tensor     ? store_missing(name)
                        : with_data ? placement_adapt(store, tensor, &cpu_device, NO_PANELS)
                                    : PLI_OK;
    if (status == PLI_OK)
        *view = (pli_tensor){with_data ? tensor->data : NULL, tensor->dtype, tensor->rank,
                             tensor->shape, NULL};
    if (status == PLI_OK && with_data) {
        tensor->stays_row_major = true;
        tensor->views += tensor->views < INT_MAX;
    }
    if (with_data)
        store_end_change(store);
    else
        lock_release(&store->lock);
    return status;
}

pli_status pli_store_describe(pli_store *store, const char *name, pli_tensor *type) {
    return expose(store, name, false, type);
}

pli_status pli_store_view(pli_store *store, const char *name, pli_tensor *view) {
    return expose(store, name, true, view);
}

void pli_store_end_view(pli_store *store, const char *name) {
    if (!store || !name) return;
    lock_begin_change(&store->lock);
    stored_tensor *tensor = store_find(store, name);
    if (tensor && tensor->views > 0 && --tensor->views == 0) store->version++;
    store_end_change(store);
}

int pli_store_count(pli_store *store) {
    if (!store) return 0;
    lock_to_read(&store->lock);
    int count = store->tensors.count;
    lock_release(&store->lock);
    return count;
}

const char *pli_store_name(pli_store *store, int index) {
    if (!store) return NULL;
    lock_to_read(&store->lock);
    const char *name =
        index >= 0 && index < store->tensors.count ? store->tensors.items[index]->name : NULL;
    lock_release(&store->lock);
    return name;
}

bool pli_store_has(pli_store *store, const char *name) {
    if (!store || !name) return false;
    lock_to_read(&store->lock);
    bool found = store_find(store, name);
    lock_release(&store->lock);
    return found;
}

int64_t pli_store_bytes(pli_store *store) {
    if (!store) return 0;
    size_t bytes = 0;
    lock_to_read(&store->lock);
    for (int i = 0; i < store->tensors.count; i++)
        for (const stored_tensor *tensor = store->tensors.items[i]; tensor;
             tensor = tensor->dequantized)
            bytes += tensor->bytes;
    lock_release(&store->lock);
    return (int64_t)bytes;
}
