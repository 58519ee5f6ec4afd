/* Listing, sealing and checking the tensors of a file. */
#include "nn/files/sealed_file.h"

#include "base/error.h"
#include "base/tensor.h"

#include <inttypes.h>
#include <string.h>
#include <xxhash.h>

pli_status contents_view(contents *all, pli_store *store, const char *name, pli_tensor *view) {
    TRY(pli_store_view(store, name, view));
    if (VEC_PUSH(&all->memory, &all->views, (store_view){store, name})) return PLI_OK;
    pli_store_end_view(store, name);
    return PLI_ERROR_MEMORY;
}

void contents_free(contents *all) {
    for (int i = 0; i < all->views.count; i++)
        pli_store_end_view(all->views.items[i].store, all->views.items[i].name);
    arena_free(&all->memory);
}

pli_status contents_add(contents *all, const char *name, pli_tensor tensor) {
    return name && VEC_PUSH(&all->memory, &all->names, name) &&
                   VEC_PUSH(&all->memory, &all->tensors, tensor)
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

pli_status contents_add_words(contents *all, const char *name, const void *bytes, size_t length) {
    size_t count = length / sizeof(int64_t) + (length % sizeof(int64_t) != 0);
    int64_t *words = ARENA_NEW(&all->memory, int64_t, count + 1); /* the shape follows the data */
    if (!words) return PLI_ERROR_MEMORY;
    if (length) memcpy(words, bytes, length);
    words[count] = (int64_t)count;
    return contents_add(all, name, (pli_tensor){words, PLI_I64, 1, words + count, NULL});
}

pli_status contents_add_integer(contents *all, const char *name, int64_t value) {
    void *copy = arena_copy(&all->memory, &value, sizeof value);
    return copy ? contents_add(all, name, (pli_tensor){.data = copy, .dtype = PLI_I64})
                : PLI_ERROR_MEMORY;
}

uint64_t named_tensor_hash(const char *name, const pli_tensor *tensor) {
    size_t bytes = (size_t)pli_tensor_count(tensor) * pli_dtype_size(tensor->dtype);
    return XXH3_64bits_withSeed(tensor->data, bytes, XXH3_64bits(name, strlen(name)));
}

pli_status sealed_write(const sealed_format *format, contents *all, const char *path) {
    TRY(contents_add_integer(all, format->version_name, format->version));
    uint64_t checksum = 0;
    for (int i = 0; i < all->names.count; i++)
        checksum += named_tensor_hash(all->names.items[i], &all->tensors.items[i]);
    TRY(contents_add_integer(all, SEALED_CHECKSUM, (int64_t)checksum));
    return pli_tensor_file_write(path, all->names.count, all->names.items, all->tensors.items);
}

int64_t sealed_word(const pli_tensor *words, int64_t index) {
    return scalar_load(words->data, PLI_I64, index).integer;
}

pli_status sealed_read_words(const sealed_format *format, const pli_tensor_file *file,
                             const char *name, int64_t least, pli_tensor *words) {
    if (pli_tensor_file_get(file, name, words) == PLI_OK && words->dtype == PLI_I64 &&
        pli_tensor_count(words) >= least)
        return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "not a whole %s: %s is missing or damaged", format->noun, name);
}

pli_status sealed_read_integer(const sealed_format *format, const pli_tensor_file *file,
                               const char *name, int64_t *value) {
    pli_tensor words;
    TRY(sealed_read_words(format, file, name, 1, &words));
    *value = sealed_word(&words, 0);
    return PLI_OK;
}

pli_status sealed_check_version(const sealed_format *format, const pli_tensor_file *file) {
    int64_t version;
    TRY(sealed_read_integer(format, file, format->version_name, &version));
    if (version == format->version) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "the %s has version %" PRId64 ", and Pliant %s reads version %d", format->noun,
                version, PLI_VERSION, format->version);
}

pli_status sealed_check_sum(const sealed_format *format, const pli_tensor_file *file) {
    int64_t expected;
    TRY(sealed_read_integer(format, file, SEALED_CHECKSUM, &expected));
    uint64_t checksum = 0;
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        const char *name = pli_tensor_file_name(file, i);
        pli_tensor tensor;
        TRY(pli_tensor_file_get(file, name, &tensor));
        if (strcmp(name, SEALED_CHECKSUM) != 0) checksum += named_tensor_hash(name, &tensor);
        pli_tensor_file_evict(file, name);
    }
    return checksum == (uint64_t)expected
               ? PLI_OK
               : FAIL(PLI_ERROR_FORMAT, "the %s is damaged: its checksum is wrong", format->noun);
}

pli_status sealed_close(pli_tensor_file *file, const char *path, pli_status status) {
    pli_tensor_file_free(file);
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", path, pli_last_error());
}
