/* Program: a call from Python objects to results, with the GIL released while it runs. */
#include "native.h"

#include "pliant_cuda.h"
#include "pliant_kv.h"

#include <stdlib.h>

/* pliant._binding.graph.Role has the same numbers. */
typedef enum { ROLE_ARRAY, ROLE_INT, ROLE_FLOAT, ROLE_UPDATED } role;

typedef struct {
    role role;
    PyObject *name; /* both are kept alive by the program's `parts` */
    const char *text;
    int row_major; /* it is refused in any other layout */
} parameter;

typedef struct {
    PyObject ob_base;
    PyObject *parts; /* the constructor's arguments */
    pli_program *code;
    Py_ssize_t arity, input_count, output_count, store_count;
    parameter *parameters;
    const char *is_number;    /* for each output */
    const char *stays_on_gpu; /* likewise; NULL if it takes no arrays there either */
    pli_store **stores;
    pli_store *loans; /* holds updated arguments; a concurrent call makes its own */
    int exclusive;    /* refuses an updated argument that overlaps another argument */
    PyObject *wrap;
    PyObject *allocate; /* makes a result on the GPU and its address, as in interop.py; or None */
    const dl_exchange *exchange;
} program;

typedef struct {
    array_view view;
    union {
        int64_t integer;
        double real;
    } number;
    char *plain; /* stands in for an updated argument that is strided */
} operand;

/* What one call works with. `cache` may be NULL. */
typedef struct {
    operand *operands;
    pli_tensor *inputs, *outputs;
    pli_kv_cache *cache;
    const pli_kv_call *rows;
    gpu_stream order;
    PyObject *allocate, *allocated; /* a list, with the results that it has made */
} call;

/* ---- Runners: one for each call in progress. The GIL guards the list. ---- */

enum { MAX_IDLE_RUNNERS = 8, FEW = 8 };

static pli_runner *idle_runners[MAX_IDLE_RUNNERS];
static int idle_count;

static pli_runner *take_runner(void) {
    return idle_count ? idle_runners[--idle_count] : pli_runner_new(NULL);
}

static void return_runner(pli_runner *runner) {
    if (runner && idle_count < MAX_IDLE_RUNNERS)
        idle_runners[idle_count++] = runner;
    else
        pli_runner_free(runner);
}

/* ---- Arguments ---- */

static bool read_number(operand *to, const parameter *wanted, PyObject *object) {
    bool is_int = wanted->role == ROLE_INT;
    if (is_int)
        to->number.integer = PyLong_AsLongLong(object);
    else
        to->number.real = PyFloat_AsDouble(object);
    to->view.tensor = (pli_tensor){.data = &to->number, .dtype = is_int ? PLI_I64 : PLI_F64};
    if (!PyErr_Occurred()) return true;
    bool too_large = PyErr_ExceptionMatches(PyExc_OverflowError);
    if (!too_large && !PyErr_ExceptionMatches(PyExc_TypeError)) return false;
    PyErr_Clear();
    PyErr_Format(too_large ? PyExc_OverflowError : PyExc_TypeError,
                 "%U: expected %s of 64 bits, got %R", wanted->name, is_int ? "an int" : "a float",
                 too_large ? object : (PyObject *)Py_TYPE(object));
    return false;
}

static bool is_array(role kind) { return kind == ROLE_ARRAY || kind == ROLE_UPDATED; }

static pli_status check_updatable(const program *self, const operand *operands, Py_ssize_t index) {
    const array_view *view = &operands[index].view;
    const char *name = self->parameters[index].text;
    if (view->read_only)
        return pli_fail(PLI_ERROR_ARGUMENT, "%s: is updated in place, but is read-only", name);
    for (int axis = 0; axis < view->tensor.rank && pli_tensor_count(&view->tensor); axis++)
        if (view->shape[axis] > 1 && view->strides[axis] == 0)
            return pli_fail(PLI_ERROR_ARGUMENT,
                            "%s: is updated in place, but its elements share memory", name);
    for (Py_ssize_t i = 0; self->exclusive && i < self->arity; i++)
        if (i != index && is_array(self->parameters[i].role) &&
            views_overlap(view, &operands[i].view))
            return pli_fail(PLI_ERROR_ARGUMENT,
                            "%s: is updated in place, but overlaps %s; pass a copy of that", name,
                            self->parameters[i].text);
    return PLI_OK;
}

static pli_status lend(pli_store *loans, const char *name, operand *from) {
    pli_tensor tensor = from->view.tensor;
    if (!view_is_plain(&from->view)) {
        if (from->view.on_gpu)
            return pli_fail(PLI_ERROR_ARGUMENT,
                            "%s: is updated in place on the GPU, so it must be contiguous", name);
        from->plain = malloc((size_t)pli_tensor_count(&tensor) * pli_dtype_size(tensor.dtype) + 1);
        if (!from->plain) return pli_fail(PLI_ERROR_MEMORY, "%s: no memory for a copy", name);
        view_transfer(&from->view, from->plain, false);
        tensor.data = from->plain;
        tensor.strides = NULL;
    }
    return pli_store_borrow(loans, name, &tensor);
}

/* ---- Results in the memory of the caller's library ---- */

static bool make_result(const call *c, int index, pli_tensor *result) {
    PyObject *shape = PyTuple_New(result->rank);
    for (int axis = 0; shape && axis < result->rank; axis++) {
        PyObject *size = PyLong_FromLongLong(result->shape[axis]);
        if (!size || PyTuple_SetItem(shape, axis, size) < 0) Py_CLEAR(shape);
    }
    const char *dtype = pli_dtype_name(result->dtype);
    PyObject *pair = shape ? PyObject_CallFunction(c->allocate, "Ns", shape, dtype) : NULL;
    PyObject *array, *address;
    bool made = pair && PyArg_ParseTuple(pair, "OO", &array, &address);
    if (made) result->data = PyLong_AsVoidPtr(address);
    made = made && !PyErr_Occurred() && PyList_SetItem(c->allocated, index, Py_NewRef(array)) == 0;
    Py_XDECREF(pair);
    return made;
}

/* An exception stays set, for the call to raise in place of this failure. */
static pli_status allocate_result(void *context, int index, pli_tensor *result) {
    PyGILState_STATE state = PyGILState_Ensure();
    bool made = make_result(context, index, result);
    PyGILState_Release(state);
    return made ? PLI_OK : pli_fail(PLI_ERROR_MEMORY, "no memory for result %d", index);
}

/* ---- The run itself, which holds no GIL ---- */

static pli_status run(const program *self, pli_runner *runner, pli_store *loans, const call *c) {
    operand *operands = c->operands;
    Py_ssize_t arity = self->arity;
    pli_status status = loans ? pli_runner_attach(runner, loans) : PLI_OK;
    for (Py_ssize_t i = 0; status == PLI_OK && i < self->store_count; i++)
        status = pli_runner_attach(runner, self->stores[i]);
    for (Py_ssize_t i = 0, count = 0; status == PLI_OK && i < arity; i++) {
        if (self->parameters[i].row_major && !view_is_row_major(&operands[i].view))
            status = pli_fail(PLI_ERROR_ARGUMENT,
                              "%s: is not row-major, which decides whether its reshape or ravel is "
                              "a view, and the function writes to one of the two; pass a "
                              "contiguous array, or reshape a copy",
                              self->parameters[i].text);
        else if (self->parameters[i].role != ROLE_UPDATED)
            c->inputs[count++] = operands[i].view.tensor;
        else if ((status = check_updatable(self, operands, i)) == PLI_OK)
            status = lend(loans, self->parameters[i].text, &operands[i]);
    }
    int inputs = (int)self->input_count, outputs = (int)self->output_count;
    if (status == PLI_OK && self->stays_on_gpu)
        status = pli_runner_set_cuda_options(
            runner, &(pli_cuda_options){sizeof(pli_cuda_options), c->order.stream, outputs,
                                        (const bool *)self->stays_on_gpu,
                                        c->allocated ? allocate_result : NULL, (void *)c});
    if (status == PLI_OK)
        status = c->cache ? pli_kv_cache_run(c->cache, c->rows, runner, self->code, inputs,
                                             c->inputs, outputs, c->outputs)
                          : pli_run(runner, self->code, inputs, c->inputs, outputs, c->outputs);
    for (Py_ssize_t i = 0; loans && i < arity; i++) {
        if (status == PLI_OK && operands[i].plain)
            view_transfer(&operands[i].view, operands[i].plain, true);
        free(operands[i].plain);
    }
    if (self->stays_on_gpu) pli_runner_set_cuda_options(runner, NULL);
    if (loans) pli_runner_detach(runner, loans);
    for (Py_ssize_t i = 0; i < self->store_count; i++) pli_runner_detach(runner, self->stores[i]);
    return status;
}

static pli_status run_released(program *self, const call *c) {
    bool lends = self->input_count < self->arity;
    pli_store *loans = lends && !self->loans ? pli_store_new() : self->loans;
    self->loans = NULL;
    pli_runner *runner = take_runner();
    pli_status status = !runner || (lends && !loans) ? pli_last_status() : PLI_OK;
    if (status == PLI_OK) {
        PyThreadState *thread = PyEval_SaveThread();
        status = run(self, runner, loans, c);
        PyEval_RestoreThread(thread);
    }
    return_runner(runner);
    pli_store_free(self->loans);
    self->loans = loans;
    return status;
}

/* ---- Results ---- */

static PyObject *number_of(const pli_tensor *tensor) {
    switch (tensor->rank ? PLI_NO_DTYPE : tensor->dtype) {
    case PLI_BOOL: return PyBool_FromLong(*(const char *)tensor->data);
    case PLI_U8: return PyLong_FromLong(*(const uint8_t *)tensor->data);
    case PLI_U16: return PyLong_FromLong(*(const uint16_t *)tensor->data);
    case PLI_U32: return PyLong_FromLong(*(const uint32_t *)tensor->data);
    case PLI_U64: return PyLong_FromUnsignedLongLong(*(const uint64_t *)tensor->data);
    case PLI_I8: return PyLong_FromLong(*(const int8_t *)tensor->data);
    case PLI_I16: return PyLong_FromLong(*(const int16_t *)tensor->data);
    case PLI_I32: return PyLong_FromLong(*(const int32_t *)tensor->data);
    case PLI_I64: return PyLong_FromLongLong(*(const int64_t *)tensor->data);
    case PLI_F32: return PyFloat_FromDouble(*(const float *)tensor->data);
    case PLI_F64: return PyFloat_FromDouble(*(const double *)tensor->data);
    default: return PyErr_Format(PyExc_TypeError, "this result is not a number");
    }
}

static PyObject *array_of(const program *self, const call *c, Py_ssize_t index) {
    bool on_gpu = self->stays_on_gpu && self->stays_on_gpu[index];
    if (on_gpu && c->allocated) return Py_NewRef(PyList_GetItem(c->allocated, index));
    PyObject *array = adopt_tensor(&c->outputs[index], on_gpu, self->exchange);
    if (!array || self->exchange || self->wrap == Py_None) return array;
    PyObject *wrapped = PyObject_CallFunctionObjArgs(self->wrap, array, NULL);
    Py_DECREF(array);
    return wrapped;
}

static PyObject *results_of(const program *self, const call *c) {
    pli_tensor *outputs = c->outputs;
    PyObject *results = PyTuple_New(self->output_count);
    for (Py_ssize_t i = 0; i < self->output_count; i++) {
        PyObject *result = !results             ? NULL
                           : self->is_number[i] ? number_of(&outputs[i])
                                                : array_of(self, c, i);
        pli_tensor_free(&outputs[i]);
        if (!result || PyTuple_SetItem(results, i, result) < 0) Py_CLEAR(results);
    }
    return results;
}

/* A dispatcher has separate routes for host and GPU arrays, so a routed GPU program refuses a call
 * that has no GPU array. */
static pli_status check_devices(const program *self, const operand *operands, bool is_routed) {
    for (Py_ssize_t i = 0; i < self->arity; i++)
        if (operands[i].view.on_gpu)
            return self->stays_on_gpu ? PLI_OK
                                      : pli_fail(PLI_ERROR_ARGUMENT, "%s: is on the GPU",
                                                 self->parameters[i].text);
    return self->stays_on_gpu && is_routed ? pli_fail(PLI_ERROR_ARGUMENT, "no array is on the GPU")
                                           : PLI_OK;
}

static PyObject *call_with(program *self, PyObject *const *arguments, const call *c,
                           bool *refused) {
    operand *operands = c->operands;
    Py_ssize_t opened = 0;
    for (; opened < self->arity; opened++) {
        const parameter *wanted = &self->parameters[opened];
        if (is_array(wanted->role)
                ? !view_open(&operands[opened].view, arguments[opened], wanted->name, c->order)
                : !read_number(&operands[opened], wanted, arguments[opened]))
            break;
    }
    PyObject *results = NULL;
    if (opened == self->arity) {
        pli_status status = check_devices(self, operands, refused);
        if (status == PLI_OK) status = run_released(self, c);
        if (status == PLI_OK)
            results = results_of(self, c);
        else if (refused && status == PLI_ERROR_ARGUMENT)
            *refused = true;
        else if (!PyErr_Occurred())
            raise_last_error();
    }
    while (opened--)
        if (is_array(self->parameters[opened].role)) view_close(&operands[opened].view);
    return results;
}

static PyObject *call_with_memory(program *self, PyObject *const *arguments, call c,
                                  bool *refused) {
    if (self->stays_on_gpu) c.order.library = self->exchange;
    if (c.order.library && c.order.library->current_stream(DL_CUDA, 0, &c.order.stream) != 0)
        return NULL;
    c.allocate = self->allocate;
    if (c.allocate != Py_None && !(c.allocated = PyList_New(self->output_count))) return NULL;
    for (Py_ssize_t i = 0; c.allocated && i < self->output_count; i++)
        PyList_SetItem(c.allocated, i, Py_NewRef(Py_None));
    size_t arity = (size_t)self->arity;
    bool is_small = arity <= FEW && self->output_count <= FEW;
    operand few_operands[FEW] = {0};
    pli_tensor few_tensors[2 * FEW];
    c.operands = is_small ? few_operands : PyMem_Calloc(arity, sizeof(operand));
    c.inputs = is_small ? few_tensors : PyMem_New(pli_tensor, arity + (size_t)self->output_count);
    c.outputs = c.inputs ? c.inputs + arity : NULL;
    PyObject *results =
        c.operands && c.inputs ? call_with(self, arguments, &c, refused) : PyErr_NoMemory();
    Py_XDECREF(c.allocated);
    if (!is_small) {
        PyMem_Free(c.operands);
        PyMem_Free(c.inputs);
    }
    return results;
}

PyObject *program_run(PyObject *object, PyObject *const *arguments, bool *refused) {
    return call_with_memory((program *)object, arguments, (call){0}, refused);
}

/* ---- The type ---- */

static PyObject *call_with_tuple(program *self, PyObject *args, call c) {
    Py_ssize_t arity = self->arity;
    if (PyTuple_Size(args) != arity)
        return PyErr_Format(PyExc_TypeError, "the program takes %zd arguments", arity);
    PyObject **arguments = PyMem_New(PyObject *, (size_t)arity);
    if (!arguments) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < arity; i++) arguments[i] = PyTuple_GetItem(args, i);
    PyObject *results = call_with_memory(self, arguments, c, NULL);
    PyMem_Free(arguments);
    return results;
}

static PyObject *program_call(PyObject *self, PyObject *args, PyObject *keywords) {
    if (keywords && PyDict_Size(keywords))
        return PyErr_Format(PyExc_TypeError, "a program takes its arguments by position");
    return call_with_tuple((program *)self, args, (call){0});
}

static PyObject *program_run_with_cache(PyObject *self, PyObject *args) {
    PyObject *cache, *rows, *arguments;
    if (!PyArg_ParseTuple(args, "OOO!", &cache, &rows, &PyTuple_Type, &arguments)) return NULL;
    call c = {.cache = PyLong_AsVoidPtr(cache), .rows = PyLong_AsVoidPtr(rows)};
    return PyErr_Occurred() ? NULL : call_with_tuple((program *)self, arguments, c);
}

static PyMethodDef program_methods[] = {
    {"run_with_cache", program_run_with_cache, METH_VARARGS, NULL}, {0}};

static bool read_parts(program *self) {
    PyObject *code, *parameters, *stores, *owners, *on_gpu;
    if (!PyArg_ParseTuple(self->parts, "OO!y#O!OpOOO", &code, &PyTuple_Type, &parameters,
                          &self->is_number, &self->output_count, &PyTuple_Type, &stores,
                          &self->wrap, &self->exclusive, &owners, &on_gpu, &self->allocate))
        return false;
    if (on_gpu != Py_None && !(self->stays_on_gpu = PyBytes_AsString(on_gpu))) return false;
    self->code = PyLong_AsVoidPtr(code);
    self->arity = PyTuple_Size(parameters);
    self->store_count = PyTuple_Size(stores);
    self->parameters = PyMem_New(parameter, (size_t)self->arity);
    self->stores = PyMem_New(pli_store *, (size_t)self->store_count);
    if (!self->parameters || !self->stores) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < self->store_count; i++)
        self->stores[i] = PyLong_AsVoidPtr(PyTuple_GetItem(stores, i));
    for (Py_ssize_t i = 0; i < self->arity && !PyErr_Occurred(); i++) {
        parameter *next = &self->parameters[i];
        if (!PyArg_ParseTuple(PyTuple_GetItem(parameters, i), "Uip", &next->name, &next->role,
                              &next->row_major))
            return false;
        next->text = PyUnicode_AsUTF8AndSize(next->name, NULL);
        self->input_count += next->role != ROLE_UPDATED;
    }
    if (PyErr_Occurred()) return false;
    self->exchange = PyType_Check(self->wrap) ? exchange_of(self->wrap) : NULL;
    return true;
}

static PyObject *program_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    program *self = (program *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->parts = Py_NewRef(args);
    if (!read_parts(self)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int program_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((program *)self)->parts);
    return 0;
}

static void program_free(PyObject *object) {
    program *self = (program *)object;
    PyObject_GC_UnTrack(object);
    pli_store_free(self->loans);
    PyMem_Free(self->parameters);
    PyMem_Free(self->stores);
    Py_XDECREF(self->parts);
    free_instance(object);
}

PyType_Spec program_spec = {"pliant._native.Program", sizeof(program), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                            (PyType_Slot[]){{Py_tp_new, program_new},
                                            {Py_tp_call, program_call},
                                            {Py_tp_methods, program_methods},
                                            {Py_tp_traverse, program_traverse},
                                            {Py_tp_dealloc, program_free},
                                            {0}}};
