/* Dispatcher: the warm path of a jitted function. It matches the arguments against each route's
 * pattern, repeats its reads from outside, and lets its program check dtypes, sizes and guards,
 * since a refusal changes nothing. When no route takes the call, it goes to the subclass's `_miss`.
 *
 * pliant._tracing.tree builds patterns and templates, which are tuples that begin with a kind. */
#include "native.h"

_Thread_local bool is_tracing;

typedef enum {
    NODE_LEAF,     /* a type and the index of an argument; in a template, the index of a result */
    NODE_STATIC,   /* a value */
    NODE_SEQUENCE, /* a type and children */
    NODE_DICT,     /* a type, children and keys */
    NODE_OBJECT,   /* a type, children and the names of attributes */
    NODE_ARGUMENT, /* in a template: the index of a cell */
    NODE_CALL,     /* in a template: a function, and children to call it with */
    NODE_KEEP,     /* in a pattern: a node, and the index of the cell that gets what it matches */
} node_kind;

enum {
    ROUTE_ARGS,
    ROUTE_KEYWORDS,
    ROUTE_OMITTED, /* the pattern of ROUTE_DEFAULTS */
    ROUTE_DEFAULTS,
    ROUTE_ARITY,
    ROUTE_READS,
    ROUTE_FEEDS, /* pairs: the index of an argument, and of the cell that has it */
    ROUTE_PROGRAM,
    ROUTE_TEMPLATE,
    ROUTE_ADMIT,
    ROUTE_AFTER
};
enum { FEW = 32 };

/* The objects of one call. */
typedef struct {
    PyObject **arguments; /* the program's */
    PyObject **cells;     /* see reads.c */
} frame;

typedef struct {
    PyObject ob_base;
    PyObject *routes; /* a list, with the latest one used in front */
    long long hits;
} dispatcher;

#define ITEM PyTuple_GetItem
#define INDEX(node, i) PyLong_AsSsize_t(ITEM(node, i))

/* ---- Arguments ---- */

static bool match(PyObject *node, PyObject *object, const frame *f);

static bool match_children(PyObject *node, node_kind kind, PyObject *object, const frame *f) {
    PyObject *children = ITEM(node, 2), *key, *child;
    Py_ssize_t count = PyTuple_Size(children), position = 0;
    if (kind != NODE_OBJECT && PyObject_Size(object) != count) return false;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (kind == NODE_DICT) { /* in order, which a function can see */
            if (!PyDict_Next(object, &position, &key, &child)) return false;
            Py_INCREF(child);
            if (!same_value(key, ITEM(ITEM(node, 3), i))) Py_CLEAR(child);
        } else {
            child = kind == NODE_SEQUENCE ? PySequence_GetItem(object, i)
                                          : PyObject_GetAttr(object, ITEM(ITEM(node, 3), i));
        }
        if (!child && PyErr_ExceptionMatches(PyExc_AttributeError)) PyErr_Clear();
        bool matches = child && match(ITEM(children, i), child, f);
        Py_XDECREF(child);
        if (!matches) return false;
    }
    return true;
}

static bool match(PyObject *node, PyObject *object, const frame *f) {
    node_kind kind = (node_kind)INDEX(node, 0);
    if (kind == NODE_STATIC) return same_value(ITEM(node, 1), object);
    if (kind == NODE_KEEP) {
        f->cells[INDEX(node, 2)] = Py_NewRef(object);
        return match(ITEM(node, 1), object, f);
    }
    if ((PyObject *)Py_TYPE(object) != ITEM(node, 1)) return false;
    if (kind == NODE_DICT && !PyDict_CheckExact(object)) { /* it may keep an order of its own */
        PyObject *copy = PyDict_New();
        bool matches =
            copy && PyDict_Update(copy, object) == 0 && match_children(node, kind, copy, f);
        Py_XDECREF(copy);
        return matches;
    }
    if (kind != NODE_LEAF) return match_children(node, kind, object, f);
    f->arguments[INDEX(node, 2)] = Py_NewRef(object);
    return true;
}

static bool match_call(PyObject *route, PyObject *args, PyObject *keywords, const frame *f) {
    PyObject *named = ITEM(route, ROUTE_KEYWORDS), *defaults = ITEM(route, ROUTE_DEFAULTS);
    return match(ITEM(route, ROUTE_ARGS), args, f) &&
           (keywords ? match(named, keywords, f) : PyTuple_Size(ITEM(named, 2)) == 0) &&
           (!PyTuple_Size(defaults) || match(ITEM(route, ROUTE_OMITTED), defaults, f));
}

/* ---- Results ---- */

static PyObject *build(PyObject *node, PyObject *results, PyObject *const *cells) {
    node_kind kind = (node_kind)INDEX(node, 0);
    if (kind == NODE_LEAF) return Py_NewRef(ITEM(results, INDEX(node, 1)));
    if (kind == NODE_ARGUMENT) return Py_NewRef(cells[INDEX(node, 1)]);
    if (kind == NODE_STATIC) return Py_NewRef(ITEM(node, 1));
    PyObject *children = ITEM(node, 2), *items = PyTuple_New(PyTuple_Size(children));
    for (Py_ssize_t i = 0; items && i < PyTuple_Size(children); i++) {
        PyObject *item = build(ITEM(children, i), results, cells);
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

static PyObject *run_route(PyObject *route, const frame *f, Py_ssize_t arity) {
    PyObject *feeds = ITEM(route, ROUTE_FEEDS);
    for (Py_ssize_t i = 0, count = PyTuple_Size(feeds); i < count; i += 2)
        f->arguments[INDEX(feeds, i)] = Py_NewRef(f->cells[INDEX(feeds, i + 1)]);
    if (call_hook(ITEM(route, ROUTE_ADMIT), f->arguments) != 1) return NULL;
    PyObject *results = run_unless_refused(ITEM(route, ROUTE_PROGRAM), f->arguments, arity);
    PyObject *built = results && call_hook(ITEM(route, ROUTE_AFTER), f->arguments) >= 0
                          ? build(ITEM(route, ROUTE_TEMPLATE), results, f->cells)
                          : NULL;
    Py_XDECREF(results);
    return built;
}

/* Returns NULL with no exception if the route does not take the call. */
static PyObject *try_route(PyObject *route, PyObject *args, PyObject *keywords) {
    PyObject *reads = ITEM(route, ROUTE_READS), *few[FEW] = {NULL}, *result = NULL;
    Py_ssize_t arity = INDEX(route, ROUTE_ARITY), cells = reads_count(reads), count = arity + cells;
    PyObject **objects = count <= FEW ? few : PyMem_Calloc((size_t)count, sizeof(PyObject *));
    if (!objects) return PyErr_NoMemory();
    frame f = {objects, objects + arity};
    if (match_call(route, args, keywords, &f) && reads_replay(reads, f.cells) == cells)
        result = run_route(route, &f, arity);
    for (Py_ssize_t i = 0; i < count; i++) Py_XDECREF(objects[i]);
    if (objects != few) PyMem_Free(objects);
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
