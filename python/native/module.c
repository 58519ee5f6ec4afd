/* The module pliant._native. The whole C library is linked into it, and cffi finds the rest there.
 */
#include "native.h"

PyTypeObject *buffer_type, *program_type, *dispatcher_type, *reads_type;
static PyTypeObject *watched_type;

static PyObject *error_hook;

PyObject *raise_last_error(void) {
    PyObject *error = PyObject_CallNoArgs(error_hook);
    if (error) PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

void free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *set_hooks(PyObject *module, PyObject *args) {
    (void)module;
    if (!PyArg_ParseTuple(args, "OOO", &error_hook, &adapt_hook, &resolve_hook)) return NULL;
    Py_INCREF(error_hook);
    Py_INCREF(adapt_hook);
    Py_INCREF(resolve_hook);
    Py_RETURN_NONE;
}

static PyObject *set_tracing(PyObject *module, PyObject *flag) {
    (void)module;
    is_tracing = flag == Py_True;
    Py_RETURN_NONE;
}

static PyObject *adopt(PyObject *module, PyObject *address) {
    (void)module;
    pli_tensor *tensor = PyLong_AsVoidPtr(address);
    return PyErr_Occurred() ? NULL : adopt_tensor(tensor, false, NULL);
}

static PyMethodDef functions[] = {{"set_hooks", set_hooks, METH_VARARGS, NULL},
                                  {"set_tracing", set_tracing, METH_O, NULL},
                                  {"adopt", adopt, METH_O, NULL},
                                  {"fingerprint", fingerprint, METH_VARARGS, NULL},
                                  {"digest", digest, METH_O, NULL},
                                  {"page_faults", page_faults, METH_NOARGS, NULL},
                                  {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "pliant._native", .m_size = -1,
                                 .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type) {
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && PyModule_AddType(module, *type) == 0;
}

PyMODINIT_FUNC PyInit__native(void);

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_type(module, &buffer_spec, &buffer_type) &&
                    add_type(module, &program_spec, &program_type) &&
                    add_type(module, &reads_spec, &reads_type) &&
                    add_type(module, &memory_spec, &watched_type) &&
                    add_type(module, &dispatcher_spec, &dispatcher_type)))
        Py_CLEAR(module);
    return module;
}
