/* Writes a safetensors file in which every tensor is aligned. */
#include "formats/safetensors.h"

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/tensor.h"

#include <errno.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

enum { GATHER_BYTES = 1 << 20 };

typedef struct {
    const char *name;
    const pli_tensor *tensor;
    int64_t bytes;
} named_tensor;

/* Wider dtypes come first, which aligns every tensor with no padding between them. */
static int compare_for_layout(const void *first, const void *second) {
    const named_tensor *a = first, *b = second;
    int wider = (int)pli_dtype_size(b->tensor->dtype) - (int)pli_dtype_size(a->tensor->dtype);
    return wider ? wider : strcmp(a->name, b->name);
}

static pli_status lay_out(named_tensor *layout, int count, const char *const *names,
                          const pli_tensor *tensors) {
    for (int i = 0; i < count; i++) {
        if (!names[i]) return FAIL(PLI_ERROR_ARGUMENT, "the name of tensor %d is NULL", i);
        layout[i] = (named_tensor){.name = names[i], .tensor = &tensors[i]};
        TRY(tensor_bytes(names[i], &tensors[i], &layout[i].bytes));
    }
    qsort(layout, (size_t)count, sizeof *layout, compare_for_layout);
    return PLI_OK;
}

static pli_status describe(json_t *header, const named_tensor *item, int64_t begin, int64_t end) {
    if (json_object_get(header, item->name))
        return FAIL(PLI_ERROR_ARGUMENT, "the tensor name %s is already in use", item->name);
    json_t *shape = json_array();
    for (int axis = 0; axis < item->tensor->rank; axis++)
        if (json_array_append_new(shape, json_integer(item->tensor->shape[axis])) != 0) {
            json_decref(shape);
            return mem_fail(sizeof(json_t));
        }
    json_t *description =
        json_pack("{ss so s[II]}", "dtype", safetensors_dtype_name(item->tensor->dtype), "shape",
                  shape, "data_offsets", (json_int_t)begin, (json_int_t)end);
    if (!description) return mem_fail(sizeof(json_t));
    errno = 0;
    if (json_object_set_new(header, item->name, description) == 0) return PLI_OK;
    if (errno == ENOMEM) return mem_fail(strlen(item->name));
    return FAIL(PLI_ERROR_ARGUMENT, "the tensor name %s is not valid UTF-8", item->name);
}

static int append_json(const char *bytes, size_t length, void *out) {
    text_append(out, bytes, length);
    return 0;
}

static pli_status print_header(text_buffer *out, const named_tensor *layout, int count) {
    json_t *header = json_pack("{s{ss}}", SAFETENSORS_METADATA, "format", "pt");
    if (!header) return mem_fail(sizeof(json_t));
    pli_status status = PLI_OK;
    int64_t begin = 0, end;
    for (int i = 0; i < count && status == PLI_OK; i++, begin = end)
        status = __builtin_add_overflow(begin, layout[i].bytes, &end)
                     ? FAIL(PLI_ERROR_ARGUMENT, "the tensors are too large for one file")
                     : describe(header, &layout[i], begin, end);
    if (status == PLI_OK && json_dump_callback(header, append_json, out, JSON_COMPACT) != 0)
        out->failed = true;
    json_decref(header);
    TRY(status);
    text_printf(out, "%*s", (int)(-out->length % SAFETENSORS_LENGTH_BYTES), "");
    if (out->failed) return mem_fail(out->length);
    if (out->length > SAFETENSORS_LONGEST_HEADER)
        return FAIL(PLI_ERROR_ARGUMENT, "a header of %zu bytes is over the format's limit of %d",
                    out->length, SAFETENSORS_LONGEST_HEADER);
    return PLI_OK;
}

/* A strided tensor is halved until its parts fit `buffer`, so that saving never doubles memory. */
static void write_elements(FILE *stream, const pli_tensor *tensor, void *buffer) {
    int64_t element_bytes = (int64_t)pli_dtype_size(tensor->dtype);
    size_t bytes = (size_t)(pli_tensor_count(tensor) * element_bytes);
    if (bytes == 0 || ferror(stream)) return;
    if (!tensor->strides || tensor_is_plain(tensor)) {
        fwrite(tensor->data, 1, bytes, stream);
        return;
    }
    if (bytes <= GATHER_BYTES) {
        tensor_copy(buffer, tensor->dtype, tensor);
        fwrite(buffer, 1, bytes, stream);
        return;
    }
    int axis = 0;
    while (tensor->shape[axis] == 1) axis++;
    int64_t shape[PLI_MAX_RANK];
    memcpy(shape, tensor->shape, (size_t)tensor->rank * sizeof *shape);
    pli_tensor half = *tensor;
    half.shape = shape;
    shape[axis] /= 2;
    write_elements(stream, &half, buffer);
    half.data = (char *)tensor->data + shape[axis] * tensor->strides[axis] * element_bytes;
    shape[axis] = tensor->shape[axis] - shape[axis];
    write_elements(stream, &half, buffer);
}

static pli_status write_file(const char *path, const text_buffer *header,
                             const named_tensor *layout, int count, void *buffer) {
    file_draft draft;
    TRY(file_draft_open(&draft, path));
    uint64_t length = header->length;
    fwrite(&length, sizeof length, 1, draft.stream);
    fwrite(header->bytes, 1, header->length, draft.stream);
    for (int i = 0; i < count; i++) write_elements(draft.stream, layout[i].tensor, buffer);
    return file_draft_commit(&draft);
}

pli_status pli_tensor_file_write(const char *path, int count, const char *const *names,
                                 const pli_tensor *tensors) {
    if (count < 0) return FAIL(PLI_ERROR_ARGUMENT, "cannot write %d tensors", count);
    if (!path || (count > 0 && (!names || !tensors)))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_tensor_file_write: an argument is NULL");
    text_buffer header = {0};
    named_tensor *layout = mem_zeroed((size_t)count, sizeof *layout);
    void *buffer = mem_alloc(GATHER_BYTES);
    pli_status status =
        layout && buffer ? lay_out(layout, count, names, tensors) : PLI_ERROR_MEMORY;
    if (status == PLI_OK) status = print_header(&header, layout, count);
    if (status == PLI_OK) status = write_file(path, &header, layout, count, buffer);
    text_free(&header);
    mem_free(buffer);
    mem_free(layout);
    return status;
}
