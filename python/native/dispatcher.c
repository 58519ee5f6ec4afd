/* Dispatcher: the warm path of a jitted function. It matches the arguments against each route's
 * pattern, and lets that route's program check dtypes, sizes and guards, since a refusal changes
 * nothing. When no route takes the call, it goes to the subclass's `_miss`.
 *
 * pliant._tree builds patterns and templates, which are tuples that begin with a kind. */
#include "native.h"

#include <math.h>

_Thread_local bool is_tracing;

typedef enum {
    NODE_LEAF,     /* a type and the index of an argument; in a template, the index of a result */
    NODE_STATIC,   /* a value */
    NODE_SEQUENCE, /* a type and children */
    NODE_DICT,     /* a type, children and keys */
    NODE_OBJECT,   /* a type, children and the names of attributes */
    NODE_ARGUMENT, /* in a template: the index of an argument */
    NODE_CALL,     /* in a template: a function, and children to call it with */
} node_kind;

enum {
    ROUTE_ARGS,
    ROUTE_KEYWORDS,
    ROUTE_PRESET,
    ROUTE_PROGRAM,
    ROUTE_TEMPLATE,
    ROUTE_ADMIT,
    ROUTE_AFTER,
    ROUTE_BINDINGS
};
enum { FEW = 16 };

typedef struct {
    PyObject ob_base;
    PyObject *routes; /* a list, with the latest one used in front */
    long long hits;
} dispatcher;

#define ITEM PyTuple_GetItem
#define INDEX(node, i) PyLong_AsSsize_t(ITEM(node, i))

/* ---- Arguments ---- */

static bool same_static(PyObject *a, PyObject *b) {
    if (a == b) return true;
    if (Py_TYPE(a) != Py_TYPE(b) || PyObject_RichCompareBool(a, b, Py_EQ) != 1) return false;
    return !PyFloat_Check(a) || !signbit(PyFloat_AsDouble(a)) == !signbit(PyFloat_AsDouble(b));
}

static bool match(PyObject *node, PyObject *object, PyObject **arguments);

static bool match_children(PyObject *node, node_kind kind, PyObject *object, PyObject **arguments) {
    PyObject *children = ITEM(node, 2), *key, *child;
    Py_ssize_t count = PyTuple_Size(children), position = 0;
    if (kind != NODE_OBJECT && PyObject_Size(object) != count) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (kind == NODE_DICT) { /* in order, which a function can see */
            if (!PyDict_Next(object, &position, &key, &child)) return false;
            Py_INCREF(child);
            if (!same_static(key, ITEM(ITEM(node, 3), i))) Py_CLEAR(child);
        } else {
            child = kind == NODE_SEQUENCE ? PySequence_GetItem(object, i)
                                          : PyObject_GetAttr(object, ITEM(ITEM(node, 3), i));
        }
        if (!child && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
        bool matches = child && match(ITEM(children, i), child, arguments);
        Py_XDECREF(child);
        if (!matches) return false;
    }
    return true;
}

static bool match(PyObject *node, PyObject *object, PyObject **arguments) {
    node_kind kind = (node_kind)INDEX(node, 0);
    if (kind == NODE_STATIC) return same_static(ITEM(node, 1), object);
    if ((PyObject *)Py_TYPE(object) != ITEM(node, 1)) return false;
    if (kind == NODE_DICT && !PyDict_CheckExact(object)) { /* it may keep an order of its own */
        PyObject *copy = PyDict_New();
        bool matches =
            copy && PyDict_Update(copy, object) == 0 && match_children(node, kind, copy, arguments);
        Py_XDECREF(copy);
        return matches;
    }
    if (kind != NODE_LEAF) return match_children(node, kind, object, arguments);
    arguments[INDEX(node, 2)] = Py_NewRef(object);
    return true;
}

static bool match_call(PyObject *route, PyObject *args, PyObject *keywords, PyObject **arguments) {
    PyObject *named = ITEM(route, ROUTE_KEYWORDS);
    return match(ITEM(route, ROUTE_ARGS), args, arguments) &&
           (keywords ? match(named, keywords, arguments) : PyTuple_Size(ITEM(named, 2)) == 0);
}

/* Whether the variables that the function reads are bound as they were: see pliant._bindings. */
static bool bindings_hold(PyObject *bindings) {
    static PyObject *contents;
    if (!contents) contents = PyUnicode_InternFromString("cell_contents");
    for (Py_ssize_t i = 0; contents && i < PyTuple_Size(bindings); i++) {
        PyObject *binding = ITEM(bindings, i), *place = ITEM(binding, 0), *then = ITEM(binding, 2);
        PyObject *now = PyDict_Check(place) ? Py_XNewRef(PyDict_GetItem(place, ITEM(binding, 1)))
                                            : PyObject_GetAttr(place, contents);
        bool by_value =
            PyLong_CheckExact(then) || PyFloat_CheckExact(then) || PyUnicode_CheckExact(then);
        bool holds = now == then || (now && by_value && same_static(now, then));
        if (!now) PyErr_Clear();
        Py_XDECREF(now);
        if (!holds) return false;
    }
    return contents;
}

/* ---- Results ---- */

static PyObject *build(PyObject *node, PyObject *results, PyObject *const *arguments) {
    node_kind kind = (node_kind)INDEX(node, 0);
    if (kind == NODE_LEAF) return Py_NewRef(ITEM(results, INDEX(node, 1)));
    if (kind == NODE_ARGUMENT) return Py_NewRef(arguments[INDEX(node, 1)]);
    if (kind == NODE_STATIC) return Py_NewRef(ITEM(node, 1));
    PyObject *children = ITEM(node, 2), *items = PyTuple_New(PyTuple_Size(children));
    for (Py_ssize_t i = 0; items && i < PyTuple_Size(children); i++) {
        PyObject *item = build(ITEM(children, i), results, arguments);
        if (!item || PyTuple_SetItem(items, i, item) < 0) Py_CLEAR(items);
    }
    if (!items || ITEM(node, 1) == (PyObject *)&PyTuple_Type) return items;
    PyObject *built = PyObject_CallFunctionObjArgs(ITEM(node, 1), items, NULL);
    Py_DECREF(items);
    return built;
}

/* ---- A call ---- */

/* A hook is None, or a function and the indices of the arguments that it takes in one tuple.
 * Returns whether its result is true; -1 on error. */
static int call_hook(PyObject *hook, PyObject *const *arguments) {
    if (hook == Py_None) return 1;
    PyObject *indices = ITEM(hook, 1), *chosen = PyTuple_New(PyTuple_Size(indices));
    if (!chosen) return -1;
    for (Py_ssize_t i = 0; i < PyTuple_Size(indices); i++)
        PyTuple_SetItem(chosen, i, Py_NewRef(arguments[INDEX(indices, i)]));
    PyObject *result = PyObject_CallFunctionObjArgs(ITEM(hook, 0), chosen, NULL);
    int truth = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    Py_DECREF(chosen);
    return truth;
}

/* A program that needs a cache comes wrapped in a Python function. */
static PyObject *run_unless_refused(PyObject *program, PyObject **arguments, Py_ssize_t arity) {
    bool refused;
    if (PyObject_TypeCheck(program, program_type)) return program_run(program, arguments, &refused);
    PyObject *args = PyTuple_New(arity);
    for (Py_ssize_t i = 0; args && i < arity; i++)
        PyTuple_SetItem(args, i, Py_NewRef(arguments[i]));
    PyObject *results = args ? PyObject_CallObject(program, args) : NULL;
    Py_XDECREF(args);
    if (!results && PyErr_ExceptionMatches(PyExc_ValueError)) PyErr_Clear();
    return results;
}

static PyObject *run_route(PyObject *route, PyObject **arguments, Py_ssize_t arity) {
    for (Py_ssize_t i = 0; i < arity; i++)
        if (!arguments[i]) arguments[i] = Py_NewRef(ITEM(ITEM(route, ROUTE_PRESET), i));
    if (call_hook(ITEM(route, ROUTE_ADMIT), arguments) != 1) return NULL;
    PyObject *results = run_unless_refused(ITEM(route, ROUTE_PROGRAM), arguments, arity);
    PyObject *built = results && call_hook(ITEM(route, ROUTE_AFTER), arguments) >= 0
                          ? build(ITEM(route, ROUTE_TEMPLATE), results, arguments)
                          : NULL;
    Py_XDECREF(results);
    return built;
}

/* NULL with no exception if the route does not take the call. */
static PyObject *try_route(PyObject *route, PyObject *args, PyObject *keywords) {
    Py_ssize_t arity = PyTuple_Size(ITEM(route, ROUTE_PRESET));
    PyObject *few[FEW] = {NULL}, *result = NULL;
    PyObject **arguments = arity <= FEW ? few : PyMem_Calloc((size_t)arity, sizeof(PyObject *));
    if (!arguments) return PyErr_NoMemory();
    if (match_call(route, args, keywords, arguments) && bindings_hold(ITEM(route, ROUTE_BINDINGS)))
        result = run_route(route, arguments, arity);
    for (Py_ssize_t i = 0; i < arity; i++) Py_XDECREF(arguments[i]);
    if (arguments != few) PyMem_Free(arguments);
    return result;
}

/* Other threads may have changed the list while the program ran. */
static void promote(PyObject *routes, Py_ssize_t index, PyObject *route) {
    if (index == 0 || index >= PyList_Size(routes) || PyList_GetItem(routes, index) != route)
        return;
    for (; index > 0; index--)
        PyList_SetItem(routes, index, Py_NewRef(PyList_GetItem(routes, index - 1)));
    PyList_SetItem(routes, 0, Py_NewRef(route));
}

static PyObject *dispatcher_call(PyObject *object, PyObject *args, PyObject *keywords) {
    dispatcher *self = (dispatcher *)object;
    for (Py_ssize_t i = 0; !is_tracing && i < PyList_Size(self->routes); i++) {
        PyObject *route = Py_NewRef(PyList_GetItem(self->routes, i));
        PyObject *result = try_route(route, args, keywords);
        if (result) {
            self->hits++;
            promote(self->routes, i, route);
        }
        Py_DECREF(route);
        if (result || PyErr_Occurred()) return result;
    }
    return PyObject_CallMethod(object, "_miss", "OO", args, keywords ? keywords : Py_None);
}

/* ---- The type ---- */

static PyObject *dispatcher_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)args, (void)keywords;
    dispatcher *self = (dispatcher *)PyType_GenericAlloc(type, 0);
    if (self) self->routes = PyList_New(0);
    if (self && !self->routes) Py_CLEAR(self);
    return (PyObject *)self;
}

static int dispatcher_traverse(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    Py_VISIT(((dispatcher *)self)->routes);
    return 0;
}

static void dispatcher_free(PyObject *self) {
    PyObject_GC_UnTrack(self);
    Py_XDECREF(((dispatcher *)self)->routes);
    free_instance(self);
}

static PyObject *get_routes(PyObject *self, void *unused) {
    (void)unused;
    return Py_NewRef(((dispatcher *)self)->routes);
}

static PyObject *get_hits(PyObject *self, void *unused) {
    (void)unused;
    return PyLong_FromLongLong(((dispatcher *)self)->hits);
}

static PyGetSetDef dispatcher_fields[] = {
    {"_routes", get_routes, NULL, NULL, NULL}, {"_hits", get_hits, NULL, NULL, NULL}, {0}};

PyType_Spec dispatcher_spec = {"pliant._native.Dispatcher", sizeof(dispatcher), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                               (PyType_Slot[]){{Py_tp_new, dispatcher_new},
                                               {Py_tp_call, dispatcher_call},
                                               {Py_tp_traverse, dispatcher_traverse},
                                               {Py_tp_dealloc, dispatcher_free},
                                               {Py_tp_getset, dispatcher_fields},
                                               {0}}};
