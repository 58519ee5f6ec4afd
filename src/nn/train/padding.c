/* Padding tensors to a bucket, with the mask of what is real. */
#include "pliant_nn.h"

#include "base/error.h"
#include "base/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* One tensor, or records that are stacked along a new first axis. */
typedef struct {
    bool stacked;
    int count;
    const pli_tensor *records;
    int64_t rows;
    const int64_t *sizes; /* for the axes of a record */
} padding_job;

static pli_status check_record(const padding_job *job, int index) {
    char name[32] = "the tensor to pad";
    if (job->stacked) snprintf(name, sizeof name, "record %d", index);
    const pli_tensor *record = &job->records[index], *first = job->records;
    int64_t bytes;
    TRY(tensor_bytes(name, record, &bytes));
    if (record->dtype != first->dtype || record->rank != first->rank)
        return FAIL(PLI_ERROR_ARGUMENT, "%s is %s of rank %d, but record 0 is %s of rank %d", name,
                    pli_dtype_name(record->dtype), record->rank, pli_dtype_name(first->dtype),
                    first->rank);
    if (record->rank + job->stacked > PLI_MAX_RANK)
        return FAIL(PLI_ERROR_ARGUMENT, "records of rank %d cannot be stacked", record->rank);
    for (int axis = 0; axis < record->rank; axis++) {
        bool kept = job->sizes[axis] == PLI_KEEP_SIZE;
        int64_t size = record->shape[axis], room = kept ? first->shape[axis] : job->sizes[axis];
        if (kept ? size != room : size > room)
            return FAIL(PLI_ERROR_ARGUMENT, "%s: axis %d has size %" PRId64 ", %s %" PRId64, name,
                        axis, size, kept ? "but record 0 has" : "which does not fit", room);
    }
    return PLI_OK;
}

static pli_status allocate_filled(pli_tensor *tensor, pli_dtype dtype, int rank,
                                  const int64_t *shape, double fill) {
    scalar value = scalar_cast((scalar){.real = fill}, PLI_F64, dtype);
    if (!dtype_is_real(dtype) && (double)value.integer != fill)
        return FAIL(PLI_ERROR_ARGUMENT, "%s cannot be padded with %g", pli_dtype_name(dtype), fill);
    TRY(tensor_allocate(tensor, dtype, rank, shape));
    size_t done = pli_dtype_size(dtype), bytes = (size_t)pli_tensor_count(tensor) * done;
    if (bytes) scalar_store(tensor->data, dtype, 0, value);
    for (; done < bytes; done *= 2)
        memcpy((char *)tensor->data + done, tensor->data,
               done < bytes - done ? done : bytes - done);
    return PLI_OK;
}

static pli_tensor slice_at(const pli_tensor *tensor, int64_t index) {
    pli_tensor slice = {NULL, tensor->dtype, tensor->rank - 1, tensor->shape + 1,
                        tensor->strides ? tensor->strides + 1 : NULL};
    int64_t stride = tensor->strides ? tensor->strides[0] : pli_tensor_count(&slice);
    slice.data = (char *)tensor->data + index * stride * (int64_t)pli_dtype_size(tensor->dtype);
    return slice;
}

/* Copies `source` to the start of each axis of a row-major tensor that is no smaller. */
static void copy_to_corner(const pli_tensor *destination, const pli_tensor *source) {
    if (pli_tensor_count(source) == 0) return;
    bool contiguous = true;
    for (int axis = 1; axis < source->rank; axis++)
        contiguous &= source->shape[axis] == destination->shape[axis];
    if (contiguous) tensor_copy(destination->data, source->dtype, source);
    for (int64_t i = 0; !contiguous && i < source->shape[0]; i++) {
        pli_tensor to = slice_at(destination, i), from = slice_at(source, i);
        copy_to_corner(&to, &from);
    }
}

/* A record's part of the mask: a single true, broadcast over the axes that are padded. */
static pli_tensor real_part(const padding_job *job, const pli_tensor *record, int64_t *shape) {
    static const bool yes = true;
    static const int64_t no_strides[PLI_MAX_RANK];
    int rank = 0;
    for (int axis = 0; axis < record->rank; axis++)
        if (job->sizes[axis] != PLI_KEEP_SIZE) shape[rank++] = record->shape[axis];
    return (pli_tensor){(void *)&yes, PLI_BOOL, rank, shape, no_strides};
}

static pli_status make_padded(const padding_job *job, bool is_mask, double fill,
                              pli_tensor *result) {
    const pli_tensor *first = job->records;
    int64_t shape[PLI_MAX_RANK] = {job->rows};
    int rank = job->stacked;
    for (int axis = 0; axis < first->rank; axis++) {
        bool kept = job->sizes[axis] == PLI_KEEP_SIZE;
        if (!kept || !is_mask) shape[rank++] = kept ? first->shape[axis] : job->sizes[axis];
    }
    TRY(allocate_filled(result, is_mask ? PLI_BOOL : first->dtype, rank, shape, fill));
    for (int i = 0; i < job->count; i++) {
        pli_tensor to = job->stacked ? slice_at(result, i) : *result;
        pli_tensor from = is_mask ? real_part(job, &job->records[i], shape) : job->records[i];
        copy_to_corner(&to, &from);
    }
    return PLI_OK;
}

static pli_status pad(const padding_job *job, double fill, pli_tensor *padded, pli_tensor *mask) {
    if (!job->records || !job->sizes || !padded)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "padding needs a tensor, sizes, and a place for the result");
    for (int i = 0; i < job->count; i++) TRY(check_record(job, i));
    pli_tensor data, real; /* `padded` and `mask` may alias the inputs */
    TRY(make_padded(job, false, fill, &data));
    pli_status status = mask ? make_padded(job, true, 0, &real) : PLI_OK;
    if (status != PLI_OK) {
        pli_tensor_free(&data);
        return status;
    }
    *padded = data;
    if (mask) *mask = real;
    return PLI_OK;
}

pli_status pli_pad_tensor(const pli_tensor *x, const int64_t *sizes, double fill,
                          pli_tensor *padded, pli_tensor *mask) {
    return pad(&(padding_job){.count = 1, .records = x, .sizes = sizes}, fill, padded, mask);
}

pli_status pli_pad_records(int count, const pli_tensor *records, const int64_t *sizes, double fill,
                           pli_tensor *padded, pli_tensor *mask) {
    if (count < 1)
        return FAIL(PLI_ERROR_ARGUMENT, "cannot pad %d records: one is needed for the type", count);
    int64_t rows = !sizes || sizes[0] == PLI_KEEP_SIZE ? count : sizes[0];
    if (rows < count)
        return FAIL(PLI_ERROR_ARGUMENT, "%d records do not fit %" PRId64 " rows", count, rows);
    return pad(&(padding_job){true, count, records, rows, sizes ? sizes + 1 : NULL}, fill, padded,
               mask);
}
