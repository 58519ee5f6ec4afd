/* Checks and scratch files for the fuzz targets. */
#include "fuzz/fuzzing.h"

#include "base/file.h"
#include "base/tensor.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

enum { MOST_TENSOR_BYTES = 1 << 14 };

static char scratch_path[PATH_MAX];

void fuzz_abort(const char *condition, const char *file, int line) {
    fprintf(stderr, "%s:%d: not true: %s\nlatest error: %s\n", file, line, condition,
            pli_last_error());
    abort();
}

bool accepted(pli_status status) {
    if (status == PLI_OK) return true;
    REQUIRE(status == PLI_ERROR_FORMAT || status == PLI_ERROR_UNSUPPORTED ||
            status == PLI_ERROR_ARGUMENT);
    REQUIRE(status == pli_last_status() && *pli_last_error());
    pli_fail(PLI_ERROR_IO, "a stale error");
    return false;
}

bool made(const void *pointer) {
    REQUIRE(pointer || pli_last_status() != PLI_OK);
    return pointer || accepted(pli_last_status());
}

span second_part(span *input, span otherwise) {
    const char *cut = input->length ? memmem(input->bytes, input->length, "\n---\n", 5) : NULL;
    if (!cut) return otherwise;
    span rest = span_from(*input, (size_t)(cut - input->bytes) + 5);
    input->length = (size_t)(cut - input->bytes);
    return rest;
}

static void remove_scratch_file(void) { unlink(scratch_path); }

const char *scratch_file(span text) {
    if (!*scratch_path) {
        file_temporary_pattern(scratch_path, sizeof scratch_path);
        REQUIRE(close(mkstemp(scratch_path)) == 0);
        atexit(remove_scratch_file);
    }
    FILE *stream = fopen(scratch_path, "wb");
    REQUIRE(stream && fwrite(text.bytes, 1, text.length, stream) == text.length);
    REQUIRE(fclose(stream) == 0);
    return scratch_path;
}

void read_all(const pli_tensor *tensor) {
    int64_t bytes = pli_tensor_count(tensor) * (int64_t)pli_dtype_size(tensor->dtype);
    for (int64_t i = 0; i < bytes; i++) (void)((const volatile uint8_t *)tensor->data)[i];
}

static void remove_tensor(tensor_list *all, const char *name) {
    for (int i = all->names.count - 1; i >= 0; i--) {
        if (strcmp(all->names.items[i], name) != 0) continue;
        all->names.items[i] = all->names.items[--all->names.count];
        all->tensors.items[i] = all->tensors.items[--all->tensors.count];
    }
}

static void apply_edit(tensor_list *all, char *line) {
    const char *name = strsep(&line, " "), *dtype = strsep(&line, " ");
    char *sizes = strsep(&line, " ");
    remove_tensor(all, name);
    if (!sizes) return;
    int64_t *shape = ARENA_NEW(&all->memory, int64_t, PLI_MAX_RANK), bytes;
    pli_tensor tensor = {.dtype = pli_dtype_from_name(dtype), .shape = shape};
    while (sizes && *sizes && tensor.rank < PLI_MAX_RANK)
        shape[tensor.rank++] = strtoll(strsep(&sizes, "x"), NULL, 10);
    if (shape_bytes(name, tensor.dtype, tensor.rank, shape, &bytes) != PLI_OK ||
        bytes > MOST_TENSOR_BYTES)
        return;
    tensor.data = arena_alloc(&all->memory, (size_t)bytes, 1);
    for (int64_t i = 0; line && i < pli_tensor_count(&tensor); i++) {
        const char *number = strsep(&line, " ");
        int64_t integer = strtoll(number, NULL, 10);
        double real = strtod(number, NULL);
        pli_tensor element = {.data = &integer, .dtype = PLI_I64};
        if (tensor.dtype != PLI_I64) element = (pli_tensor){.data = &real, .dtype = PLI_F64};
        tensor_copy((char *)tensor.data + i * pli_dtype_size(tensor.dtype), tensor.dtype, &element);
    }
    REQUIRE(tensor_list_add(all, name, tensor) == PLI_OK);
}

const char *checksummed_scratch_file(const checksummed_format *format, const char *base,
                                     span edits) {
    tensor_list all = {0};
    pli_tensor_file *file = base ? pli_tensor_file_open(base) : NULL;
    REQUIRE(file || !base);
    for (int i = 0; i < pli_tensor_file_count(file); i++) {
        pli_tensor tensor;
        const char *name = pli_tensor_file_name(file, i);
        REQUIRE(pli_tensor_file_get(file, name, &tensor) == PLI_OK);
        REQUIRE(tensor_list_add(&all, name, tensor) == PLI_OK);
    }
    char *lines = memcpy(ARENA_NEW(&all.memory, char, edits.length + 1), edits.bytes, edits.length);
    while (lines) apply_edit(&all, strsep(&lines, "\n"));
    remove_tensor(&all, "pliant/checksum");
    remove_tensor(&all, format->version_name);
    const char *path = scratch_file(span_of(""));
    if (!accepted(checksummed_write(format, &all, path))) path = NULL;
    pli_tensor_file_free(file);
    arena_free(&all.memory);
    return path;
}
