/* Maps a safetensors file and checks its header, so that no view can reach outside the file. */
#include "formats/safetensors.h"

#include "base/error.h"
#include "base/json.h"
#include "base/map.h"
#include "base/mapping.h"
#include "base/memory.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    const char *name, *dtype_name;
    pli_dtype dtype;
    int rank;
    int64_t *shape;
    int64_t begin, end; /* bytes from the start of the data */
} file_entry;

struct pli_tensor_file {
    arena memory;
    const char *path;
    mapping contents;
    size_t data_start;
    file_entry *entries; /* in the order of their data */
    int count;
    map by_name;
};

#define DAMAGED(file, format, ...) FAIL(PLI_ERROR_FORMAT, "%s " format, (file)->path, __VA_ARGS__)

static pli_status refuse_other_format(const pli_tensor_file *file, const char *otherwise) {
    return DAMAGED(file, "is not a safetensors file: %s",
                   mapping_other_format(&file->contents, otherwise));
}

static pli_status parse_header(pli_tensor_file *file, json_t **header) {
    uint64_t length;
    if (file->contents.length < SAFETENSORS_LENGTH_BYTES)
        return DAMAGED(file, "is truncated: it has only %zu bytes", file->contents.length);
    memcpy(&length, file->contents.bytes, sizeof length);
    if (length > SAFETENSORS_LONGEST_HEADER)
        return refuse_other_format(file, "its header would be longer than the limit of 100 MB");
    file->data_start = SAFETENSORS_LENGTH_BYTES + length;
    if (file->data_start > file->contents.length)
        return DAMAGED(file, "is truncated: it has %zu bytes, and its header alone needs %zu",
                       file->contents.length, file->data_start);
    const char *text = file->contents.bytes + SAFETENSORS_LENGTH_BYTES;
    if (length == 0 || text[0] != '{')
        return refuse_other_format(file, "its header is not a JSON object");
    json_error_t error;
    *header = json_parse(text, length, JSON_REJECT_DUPLICATES, &error);
    if (*header) return PLI_OK;
    TRY(json_had_memory(&error));
    return DAMAGED(file, "has a damaged header: %s (at byte %d)", error.text,
                   SAFETENSORS_LENGTH_BYTES + error.position);
}

static pli_status check_metadata(const pli_tensor_file *file, json_t *metadata) {
    if (json_is_null(metadata)) return PLI_OK;
    if (!json_is_object(metadata))
        return DAMAGED(file, "has a damaged header: %s is not an object", SAFETENSORS_METADATA);
    const char *key;
    json_t *value;
    json_object_foreach(metadata, key, value) {
        if (!json_is_string(value))
            return DAMAGED(file, "has a damaged header: metadata %s is not a string", key);
    }
    return PLI_OK;
}

static bool is_list_of_sizes(const json_t *list) {
    for (size_t i = 0; i < json_array_size(list); i++) {
        const json_t *size = json_array_get(list, i);
        if (!json_is_integer(size) || json_integer_value(size) < 0) return false;
    }
    return json_is_array(list);
}

static pli_status check_length(const pli_tensor_file *file, const file_entry *entry,
                               int element_bits) {
    int64_t bits = element_bits; /* empty axes are skipped, so that strides cannot overflow */
    bool empty = false;
    for (int axis = 0; axis < entry->rank; axis++) {
        if (entry->shape[axis] == 0)
            empty = true;
        else if (__builtin_mul_overflow(bits, entry->shape[axis], &bits))
            return DAMAGED(file, "is damaged: the shape of tensor %s is too large", entry->name);
    }
    if (empty) bits = 0;
    if (bits % 8 == 0 && bits / 8 == entry->end - entry->begin) return PLI_OK;
    return DAMAGED(file,
                   "is damaged: tensor %s has %" PRId64 " bytes, but its %" PRId64
                   " elements of %s need %" PRId64,
                   entry->name, entry->end - entry->begin, bits / element_bits, entry->dtype_name,
                   bits / 8);
}

static pli_status read_entry(pli_tensor_file *file, const char *name, const json_t *description,
                             file_entry *entry) {
    const char *dtype_name = json_string_value(json_object_get(description, "dtype"));
    const json_t *shape = json_object_get(description, "shape");
    const json_t *offsets = json_object_get(description, "data_offsets");
    int64_t begin = json_integer_value(json_array_get(offsets, 0));
    int64_t end = json_integer_value(json_array_get(offsets, 1));
    bool is_range = is_list_of_sizes(offsets) && json_array_size(offsets) == 2 && begin <= end;
    const char *bad_field = !dtype_name                ? "dtype"
                            : !is_list_of_sizes(shape) ? "shape"
                            : !is_range                ? "data_offsets"
                                                       : NULL;
    if (bad_field) return DAMAGED(file, "is damaged: tensor %s has no valid %s", name, bad_field);

    *entry = (file_entry){.name = arena_string(&file->memory, name),
                          .dtype_name = arena_string(&file->memory, dtype_name),
                          .rank = (int)json_array_size(shape),
                          .shape = ARENA_NEW(&file->memory, int64_t, json_array_size(shape)),
                          .begin = begin,
                          .end = end};
    if (!entry->name || !entry->dtype_name || !entry->shape) return PLI_ERROR_MEMORY;
    for (int axis = 0; axis < entry->rank; axis++)
        entry->shape[axis] = json_integer_value(json_array_get(shape, (size_t)axis));
    const safetensors_dtype *known = safetensors_dtype_named(dtype_name);
    if (!known) return PLI_OK;
    entry->dtype = known->dtype;
    return check_length(file, entry, known->bits);
}

static pli_status read_entries(pli_tensor_file *file, json_t *header) {
    file->entries = ARENA_NEW(&file->memory, file_entry, json_object_size(header));
    if (!file->entries) return PLI_ERROR_MEMORY;
    const char *name;
    json_t *description;
    json_object_foreach(header, name, description) {
        if (strcmp(name, SAFETENSORS_METADATA) == 0)
            TRY(check_metadata(file, description));
        else
            TRY(read_entry(file, name, description, &file->entries[file->count++]));
    }
    return PLI_OK;
}

static int compare_ranges(const void *first, const void *second) {
    const file_entry *a = first, *b = second;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    if (a->end != b->end) return a->end < b->end ? -1 : 1;
    return strcmp(a->name, b->name);
}

/* The sorted ranges must tile the data exactly. */
static pli_status check_tiling(const pli_tensor_file *file) {
    int64_t covered = 0;
    for (int i = 0; i < file->count; i++) {
        const file_entry *entry = &file->entries[i];
        if (entry->begin < covered)
            return DAMAGED(file, "is damaged: tensors %s and %s overlap", entry[-1].name,
                           entry->name);
        if (entry->begin > covered)
            return DAMAGED(file, "is damaged: a gap of %" PRId64 " bytes comes before tensor %s",
                           entry->begin - covered, entry->name);
        covered = entry->end;
    }
    size_t needed = file->data_start + (size_t)covered;
    if (needed == file->contents.length) return PLI_OK;
    return DAMAGED(file, "is %s: it has %zu bytes, but its header describes %zu",
                   needed > file->contents.length ? "truncated" : "damaged", file->contents.length,
                   needed);
}

static pli_status load(pli_tensor_file *file, const char *path) {
    file->path = arena_string(&file->memory, path);
    if (!file->path) return PLI_ERROR_MEMORY;
    if (!file->contents.bytes) TRY(mapping_open(&file->contents, path));
    json_t *header = NULL;
    TRY(parse_header(file, &header));
    pli_status status = read_entries(file, header);
    json_decref(header);
    TRY(status);
    qsort(file->entries, (size_t)file->count, sizeof *file->entries, compare_ranges);
    TRY(check_tiling(file));
    for (file_entry *entry = file->entries; entry < file->entries + file->count; entry++)
        if (!map_put(&file->by_name, &file->memory, entry->name, strlen(entry->name), entry))
            return PLI_ERROR_MEMORY;
    return PLI_OK;
}

static pli_tensor_file *open_file(const char *path, pli_tensor_file start) {
    pli_tensor_file *file = mem_alloc(sizeof *file);
    if (file) *file = start;
    if (file && load(file, path) == PLI_OK) return file;
    pli_tensor_file_free(file);
    return NULL;
}

pli_tensor_file *pli_tensor_file_open(const char *path) {
    if (path) return open_file(path, (pli_tensor_file){0});
    pli_fail(PLI_ERROR_ARGUMENT, "pli_tensor_file_open: the path is NULL");
    return NULL;
}

pli_tensor_file *pli_tensor_file_open_bytes(const char *name, const void *bytes, size_t length) {
    if (name && bytes)
        return open_file(name, (pli_tensor_file){.contents = {.bytes = bytes, .length = length}});
    pli_fail(PLI_ERROR_ARGUMENT, "pli_tensor_file_open_bytes: an argument is NULL");
    return NULL;
}

void pli_tensor_file_free(pli_tensor_file *file) {
    if (!file) return;
    mapping_close(&file->contents);
    arena_free(&file->memory);
    mem_free(file);
}

int pli_tensor_file_count(const pli_tensor_file *file) { return file ? file->count : 0; }

const char *pli_tensor_file_name(const pli_tensor_file *file, int index) {
    int count = pli_tensor_file_count(file);
    if (index >= 0 && index < count) return file->entries[index].name;
    pli_fail(PLI_ERROR_ARGUMENT, "index %d is outside a file of %d tensors", index, count);
    return NULL;
}

static const file_entry *find(const pli_tensor_file *file, const char *name) {
    return file && name ? map_get(&file->by_name, name, strlen(name)) : NULL;
}

bool pli_tensor_file_has(const pli_tensor_file *file, const char *name) {
    return find(file, name) != NULL;
}

pli_status pli_tensor_file_get(const pli_tensor_file *file, const char *name, pli_tensor *view) {
    if (!file || !name || !view)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tensor_file_get: an argument is NULL");
    const file_entry *entry = find(file, name);
    if (!entry) return FAIL(PLI_ERROR_ARGUMENT, "%s has no tensor %s", file->path, name);
    if (entry->dtype == PLI_NO_DTYPE)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: tensor %s has dtype %s, which Pliant does not read",
                    file->path, name, entry->dtype_name);
    if (entry->rank > PLI_MAX_RANK)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s: tensor %s has rank %d, and the limit is %d",
                    file->path, name, entry->rank, PLI_MAX_RANK);
    *view = (pli_tensor){.data = (char *)file->contents.bytes + file->data_start + entry->begin,
                         .dtype = entry->dtype,
                         .rank = entry->rank,
                         .shape = entry->shape};
    return PLI_OK;
}

void pli_tensor_file_evict(const pli_tensor_file *file, const char *name) {
    const file_entry *entry = find(file, name);
    if (entry)
        mapping_evict(&file->contents, file->data_start + (size_t)entry->begin,
                      file->data_start + (size_t)entry->end);
}
