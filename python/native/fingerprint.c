/* Hashes of arrays. `fingerprint` changes when an array moves, changes its layout, or changes most
 * of its elements; it reads only a few, so a warm call can afford it. `digest` reads every byte. */
#include "native.h"

#include <string.h>
#include <xxhash.h>

enum { SAMPLES = 16 };

static const uint64_t golden_ratio = 0x9e3779b97f4a7c15; /* in 64 bits after the point */

static uint64_t mixed(uint64_t hash, uint64_t word) {
    hash = (hash ^ word) * golden_ratio;
    return hash ^ (hash >> 32);
}

/* The samples differ in each axis, so that neither a band of rows nor one of columns escapes. */
static uint64_t sample(const pli_tensor *tensor, uint64_t number) {
    int64_t item = (int64_t)pli_dtype_size(tensor->dtype), offset = 0;
    uint64_t fraction = number * golden_ratio, element = 0;
    for (int axis = 0; axis < tensor->rank; axis++, fraction *= golden_ratio)
        offset += (int64_t)((double)(fraction >> 40) * 0x1p-24 * (double)tensor->shape[axis]) *
                  tensor->strides[axis];
    memcpy(&element, (const char *)tensor->data + offset * item, (size_t)item);
    return element;
}

PyObject *fingerprint(PyObject *module, PyObject *args) {
    (void)module;
    PyObject *array, *name;
    array_view view;
    if (!PyArg_ParseTuple(args, "OU", &array, &name) ||
        !view_open(&view, array, name, (gpu_stream){0}))
        return NULL;
    const pli_tensor *tensor = &view.tensor;
    uint64_t hash = mixed((uintptr_t)tensor->data, (uint64_t)tensor->dtype << 56);
    for (int axis = 0; axis < tensor->rank; axis++)
        hash = mixed(mixed(hash, (uint64_t)view.shape[axis]), (uint64_t)view.strides[axis]);
    uint64_t count = view.on_gpu || pli_tensor_count(tensor) == 0 ? 0 : SAMPLES;
    for (uint64_t i = 0; i < count; i++) hash = mixed(hash, sample(tensor, i));
    view_close(&view);
    return PyLong_FromUnsignedLongLong(hash);
}

PyObject *digest(PyObject *module, PyObject *object) {
    (void)module;
    Py_buffer bytes;
    if (PyObject_GetBuffer(object, &bytes, PyBUF_SIMPLE) < 0) return NULL;
    uint64_t hash = XXH3_64bits(bytes.buf, (size_t)bytes.len);
    PyBuffer_Release(&bytes);
    return PyLong_FromUnsignedLongLong(hash);
}
