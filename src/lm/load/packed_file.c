/* Writing and reading the parts of a converted model. */
#include "lm/load/packed_file.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "base/tensor.h"
#include "lm/common/paths.h"
#include "lm/models/weight_formats.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

#define RESERVED "pliant/"
#define VERSION_NAME RESERVED "version"
#define PARTS_NAME RESERVED "parts"

enum { VERSION = 1 };

/* The i64 words that describe a weight. With no quantization, all but the checksum are 0. */
enum { CHECKSUM, QUANTIZATION, ROWS, COLUMNS, BYTES, WORDS };

typedef struct {
    char text[sizeof RESERVED "weight/" + sizeof(((weight_spec *)0)->name)];
} description_name;

static description_name description_of(const char *name) {
    description_name full;
    snprintf(full.text, sizeof full.text, RESERVED "weight/%s", name);
    return full;
}

static int64_t checksum_of(const char *name, const weight_values *values) {
    int64_t seed = (int64_t)XXH3_64bits(name, strlen(name));
    seed = random_bits(random_bits(seed, values->quantization), values->tensor.dtype);
    return (int64_t)XXH3_64bits_withSeed(values->tensor.data, values->bytes, (uint64_t)seed);
}

/* ---- Writing ---- */

typedef struct {
    arena memory;
    VEC(const char *) names;
    VEC(pli_tensor) tensors; /* copies, each for pli_tensor_free */
} part;

/* Takes the tensor. */
static pli_status add(part *out, const char *name, pli_tensor *tensor) {
    const char *copy = arena_string(&out->memory, name);
    if (copy && VEC_PUSH(&out->memory, &out->names, copy) &&
        VEC_PUSH(&out->memory, &out->tensors, *tensor))
        return PLI_OK;
    pli_tensor_free(tensor);
    return PLI_ERROR_MEMORY;
}

static pli_status add_words(part *out, const char *name, int64_t count, const int64_t *words) {
    pli_tensor tensor;
    TRY(tensor_allocate(&tensor, PLI_I64, 1, &count));
    memcpy(tensor.data, words, (size_t)count * sizeof *words);
    return add(out, name, &tensor);
}

static pli_status add_floats(part *out, const weight_table *table, const char *name) {
    pli_tensor copy;
    TRY(pli_store_get(table->store, name, &copy));
    weight_values values = weight_values_of(copy);
    int64_t words[WORDS] = {[CHECKSUM] = checksum_of(name, &values)};
    TRY(add(out, name, &copy));
    return add_words(out, description_of(name).text, WORDS, words);
}

static pli_status add_packed(part *out, const weight_table *table, const weight_spec *spec,
                             const pli_weight_info *info) {
    pli_tensor copy;
    int64_t count = ceil_div(info->bytes, sizeof(int64_t));
    TRY(tensor_allocate(&copy, PLI_I64, 1, &count));
    ((int64_t *)copy.data)[count - 1] = 0;
    weight_values values = {.tensor = {.data = copy.data, .dtype = PLI_F32},
                            .bytes = (size_t)info->bytes,
                            .quantization = info->quantization};
    TRY(add(out, spec->name, &copy));
    TRY(pli_store_get_packed(table->store, spec->name, values.tensor.data, values.bytes));
    const int64_t words[WORDS] = {checksum_of(spec->name, &values), info->quantization,
                                  spec->shape[0], spec->shape[1], info->bytes};
    return add_words(out, description_of(spec->name).text, WORDS, words);
}

/* The index after the last weight of the part that begins with `first`. */
static int end_of_part(const weight_table *table, int first, size_t part_bytes) {
    int end = first;
    for (size_t bytes = 0; end < table->weights.count && bytes < part_bytes; end++)
        bytes += (size_t)weight_formats_of(table, &table->weights.items[end]->spec).bytes;
    return end;
}

static pli_status fill_part(part *out, const weight_table *table, int first, int end,
                            int64_t parts) {
    TRY(add_words(out, VERSION_NAME, 1, &(int64_t){VERSION}));
    TRY(add_words(out, PARTS_NAME, 1, &parts));
    for (int i = first; i < end; i++) {
        const weight_spec *spec = &table->weights.items[i]->spec;
        pli_weight_info info = weight_formats_of(table, spec);
        TRY(info.quantization ? add_packed(out, table, spec, &info)
                              : add_floats(out, table, spec->name));
    }
    return PLI_OK;
}

pli_status packed_file_write(const weight_table *table, const char *folder, size_t part_bytes) {
    int parts = 0;
    for (int i = 0; i < table->weights.count; i = end_of_part(table, i, part_bytes)) parts++;
    for (int number = 1, first = 0; number <= parts; number++) {
        char path[PATH_MAX];
        TRY(path_print(path, "%s/" PACKED_PART, folder, number));
        int end = end_of_part(table, first, part_bytes);
        part out = {0};
        pli_status status = fill_part(&out, table, first, end, parts);
        if (status == PLI_OK)
            status =
                pli_tensor_file_write(path, out.tensors.count, out.names.items, out.tensors.items);
        for (int i = 0; i < out.tensors.count; i++) pli_tensor_free(&out.tensors.items[i]);
        arena_free(&out.memory);
        TRY(status);
        first = end;
    }
    return PLI_OK;
}

/* ---- Reading ---- */

static pli_status damaged(const char *path, const char *name) {
    return FAIL(PLI_ERROR_FORMAT, "%s is damaged: %s is missing or wrong", path, name);
}

static pli_status read_words(const pli_tensor_file *file, const char *path, const char *name,
                             int64_t count, int64_t *words) {
    pli_tensor view;
    if (pli_tensor_file_get(file, name, &view) != PLI_OK || view.dtype != PLI_I64 ||
        pli_tensor_count(&view) != count)
        return damaged(path, name);
    memcpy(words, view.data, (size_t)count * sizeof *words);
    return PLI_OK;
}

pli_status packed_file_check(const pli_tensor_file *file, const char *path, int *parts) {
    int64_t version, count;
    TRY(read_words(file, path, VERSION_NAME, 1, &version));
    if (version < 1) return damaged(path, VERSION_NAME);
    if (version > VERSION)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s is from a newer release: it has version %" PRId64
                    ", and Pliant %s reads up to version %d",
                    path, version, PLI_VERSION, VERSION);
    TRY(read_words(file, path, PARTS_NAME, 1, &count));
    if (count < 1 || count >= INT32_MAX) return damaged(path, PARTS_NAME);
    *parts = (int)count;
    return PLI_OK;
}

bool packed_file_is_weight(const char *name) {
    return strncmp(name, RESERVED, strlen(RESERVED)) != 0;
}

pli_status packed_file_describe(const pli_tensor_file *file, const char *path, const char *name,
                                int64_t shape[2], weight_values *values) {
    int64_t words[WORDS];
    pli_tensor view;
    description_name description = description_of(name);
    TRY(read_words(file, path, description.text, WORDS, words));
    TRY(pli_tensor_file_get(file, name, &view));
    *values = weight_values_of(view);
    int64_t number = words[QUANTIZATION];
    if (number == PLI_QUANTIZATION_NONE) return PLI_OK;
    if (number < 0 || number > INT32_MAX || words[BYTES] < 0 ||
        (size_t)words[BYTES] > values->bytes)
        return damaged(path, description.text);
    if (!pli_quantization_name((pli_quantization)number))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s: %s has quantization %" PRId64 ", which Pliant %s does not know", path,
                    name, number, PLI_VERSION);
    shape[0] = words[ROWS];
    shape[1] = words[COLUMNS];
    *values = (weight_values){.tensor = {view.data, PLI_F32, 2, shape, NULL},
                              .bytes = (size_t)words[BYTES],
                              .quantization = (pli_quantization)number,
                              .packed = true};
    return PLI_OK;
}

pli_status packed_file_verify(const pli_tensor_file *file, const char *path, const char *name,
                              const weight_values *values) {
    int64_t words[WORDS];
    TRY(read_words(file, path, description_of(name).text, WORDS, words));
    if (words[CHECKSUM] == checksum_of(name, values)) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "%s is damaged: the checksum of %s is wrong", path, name);
}
