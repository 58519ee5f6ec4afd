/* NumPy's .npy files: a magic string, a version, a Python dict that describes the array, and then
 * its elements. The dict is only matched, never evaluated. */
#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"
#include "base/tensor.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define MAGIC "\x93NUMPY"
enum { MAGIC_BYTES = 6, ALIGNMENT = 64, LONGEST_HEADER = 1 << 20 };

static const char *const type_codes[] = {
    [PLI_BOOL] = "b1", [PLI_I32] = "i4", [PLI_I64] = "i8", [PLI_F16] = "f2",
    [PLI_F32] = "f4",  [PLI_F64] = "f8", [PLI_I8] = "i1",  [PLI_I16] = "i2",
    [PLI_U8] = "u1",   [PLI_U16] = "u2", [PLI_U32] = "u4", [PLI_U64] = "u8"};

typedef struct {
    const char *path;
    text_buffer bytes, header;
    size_t data_start;
    bool big_endian;
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
    pli_tensor array;
} npy_file;

static pli_status damaged(const npy_file *file, const char *how) {
    return FAIL(PLI_ERROR_FORMAT, "%s is damaged: %s", file->path, how);
}

static pli_status find_header(npy_file *file) {
    const unsigned char *bytes = (const unsigned char *)text_string(&file->bytes);
    if (strncmp(text_string(&file->bytes), MAGIC, MAGIC_BYTES) != 0)
        return FAIL(
            PLI_ERROR_FORMAT, "%s is not an npy file%s", file->path,
            strncmp(text_string(&file->bytes), "PK", 2) ? "" : ": it is an archive, such as npz");
    int version = bytes[MAGIC_BYTES];
    if (version > 3)
        return FAIL(PLI_ERROR_UNSUPPORTED, "%s has the newer npy version %d; Pliant reads up to 3",
                    file->path, version);
    size_t width = version == 1 ? 2 : 4, start = MAGIC_BYTES + 2 + width;
    uint32_t length = 0;
    if (start <= file->bytes.length) memcpy(&length, bytes + start - width, width);
    file->data_start = start + length;
    if (file->data_start > file->bytes.length) return damaged(file, "it ends in its header");
    if (length > LONGEST_HEADER) return damaged(file, "its header is over the limit of 1 MiB");
    text_append(&file->header, bytes + start, length);
    return file->header.failed ? mem_fail(length) : PLI_OK;
}

static const char *skip_spaces(const char *text) { return text + strspn(text, " \t\n"); }

/* The text after `key` and its colon in the header, or "" if the key is missing. */
static const char *value_of(const npy_file *file, const char *key) {
    const char *found = strstr(file->header.bytes, key);
    found = found ? strchr(found, ':') : NULL;
    return found ? skip_spaces(found + 1) : "";
}

static pli_status read_dtype(npy_file *file) {
    const char *text = value_of(file, "descr");
    if (!*text) return damaged(file, "its header has no descr");
    bool is_simple = strchr("'\"", text[0]) && text[1] && strchr("<>|=", text[1]);
    for (int dtype = 0; is_simple && dtype < COUNT_OF(type_codes); dtype++)
        if (type_codes[dtype] && strncmp(text + 2, type_codes[dtype], 2) == 0 && text[4] == text[0])
            file->array.dtype = (pli_dtype)dtype;
    file->big_endian = is_simple && text[1] == '>';
    if (file->array.dtype) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "%s has the dtype %.*s; Pliant reads bool, integers, float16, float32 and float64",
                file->path, (int)strspn(text, "'\"<>|=[0123456789bcfimuMOSUV"), text);
}

static pli_status read_shape(npy_file *file) {
    const char *text = value_of(file, "shape");
    if (*text != '(') return damaged(file, "its header has no shape");
    for (text = skip_spaces(text + 1); *text != ')'; text = skip_spaces(text + (*text == ','))) {
        if (file->array.rank == PLI_MAX_RANK)
            return FAIL(PLI_ERROR_UNSUPPORTED, "%s has more than %d axes", file->path,
                        PLI_MAX_RANK);
        char *end;
        errno = 0;
        int64_t size = file->shape[file->array.rank++] = strtoll(text, &end, 10);
        if (end == text || size < 0 || errno)
            return damaged(file, "its shape is not a list of sizes");
        text = skip_spaces(end + (*end == 'L'));
    }
    file->array.shape = file->shape;
    return PLI_OK;
}

static void swap_bytes(char *data, int64_t bytes, int64_t item) {
    for (char *start = data; start < data + bytes; start += item)
        for (char *a = start, *b = start + item - 1; a < b; a++, b--) {
            char kept = *a;
            *a = *b;
            *b = kept;
        }
}

static pli_status read_array(npy_file *file, pli_tensor *tensor) {
    pli_tensor *array = &file->array;
    int64_t bytes;
    TRY(file_read(file->path, &file->bytes));
    TRY(find_header(file));
    TRY(read_dtype(file));
    TRY(read_shape(file));
    if (shape_bytes(file->path, array->dtype, array->rank, array->shape, &bytes) != PLI_OK ||
        (size_t)bytes != file->bytes.length - file->data_start)
        return damaged(file, "its length is not that of its shape");
    const char *order = value_of(file, "fortran_order");
    bool column_major = strncmp(order, "True", 4) == 0;
    if (!column_major && strncmp(order, "False", 5) != 0)
        return damaged(file, "its header has no fortran_order");
    for (int axis = 0; column_major && bytes && axis < array->rank; axis++) {
        file->strides[axis] = axis ? file->strides[axis - 1] * file->shape[axis - 1] : 1;
        array->strides = file->strides;
    }
    array->data = file->bytes.bytes + file->data_start;
    if (file->big_endian) swap_bytes(array->data, bytes, (int64_t)pli_dtype_size(array->dtype));
    TRY(tensor_allocate(tensor, array->dtype, array->rank, array->shape));
    tensor_copy(tensor->data, array->dtype, array);
    return PLI_OK;
}

pli_status pli_npy_read(const char *path, pli_tensor *tensor) {
    if (!path || !tensor) return FAIL(PLI_ERROR_ARGUMENT, "pli_npy_read: an argument is NULL");
    npy_file file = {.path = path};
    *tensor = (pli_tensor){0};
    pli_status status = read_array(&file, tensor);
    text_free(&file.bytes);
    text_free(&file.header);
    return status;
}

/* With no `width`, the header is as short as it can be. */
static void write_header(FILE *stream, const pli_tensor *array, int width) {
    char text[128 + PLI_MAX_RANK * 24];
    int length = sprintf(text, "{'descr': '%c%s', 'fortran_order': False, 'shape': (",
                         pli_dtype_size(array->dtype) == 1 ? '|' : '<', type_codes[array->dtype]);
    for (int axis = 0; axis < array->rank; axis++)
        length += sprintf(text + length, "%" PRId64 ",", array->shape[axis]);
    length += sprintf(text + length, ")}");
    enum { BEFORE = MAGIC_BYTES + 4 };
    int padded = (width ? width : (BEFORE + length + ALIGNMENT) / ALIGNMENT * ALIGNMENT) - BEFORE;
    fprintf(stream, "%s%c%c%c%c%-*s\n", MAGIC, 1, 0, padded % 256, padded / 256, padded - 1, text);
}

pli_status pli_npy_write(const char *path, const pli_tensor *tensor) {
    int64_t bytes;
    if (!path || !tensor) return FAIL(PLI_ERROR_ARGUMENT, "pli_npy_write: an argument is NULL");
    TRY(tensor_bytes(path, tensor, &bytes));
    pli_tensor plain;
    TRY(tensor_allocate(&plain, tensor->dtype == PLI_BF16 ? PLI_F32 : tensor->dtype, tensor->rank,
                        tensor->shape));
    tensor_copy(plain.data, plain.dtype, tensor);
    file_draft file;
    pli_status status = file_draft_open(&file, path);
    if (status == PLI_OK) {
        write_header(file.stream, &plain, 0);
        fwrite(plain.data, pli_dtype_size(plain.dtype), (size_t)pli_tensor_count(&plain),
               file.stream);
        status = file_draft_commit(&file);
    }
    pli_tensor_free(&plain);
    return status;
}

/* The header has room for any number of rows, and is written again once that is known. */
struct pli_npy_writer {
    file_draft file;
    int64_t shape[2];
};

static pli_status rewrite_header(pli_npy_writer *writer) {
    if (fseek(writer->file.stream, 0, SEEK_SET) != 0) return file_fail("write", writer->file.path);
    pli_tensor matrix = {.dtype = PLI_F32, .rank = 2, .shape = writer->shape};
    write_header(writer->file.stream, &matrix, 2 * ALIGNMENT);
    return PLI_OK;
}

static pli_status open_writer(pli_npy_writer *writer, const char *path, int64_t columns) {
    if (!path || columns < 0)
        return FAIL(PLI_ERROR_ARGUMENT, "pli_npy_writer_open: no path, or negative columns");
    writer->shape[1] = columns;
    TRY(file_draft_open(&writer->file, path));
    if (ftell(writer->file.stream) == 0) return rewrite_header(writer);
    return FAIL(PLI_ERROR_IO, "cannot write %s: an npy file cannot be streamed to a pipe", path);
}

pli_npy_writer *pli_npy_writer_open(const char *path, int64_t columns) {
    pli_npy_writer *writer = mem_zeroed(1, sizeof *writer);
    if (!writer || open_writer(writer, path, columns) == PLI_OK) return writer;
    pli_npy_writer_free(writer);
    return NULL;
}

static pli_status check_open(const pli_npy_writer *writer) {
    if (writer && writer->file.stream) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the npy writer is NULL, or has been committed");
}

pli_status pli_npy_writer_add(pli_npy_writer *writer, const float *row) {
    TRY(check_open(writer));
    if (!row) return FAIL(PLI_ERROR_ARGUMENT, "pli_npy_writer_add: the row is NULL");
    fwrite(row, sizeof *row, (size_t)writer->shape[1], writer->file.stream);
    writer->shape[0]++;
    return ferror(writer->file.stream) ? file_fail("write", writer->file.path) : PLI_OK;
}

pli_status pli_npy_writer_commit(pli_npy_writer *writer) {
    TRY(check_open(writer));
    TRY(rewrite_header(writer));
    return file_draft_commit(&writer->file);
}

void pli_npy_writer_free(pli_npy_writer *writer) {
    if (writer) file_draft_abandon(&writer->file);
    mem_free(writer);
}
