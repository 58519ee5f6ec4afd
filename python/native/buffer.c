/* Buffer: a result that owns its memory, or a view of an array. Exports DLPack and buffers. */
#include "native.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    PyObject ob_base;
    array_view view;
    pli_tensor owned;
    Py_ssize_t byte_strides[PLI_MAX_RANK];
} buffer;

_Static_assert(sizeof(Py_ssize_t) == sizeof(int64_t), "shapes are exported as they are");

/* ---- DLPack ---- */

/* Consumers free an export from any thread. */
typedef struct {
    union {
        dl_managed managed;
        dl_legacy legacy;
    };
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
    pli_tensor owned; /* or else: */
    PyObject *owner;
} export;

static void free_export(export *self) {
    pli_tensor_free(&self->owned);
    if (self->owner && Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(self->owner);
        PyGILState_Release(state);
    }
    free(self);
}

static void free_managed(dl_managed *self) { free_export(self->context); }

static void free_legacy(dl_legacy *self) { free_export(self->context); }

static void describe(const pli_tensor *tensor, int64_t *shape, int64_t *strides) {
    int64_t count = 1;
    for (int axis = tensor->rank - 1; axis >= 0; count *= shape[axis] ? shape[axis] : 1, axis--) {
        shape[axis] = tensor->shape[axis];
        strides[axis] = tensor->strides ? tensor->strides[axis] : count;
    }
}

static export *new_export(const pli_tensor *tensor, bool on_gpu, bool versioned, uint64_t flags) {
    export *self = malloc(sizeof *self);
    if (!self) return (export *)PyErr_NoMemory();
    self->owned = (pli_tensor){0};
    self->owner = NULL;
    describe(tensor, self->shape, self->strides);
    dl_tensor described = {.data = tensor->data,
                           .device_type = on_gpu ? DL_CUDA : DL_CPU,
                           .rank = tensor->rank,
                           .code = spellings[tensor->dtype].code,
                           .bits = (uint8_t)(8 * pli_dtype_size(tensor->dtype)),
                           .lanes = 1,
                           .shape = self->shape,
                           .strides = self->strides};
    if (versioned)
        self->managed = (dl_managed){DL_MAJOR, 0, self, free_managed, flags, described};
    else
        self->legacy = (dl_legacy){described, self, free_legacy};
    return self;
}

/* A consumer renames the capsule, and then owns the export. */
static void free_capsule(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor") || PyCapsule_IsValid(capsule, "dltensor_versioned"))
        free_export(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
}

static int device_of(PyObject *self) { return ((buffer *)self)->view.on_gpu ? DL_CUDA : DL_CPU; }

static PyObject *buffer_dlpack_device(PyObject *self, PyObject *unused) {
    (void)unused;
    return Py_BuildValue("ii", device_of(self), 0);
}

/* A result is complete when its call returns, so no stream need wait. */
static PyObject *buffer_dlpack(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"stream", "max_version", "dl_device", "copy", NULL};
    PyObject *stream = Py_None, *version = Py_None, *device = Py_None;
    int copy = 0, major = 0, minor, device_type = device_of(self), device_id;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|$OOOp", names, &stream, &version, &device,
                                     &copy) ||
        (version != Py_None && !PyArg_Parse(version, "(ii)", &major, &minor)) ||
        (device != Py_None && !PyArg_Parse(device, "(ii)", &device_type, &device_id)))
        return NULL;
    const array_view *view = &((buffer *)self)->view;
    bool versioned = major >= DL_MAJOR;
    if (copy || device_type != device_of(self) || (view->read_only && !versioned))
        return PyErr_Format(PyExc_BufferError,
                            "a Buffer is exported as it is: on its device, with no "
                            "copy, and if read-only with DLPack 1");
    export *made =
        new_export(&view->tensor, view->on_gpu, versioned, view->read_only ? DL_READ_ONLY : 0);
    if (!made) return NULL;
    made->owner = Py_NewRef(self);
    PyObject *capsule =
        PyCapsule_New(made, versioned ? "dltensor_versioned" : "dltensor", free_capsule);
    if (!capsule) free_export(made);
    return capsule;
}

/* ---- The buffer protocol ---- */

#define ASKS(flags, request) (((flags) & (request)) == (request))

static int buffer_export(PyObject *object, Py_buffer *out, int flags) {
    buffer *self = (buffer *)object;
    const pli_tensor *tensor = &self->view.tensor;
    Py_ssize_t item = (Py_ssize_t)pli_dtype_size(tensor->dtype);
    const char *format = spellings[tensor->dtype].format;
    for (int axis = 0; axis < tensor->rank; axis++)
        self->byte_strides[axis] = self->view.strides[axis] * item;
    *out = (Py_buffer){.buf = tensor->data,
                       .len = pli_tensor_count(tensor) * item,
                       .itemsize = item,
                       .readonly = self->view.read_only,
                       .ndim = tensor->rank,
                       .format = flags & PyBUF_FORMAT ? (char *)format : NULL,
                       .shape = (Py_ssize_t *)self->view.shape,
                       .strides = self->byte_strides};
    bool strided = ASKS(flags, PyBUF_STRIDES);
    bool dense = !strided || ASKS(flags, PyBUF_C_CONTIGUOUS) || ASKS(flags, PyBUF_ANY_CONTIGUOUS);
    char order = ASKS(flags, PyBUF_F_CONTIGUOUS) ? 'F' : dense ? 'C' : 0;
    const char *problem = self->view.on_gpu ? "the Buffer is on the GPU: use DLPack"
                          : flags & PyBUF_FORMAT && !format
                              ? "bf16 has no buffer format: use DLPack"
                          : flags & PyBUF_WRITABLE && out->readonly     ? "the Buffer is read-only"
                          : order && !PyBuffer_IsContiguous(out, order) ? "the Buffer is strided"
                                                                        : NULL;
    if (problem) {
        PyErr_SetString(PyExc_BufferError, problem);
        return -1;
    }
    if (!strided) out->strides = NULL;
    if (!(flags & PyBUF_ND)) out->shape = NULL, out->ndim = 1;
    out->obj = Py_NewRef(object);
    return 0;
}

/* ---- The type ---- */

PyObject *adopt_tensor(pli_tensor *tensor, bool on_gpu, const dl_exchange *exchange) {
    pli_tensor owned = *tensor;
    *tensor = (pli_tensor){0};
    export *made = exchange ? new_export(&owned, on_gpu, true, 0) : NULL;
    if (made) {
        void *object;
        made->owned = owned;
        return exchange->to_object(&made->managed, &object) == 0 ? object : NULL;
    }
    buffer *self = exchange ? NULL : (buffer *)PyType_GenericAlloc(buffer_type, 0);
    if (!self) {
        pli_tensor_free(&owned);
        return NULL;
    }
    self->owned = owned;
    self->view.on_gpu = on_gpu;
    describe(&owned, self->view.shape, self->view.strides);
    self->view.tensor =
        (pli_tensor){owned.data, owned.dtype, owned.rank, self->view.shape, self->view.strides};
    return (PyObject *)self;
}

static PyObject *buffer_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"array", "name", NULL};
    PyObject *array, *name;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OU", names, &array, &name)) return NULL;
    array = PyObject_CallFunctionObjArgs(resolve_hook, array, name, NULL);
    buffer *self = array ? (buffer *)PyType_GenericAlloc(type, 0) : NULL;
    if (self && !view_open(&self->view, array, name, (gpu_stream){0})) Py_CLEAR(self);
    Py_XDECREF(array);
    return (PyObject *)self;
}

static void buffer_free(PyObject *self) {
    view_close(&((buffer *)self)->view);
    pli_tensor_free(&((buffer *)self)->owned);
    free_instance(self);
}

static PyObject *tuple_of(int count, const int64_t *items) {
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(items[i]);
        if (!item || PyTuple_SetItem(tuple, i, item) < 0) Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *buffer_get(PyObject *self, void *name) {
    array_view *view = &((buffer *)self)->view;
    if (!strcmp(name, "dtype")) return PyUnicode_FromString(pli_dtype_name(view->tensor.dtype));
    if (!strcmp(name, "shape")) return tuple_of(view->tensor.rank, view->shape);
    if (!strcmp(name, "strides")) return tuple_of(view->tensor.rank, view->strides);
    if (!strcmp(name, "read_only")) return PyBool_FromLong(view->read_only);
    if (!strcmp(name, "on_gpu")) return PyBool_FromLong(view->on_gpu);
    if (view->on_gpu)
        return PyErr_Format(PyExc_TypeError,
                            "this takes arrays in the CPU's memory, and one is on the GPU");
    return PyLong_FromVoidPtr(&view->tensor);
}

#define FIELD(name) \
    { name, buffer_get, NULL, NULL, name }

static PyGetSetDef buffer_fields[] = {FIELD("dtype"),
                                      FIELD("shape"),
                                      FIELD("strides"),
                                      FIELD("read_only"),
                                      FIELD("on_gpu"),
                                      FIELD("tensor_address"),
                                      {0}};

static PyMethodDef buffer_methods[] = {
    {"__dlpack__", (PyCFunction)(void (*)(void))buffer_dlpack, METH_VARARGS | METH_KEYWORDS, NULL},
    {"__dlpack_device__", buffer_dlpack_device, METH_NOARGS, NULL},
    {0}};

PyType_Spec buffer_spec = {"pliant._native.Buffer", sizeof(buffer), 0, Py_TPFLAGS_DEFAULT,
                           (PyType_Slot[]){{Py_tp_new, buffer_new},
                                           {Py_tp_dealloc, buffer_free},
                                           {Py_tp_getset, buffer_fields},
                                           {Py_tp_methods, buffer_methods},
                                           {Py_bf_getbuffer, buffer_export},
                                           {0}}};
