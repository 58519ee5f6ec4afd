/* Reading any library's array where it lies, through DLPack or the buffer protocol. */
#include "native.h"

#include <string.h>

PyObject *adapt_hook, *resolve_hook;

const dtype_spelling spellings[PLI_U64 + 1] = {
    [PLI_BOOL] = {DL_BOOL, "?"}, [PLI_I32] = {DL_INT, "i"},      [PLI_I64] = {DL_INT, "l"},
    [PLI_F16] = {DL_FLOAT, "e"}, [PLI_BF16] = {DL_BFLOAT, NULL}, [PLI_F32] = {DL_FLOAT, "f"},
    [PLI_F64] = {DL_FLOAT, "d"}, [PLI_I8] = {DL_INT, "b"},       [PLI_I16] = {DL_INT, "h"},
    [PLI_U8] = {DL_UINT, "B"},   [PLI_U16] = {DL_UINT, "H"},     [PLI_U32] = {DL_UINT, "I"},
    [PLI_U64] = {DL_UINT, "L"},
};

static pli_dtype dtype_with(int code, Py_ssize_t bits) {
    for (pli_dtype dtype = PLI_BOOL; dtype <= PLI_U64; dtype++)
        if (spellings[dtype].code == code && (Py_ssize_t)pli_dtype_size(dtype) * 8 == bits)
            return dtype;
    return PLI_NO_DTYPE;
}

static pli_dtype dtype_of_format(const char *format, Py_ssize_t bytes) {
    if (format && *format && strchr("@=<", *format)) format++;
    if (!format || !format[0] || format[1]) return PLI_NO_DTYPE;
    if (strchr("bhilqn", *format)) return dtype_with(DL_INT, bytes * 8);
    if (strchr("BHILQN", *format)) return dtype_with(DL_UINT, bytes * 8);
    if (strchr("efd", *format)) return dtype_with(DL_FLOAT, bytes * 8);
    return *format == '?' ? PLI_BOOL : PLI_NO_DTYPE;
}

static bool read_dlpack(array_view *view, const dl_tensor *from) {
    pli_dtype dtype = from->lanes == 1 ? dtype_with(from->code, from->bits) : PLI_NO_DTYPE;
    view->on_gpu = from->device_type == DL_CUDA && from->device_id == 0;
    if (!dtype || from->rank < 0 || from->rank > PLI_MAX_RANK ||
        (from->device_type != DL_CPU && from->device_type != DL_PINNED_CPU && !view->on_gpu))
        return false;
    int64_t count = 1;
    for (int axis = from->rank - 1; axis >= 0; count *= from->shape[axis--]) {
        view->shape[axis] = from->shape[axis];
        view->strides[axis] = from->strides ? from->strides[axis] : count;
    }
    view->tensor = (pli_tensor){from->data ? (char *)from->data + from->byte_offset : NULL, dtype,
                                from->rank, view->shape, view->strides};
    return from->data || count == 0;
}

static bool read_managed(array_view *view, const dl_managed *from) {
    if (from->major != DL_MAJOR) return false;
    view->read_only = from->flags & (DL_READ_ONLY | DL_COPIED);
    return read_dlpack(view, &from->tensor);
}

/* The capsule is left unconsumed, so that it frees its tensor. */
static bool open_capsule(array_view *view, PyObject *capsule) {
    view->capsule = Py_NewRef(capsule);
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        return read_managed(view, PyCapsule_GetPointer(capsule, "dltensor_versioned"));
    const dl_legacy *legacy = PyCapsule_GetPointer(capsule, "dltensor");
    view->read_only = true; /* a legacy capsule has no flag for this */
    return legacy && read_dlpack(view, &legacy->tensor);
}

static bool open_buffer(array_view *view, PyObject *object) {
    Py_buffer *from = &view->exported;
    if (PyObject_GetBuffer(object, from, PyBUF_RECORDS_RO) < 0) return false;
    pli_dtype dtype = dtype_of_format(from->format, from->itemsize);
    if (!dtype || from->ndim > PLI_MAX_RANK) return false;
    int64_t count = 1;
    for (int axis = from->ndim - 1; axis >= 0; count *= from->shape[axis--]) {
        view->shape[axis] = from->shape[axis];
        view->strides[axis] = from->strides ? from->strides[axis] / from->itemsize : count;
        if (from->strides && from->shape[axis] > 1 && from->strides[axis] % from->itemsize)
            return false;
    }
    view->tensor = (pli_tensor){from->buf, dtype, from->ndim, view->shape, view->strides};
    view->read_only = from->readonly;
    return true;
}

const dl_exchange *exchange_of(PyObject *type) {
    static PyObject *latest_type;
    static const dl_exchange *latest;
    if (type == latest_type) return latest;
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const dl_exchange *found =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    if (!found || found->major != DL_MAJOR) return NULL;
    PyObject *earlier = latest_type;
    latest_type = Py_NewRef(type);
    latest = found;
    Py_XDECREF(earlier);
    return found;
}

/* The exchange API synchronises no streams, so on the GPU it serves only the reader's library. */
static bool open_directly(array_view *view, PyObject *object, gpu_stream reader) {
    if (PyObject_CheckBuffer(object)) return open_buffer(view, object);
    const dl_exchange *exchange = exchange_of((PyObject *)Py_TYPE(object));
    return exchange && exchange->from_object(object, &view->managed) == 0 &&
           read_managed(view, view->managed) && (!view->on_gpu || exchange == reader.library);
}

/* The hook returns a capsule or a buffer, and whether its f16 stands for bf16. */
static bool open_adapted(array_view *view, PyObject *object, PyObject *name, gpu_stream reader) {
    PyObject *source, *pair = PyObject_CallFunction(adapt_hook, "OOK", object, name,
                                                    (unsigned long long)(uintptr_t)reader.stream);
    int is_bf16;
    bool opened =
        pair && PyArg_ParseTuple(pair, "Op", &source, &is_bf16) &&
        (PyCapsule_CheckExact(source) ? open_capsule(view, source) : open_buffer(view, source));
    if (opened && is_bf16 && view->tensor.dtype == PLI_F16) view->tensor.dtype = PLI_BF16;
    if (!opened && !PyErr_Occurred())
        PyErr_Format(PyExc_TypeError,
                     "%U: expected an array on the CPU or the first GPU, of rank %d or less, and "
                     "of bool, int32, "
                     "int64, float16, bfloat16, float32 or float64",
                     name, PLI_MAX_RANK);
    Py_XDECREF(pair);
    return opened;
}

bool view_open(array_view *view, PyObject *object, PyObject *name, gpu_stream reader) {
    view->exported.obj = view->capsule = NULL;
    view->managed = NULL;
    view->on_gpu = false;
    if (open_directly(view, object, reader)) return true;
    view_close(view);
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception)) return false;
    PyErr_Clear();
    if (open_adapted(view, object, name, reader)) return true;
    view_close(view);
    return false;
}

void view_close(array_view *view) {
    if (view->exported.obj) PyBuffer_Release(&view->exported);
    if (view->managed && view->managed->deleter) view->managed->deleter(view->managed);
    view->managed = NULL;
    Py_CLEAR(view->capsule);
}

static bool has_plain_strides(const array_view *view) {
    int64_t count = 1;
    for (int axis = view->tensor.rank - 1; axis >= 0; count *= view->shape[axis--])
        if (view->shape[axis] != 1 && view->strides[axis] != count) return false;
    return true;
}

bool view_is_row_major(const array_view *view) {
    return has_plain_strides(view) || pli_tensor_count(&view->tensor) == 0;
}

bool view_is_plain(const array_view *view) {
    return has_plain_strides(view) &&
           (uintptr_t)view->tensor.data % pli_dtype_size(view->tensor.dtype) == 0;
}

extent extent_of(const array_view *view) {
    intptr_t item = (intptr_t)pli_dtype_size(view->tensor.dtype),
             data = (intptr_t)view->tensor.data;
    extent bounds = {data, data + item};
    for (int axis = 0; axis < view->tensor.rank; axis++) {
        if (view->shape[axis] == 0) return (extent){0};
        intptr_t reach = (view->shape[axis] - 1) * view->strides[axis] * item;
        *(reach < 0 ? &bounds.start : &bounds.end) += reach;
    }
    return bounds;
}

bool views_overlap(const array_view *a, const array_view *b) {
    extent first = extent_of(a), second = extent_of(b);
    return first.start < second.end && second.start < first.end;
}

static char *transfer_axis(const array_view *view, int axis, char *strided, char *plain,
                           bool into_view) {
    int64_t item = (int64_t)pli_dtype_size(view->tensor.dtype);
    bool is_row = axis == view->tensor.rank - 1 && view->strides[axis] == 1;
    if (is_row || axis == view->tensor.rank) {
        size_t bytes = (size_t)(is_row ? view->shape[axis] * item : item);
        memcpy(into_view ? strided : plain, into_view ? plain : strided, bytes);
        return plain + bytes;
    }
    for (int64_t i = 0; i < view->shape[axis]; i++)
        plain = transfer_axis(view, axis + 1, strided + i * view->strides[axis] * item, plain,
                              into_view);
    return plain;
}

void view_transfer(const array_view *view, char *plain, bool into_view) {
    if (pli_tensor_count(&view->tensor))
        transfer_axis(view, 0, view->tensor.data, plain, into_view);
}
