/* Listing a file's tensors, writing them with a checksum, and verifying it. */
#include "nn/files/checksummed_file.h"

#include "base/error.h"
#include "base/tensor.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

pli_status tensor_list_view(tensor_list *all, pli_store *store, const char *name,
                            pli_tensor *view) {
    TRY(pli_store_view(store, name, view));
    if (VEC_PUSH(&all->memory, &all->views, (store_view){store, name})) return PLI_OK;
    pli_store_end_view(store, name);
    return PLI_ERROR_MEMORY;
}

void tensor_list_free(tensor_list *all) {
    for (int i = 0; i < all->views.count; i++)
        pli_store_end_view(all->views.items[i].store, all->views.items[i].name);
    arena_free(&all->memory);
}

pli_status tensor_list_add(tensor_list *all, const char *name, pli_tensor tensor) {
    return name && VEC_PUSH(&all->memory, &all->names, name) &&
                   VEC_PUSH(&all->memory, &all->tensors, tensor)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

pli_status tensor_list_add_words(tensor_list *all, const char *name, const void *bytes,
                                 size_t length) {
    size_t count = length / sizeof(int64_t) + (length % sizeof(int64_t) != 0);
    int64_t *words = ARENA_NEW(&all->memory, int64_t, count + 1); /* the shape follows the data */
    if (!words) return PLI_ERROR_MEMORY;
    if (length) memcpy(words, bytes, length);
    words[count] = (int64_t)count;
    return tensor_list_add(all, name, (pli_tensor){words, PLI_I64, 1, words + count, NULL});
}

pli_status tensor_list_add_integer(tensor_list *all, const char *name, int64_t value) {
    void *copy = arena_copy(&all->memory, &value, sizeof value);
    return copy ? tensor_list_add(all, name, (pli_tensor){.data = copy, .dtype = PLI_I64})
                : PLI_ERROR_MEMORY;
}

uint64_t named_tensor_hash(const char *name, const pli_tensor *tensor) {
    size_t bytes = (size_t)pli_tensor_count(tensor) * pli_dtype_size(tensor->dtype);
    return XXH3_64bits_withSeed(tensor->data, bytes, XXH3_64bits(name, strlen(name)));
}

pli_status checksummed_write(const checksummed_format *format, tensor_list *all, const char *path) {
    TRY(tensor_list_add_integer(all, format->version_name, format->version));
    uint64_t checksum = 0;
    for (int i = 0; i < all->names.count; i++)
        checksum += named_tensor_hash(all->names.items[i], &all->tensors.items[i]);
    TRY(tensor_list_add_integer(all, CHECKSUM_NAME, (int64_t)checksum));
    return pli_tensor_file_write(path, all->names.count, all->names.items, all->tensors.items);
}

int64_t word_at(const pli_tensor *words, int64_t index) {
    return scalar_load(words->data, PLI_I64, index).integer;
}

pli_status checksummed_read_words(const checksummed_format *format, const pli_tensor_file *file,
                                  const char *name, int64_t least, pli_tensor *words) {
    if (pli_tensor_file_get(file, name, words) == PLI_OK && words->dtype == PLI_I64 &&
        pli_tensor_count(words) >= least)
        return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "not a whole %s: %s is missing or damaged", format->noun, name);
}

pli_status checksummed_read_integer(const checksummed_format *format, const pli_tensor_file *file,
                                    const char *name, int64_t *value) {
    pli_tensor words;
    TRY(checksummed_read_words(format, file, name, 1, &words));
    *value = word_at(&words, 0);
    return PLI_OK;
}

pli_status checksummed_check_version(const checksummed_format *format,
                                     const pli_tensor_file *file) {
    int64_t version;
    TRY(checksummed_read_integer(format, file, format->version_name, &version));
    if (version >= 1 && version <= format->version) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "the %s has version %" PRId64 ", and Pliant %s reads up to version %d",
                format->noun, version, PLI_VERSION, format->version);
}

pli_status checksummed_verify(const checksummed_format *format, const pli_tensor_file *file) {
    int64_t expected;
    TRY(checksummed_read_integer(format, file, CHECKSUM_NAME, &expected));
    uint64_t checksum = 0;
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        const char *name = pli_tensor_file_name(file, i);
        pli_tensor tensor;
        TRY(pli_tensor_file_get(file, name, &tensor));
        if (strcmp(name, CHECKSUM_NAME) != 0) checksum += named_tensor_hash(name, &tensor);
        pli_tensor_file_evict(file, name);
    }
    return checksum == (uint64_t)expected
               ? PLI_OK
               : FAIL(PLI_ERROR_FORMAT, "the %s is damaged: its checksum is wrong", format->noun);
}

pli_status checksummed_close(pli_tensor_file *file, const char *path, pli_status status) {
    pli_tensor_file_free(file);
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", path, pli_last_error());
}
