/* The extension module: all that a warm call touches. A function that fails sets an exception. */
#ifndef PLIANT_PYTHON_NATIVE_H
#define PLIANT_PYTHON_NATIVE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dlpack.h"
#include "pliant.h"

/* ---- module.c ---- */

extern PyTypeObject *buffer_type, *program_type, *dispatcher_type, *reads_type;

/* Raises the thread's latest Pliant error. Returns NULL. */
PyObject *raise_last_error(void);

/* Frees an instance of one of the types above. */
void free_instance(PyObject *self);

/* ---- view.c: other libraries' arrays ---- */

typedef struct {
    pli_tensor tensor; /* points into this struct, which must not move */
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
    bool read_only, on_gpu;
    /* What keeps the memory alive. */
    Py_buffer exported;
    dl_managed *managed;
    PyObject *capsule;
} array_view;

extern PyObject *adapt_hook, *resolve_hook; /* see pliant._binding.interop */

/* A CUDA stream, and the library whose current one it is, or NULL for the legacy default stream. */
typedef struct {
    const dl_exchange *library;
    void *stream;
} gpu_stream;

/* An array on the GPU is ready for work that follows in that stream. Errors begin with `name`. A
 * view that failed to open needs no closing. */
bool view_open(array_view *view, PyObject *object, PyObject *name, gpu_stream reader);
void view_close(array_view *view);

typedef struct {
    intptr_t start, end;
} extent;

extent extent_of(const array_view *view); /* of its bytes */
bool view_is_row_major(const array_view *view);
bool view_is_plain(const array_view *view); /* row-major and aligned */
bool views_overlap(const array_view *a, const array_view *b);
void view_transfer(const array_view *view, char *plain, bool into_view);

/* Returns the type's DLPack exchange API, or NULL with no exception if it has none. */
const dl_exchange *exchange_of(PyObject *type);

typedef struct {
    uint8_t code;       /* DLPack's */
    const char *format; /* the buffer protocol's, or NULL */
} dtype_spelling;

extern const dtype_spelling spellings[PLI_U64 + 1];

/* ---- fingerprint.c ---- */

PyObject *fingerprint(PyObject *module, PyObject *args);
PyObject *digest(PyObject *module, PyObject *object);

/* ---- memory.c ---- */

extern PyType_Spec memory_spec;

PyObject *page_faults(PyObject *module, PyObject *unused);

/* ---- buffer.c ---- */

extern PyType_Spec buffer_spec;

/* Takes over a tensor that Pliant returned, even on failure. It becomes an object of the library
 * that has `exchange`, or else a Buffer. */
PyObject *adopt_tensor(pli_tensor *tensor, bool on_gpu, const dl_exchange *exchange);

/* ---- program.c ---- */

extern PyType_Spec program_spec;

/* Returns a tuple of results. With `refused`, a refusal sets that flag and not an exception. */
PyObject *program_run(PyObject *object, PyObject *const *arguments, bool *refused);

/* ---- reads.c ---- */

extern PyType_Spec reads_spec;

/* Whether two objects are equal and of one type. 0.0 differs from -0.0, and NaN equals NaN. */
bool same_value(PyObject *a, PyObject *b);

Py_ssize_t reads_count(PyObject *object);

/* Fills the cells that are NULL, and returns how many operations passed. The caller frees all
 * cells. */
Py_ssize_t reads_replay(PyObject *object, PyObject **cells);

/* ---- dispatcher.c ---- */

extern PyType_Spec dispatcher_spec;
extern _Thread_local bool is_tracing;

#endif
