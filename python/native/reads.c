/* Reads: replays the tape of what a traced function read from outside. Each operation puts one
 * object in its cell, and checks that the trace still holds for it. pliant._tracing.reads writes
 * the tape. */
#include "native.h"

#include <math.h>

/* pliant._tracing.reads.Op and Check have the same numbers. */
typedef enum { OP_GIVEN, OP_CONSTANT, OP_ITEM, OP_ATTRIBUTE, OP_CALL } opcode;
typedef enum {
    CHECK_NONE,
    CHECK_SAME,
    CHECK_EQUAL,
    CHECK_TYPE,
    CHECK_ALIAS,
    CHECK_ITEMS
} check_kind;

typedef struct {
    opcode op;
    check_kind check;
    Py_ssize_t source;
    PyObject *key, *operands, *expected; /* kept alive by `parts` */
} operation;

typedef struct {
    PyObject ob_base;
    PyObject *parts;   /* the constructor's arguments */
    PyObject *missing; /* stands for what is unbound, and in CHECK_ITEMS for anything */
    Py_ssize_t count;
    operation *operations;
} reads;

bool same_value(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b)) return false;
    if (!PyFloat_Check(a)) return PyObject_RichCompareBool(a, b, Py_EQ) == 1;
    double x = PyFloat_AsDouble(a), y = PyFloat_AsDouble(b);
    return (x == y || (isnan(x) && isnan(y))) && !signbit(x) == !signbit(y);
}

/* ---- One operation ---- */

static PyObject *run_call(const operation *s, PyObject *const *cells) {
    PyObject *args = PyTuple_New(PyTuple_Size(s->operands));
    for (Py_ssize_t i = 0; args && i < PyTuple_Size(args); i++)
        PyTuple_SetItem(args, i,
                        Py_NewRef(cells[PyLong_AsSsize_t(PyTuple_GetItem(s->operands, i))]));
    PyObject *result = args ? PyObject_CallObject(s->key, args) : NULL;
    Py_XDECREF(args);
    return result;
}

/* Bypasses a subclass's __getitem__, which might add the item. */
static PyObject *item_of(PyObject *holder, PyObject *key, PyObject *missing) {
    if (PyDict_Check(holder)) {
        PyObject *item = PyDict_GetItemWithError(holder, key);
        return item || PyErr_Occurred() ? Py_XNewRef(item) : Py_NewRef(missing);
    }
    Py_ssize_t index = PyLong_AsSsize_t(key);
    if (PyTuple_Check(holder))
        return Py_XNewRef(
            PyTuple_GetItem(holder, index < 0 ? index + PyTuple_Size(holder) : index));
    return Py_XNewRef(PyList_GetItem(holder, index < 0 ? index + PyList_Size(holder) : index));
}

static PyObject *attribute_of(PyObject *holder, PyObject *name, PyObject *missing) {
    PyObject *found = PyObject_GetAttr(holder, name);
    if (found || !(PyErr_ExceptionMatches(PyExc_AttributeError) ||
                   PyErr_ExceptionMatches(PyExc_ValueError))) /* a closure's empty cell */
        return found;
    PyErr_Clear();
    return Py_NewRef(missing);
}

static PyObject *run_operation(const reads *self, const operation *s, PyObject *const *cells) {
    switch (s->op) {
    case OP_ITEM: return item_of(cells[s->source], s->key, self->missing);
    case OP_ATTRIBUTE: return attribute_of(cells[s->source], s->key, self->missing);
    case OP_CALL: return run_call(s, cells);
    default: return Py_NewRef(s->key);
    }
}

static bool item_fits(const reads *self, PyObject *expected, Py_ssize_t index, PyObject *item) {
    PyObject *wanted = PyTuple_GetItem(expected, index);
    return wanted && item && (wanted == self->missing || same_value(item, wanted));
}

/* `expected` has the container's type and then its items: of a dict, keys and values in turn. */
static bool items_fit(const reads *self, PyObject *expected, PyObject *object) {
    if ((PyObject *)Py_TYPE(object) != PyTuple_GetItem(expected, 0)) return false;
    Py_ssize_t count = PyTuple_Size(expected) - 1;
    if (PyDict_Check(object)) {
        PyObject *key, *item;
        if (2 * PyDict_Size(object) != count) return false;
        for (Py_ssize_t i = 1, position = 0; PyDict_Next(object, &position, &key, &item); i += 2)
            if (!item_fits(self, expected, i + 1, item) || !item_fits(self, expected, i, key))
                return false;
        return true;
    }
    bool is_list = PyList_Check(object);
    if ((is_list ? PyList_Size(object) : PyTuple_Size(object)) != count) return false;
    for (Py_ssize_t i = 0; i < count; i++)
        if (!item_fits(self, expected, i + 1,
                       is_list ? PyList_GetItem(object, i) : PyTuple_GetItem(object, i)))
            return false;
    return true;
}

static bool passes(const reads *self, const operation *s, PyObject *object,
                   PyObject *const *cells) {
    switch (s->check) {
    case CHECK_SAME: return object == s->expected;
    case CHECK_EQUAL: return same_value(object, s->expected);
    case CHECK_TYPE: return (PyObject *)Py_TYPE(object) == s->expected;
    case CHECK_ALIAS: return object == cells[PyLong_AsSsize_t(s->expected)];
    case CHECK_ITEMS: return items_fit(self, s->expected, object);
    default: return true;
    }
}

/* ---- The whole tape ---- */

Py_ssize_t reads_count(PyObject *object) { return ((reads *)object)->count; }

Py_ssize_t reads_replay(PyObject *object, PyObject **cells) {
    const reads *self = (reads *)object;
    for (Py_ssize_t i = 0; i < self->count; i++) {
        const operation *s = &self->operations[i];
        if (!cells[i]) cells[i] = run_operation(self, s, cells);
        if (cells[i] && passes(self, s, cells[i], cells)) continue;
        /* Tracing again raises the error anew, if the function still meets it. */
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
        return i;
    }
    return self->count;
}

/* Takes a dict of the given cells. Returns a list of the cells up to the first that fails. */
static PyObject *replay_method(PyObject *self, PyObject *given) {
    Py_ssize_t count = reads_count(self), position = 0;
    PyObject **cells = PyMem_Calloc((size_t)count + 1, sizeof(PyObject *)), *index, *cell;
    if (!cells) return PyErr_NoMemory();
    while (PyDict_Next(given, &position, &index, &cell))
        cells[PyLong_AsSsize_t(index)] = Py_NewRef(cell);
    Py_ssize_t passed = reads_replay(self, cells);
    PyObject *list = PyErr_Occurred() ? NULL : PyList_New(passed);
    for (Py_ssize_t i = 0; i < count; i++)
        if (list && i < passed)
            PyList_SetItem(list, i, cells[i]);
        else
            Py_XDECREF(cells[i]);
    PyMem_Free(cells);
    return list;
}

/* ---- The type ---- */

static bool read_parts(reads *self) {
    PyObject *operations;
    if (!PyArg_ParseTuple(self->parts, "O!O", &PyTuple_Type, &operations, &self->missing))
        return false;
    self->count = PyTuple_Size(operations);
    self->operations = PyMem_New(operation, (size_t)self->count);
    if (!self->operations) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->count; i++) {
        operation *s = &self->operations[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(operations, i), "iO!OiO", &s->op, &PyTuple_Type,
                              &s->operands, &s->key, &s->check, &s->expected))
            return false;
        s->source =
            PyTuple_Size(s->operands) ? PyLong_AsSsize_t(PyTuple_GetItem(s->operands, 0)) : 0;
    }
    return true;
}

static PyObject *reads_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    reads *self = (reads *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->parts = Py_NewRef(args);
    if (!read_parts(self)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int reads_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((reads *)self)->parts);
    return 0;
}

static void reads_free(PyObject *self) {
    PyObject_GC_UnTrack(self);
    PyMem_Free(((reads *)self)->operations);
    Py_XDECREF(((reads *)self)->parts);
    free_instance(self);
}

static PyMethodDef reads_methods[] = {{"replay", replay_method, METH_O, NULL}, {0}};

PyType_Spec reads_spec = {"pliant._native.Reads", sizeof(reads), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
                          (PyType_Slot[]){{Py_tp_new, reads_new},
                                          {Py_tp_methods, reads_methods},
                                          {Py_tp_traverse, reads_traverse},
                                          {Py_tp_dealloc, reads_free},
                                          {0}}};
