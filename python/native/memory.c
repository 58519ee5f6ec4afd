/* Memory: whether any byte of an array has changed, through whatever view it was written.
 *
 * A hash of the bytes decides. So that a warm call need not read them, Linux 6.7 and later note
 * which pages are written: see userfaultfd(2) and PAGEMAP_SCAN(2const). The GIL guards all this. */
#include "native.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xxhash.h>

/* The kernel's interface, which older headers lack. */
typedef struct {
    uint64_t size, flags, start, end, walk_end, regions, region_count, max_pages;
    uint64_t inverted, required, any_of, returned;
} page_scan;

#define SCAN_PAGES _IOWR('f', 16, page_scan)
enum { SCAN_FAILS_IF_UNTRACKED = 1 << 1, PAGE_WRITTEN = 1 << 1 };
enum { USER_MODE_ONLY = 1, PROTECT_UNPOPULATED = 1 << 13, PROTECT_ASYNC = 1 << 15 };

/* Fewer bytes are hashed sooner than the kernel answers. */
enum { FEWEST_TRACKED = 16 << 10 };

typedef struct memory {
    PyObject ob_base;
    struct memory *next, **link; /* in the list of those that are tracked, if `link` is set */
    uintptr_t start, first_page, pages_end, end;
    uint64_t edges_hash, pages_hash;
    long faults; /* the process's count when the pages were last found unwritten */
    int hashes;  /* whether to hash where the pages cannot be tracked */
    bool was_tracked, has_changed;
} memory;

static memory *tracked;
static int fault_handler = -1, page_map = -1;
static bool is_opened;

/* ---- The kernel ---- */

static void forget(memory *self) {
    if (!self->link) return;
    *self->link = self->next;
    if (self->next) self->next->link = self->link;
    self->link = NULL;
}

/* The inherited descriptors refer to the parent's memory. */
static void reset_in_child(void) {
    while (tracked) forget(tracked);
    if (fault_handler >= 0) close(fault_handler);
    if (page_map >= 0) close(page_map);
    fault_handler = page_map = -1;
    is_opened = false;
}

static bool can_track(void) {
    static bool handles_fork;
    if (is_opened) return page_map >= 0;
    is_opened = true;
    if (!handles_fork) handles_fork = pthread_atfork(NULL, NULL, reset_in_child) == 0;
    struct uffdio_api api = {.api = UFFD_API, .features = PROTECT_ASYNC | PROTECT_UNPOPULATED};
    fault_handler = (int)syscall(SYS_userfaultfd, O_CLOEXEC | USER_MODE_ONLY);
    if (handles_fork && fault_handler >= 0 && ioctl(fault_handler, UFFDIO_API, &api) == 0)
        page_map = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    return page_map >= 0;
}

static bool is_unwritten(const memory *self) {
    uint64_t region[3];
    page_scan scan = {.size = sizeof scan,
                      .flags = SCAN_FAILS_IF_UNTRACKED,
                      .start = self->first_page,
                      .end = self->pages_end,
                      .regions = (uintptr_t)region,
                      .region_count = 1,
                      .max_pages = 1,
                      .required = PAGE_WRITTEN,
                      .returned = PAGE_WRITTEN};
    return ioctl(page_map, SCAN_PAGES, &scan) == 0;
}

static bool overlap(const memory *a, const memory *b) {
    return a->first_page < b->pages_end && b->first_page < a->pages_end;
}

static struct uffdio_range range_of(const memory *self) {
    return (struct uffdio_range){self->first_page, self->pages_end - self->first_page};
}

/* Another process or a device writes a shared mapping without touching our page tables. */
static bool is_private(const memory *self) {
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return false;
    bool is_shared = false;
    char *line = NULL;
    for (size_t capacity = 0; !is_shared && getline(&line, &capacity, maps) > 0;) {
        char *rest; /* A line begins "start-end rwxs" or "start-end rwxp". */
        uintptr_t start = strtoul(line, &rest, 16), end = strtoul(rest + 1, &rest, 16);
        if (start >= self->pages_end) break;
        is_shared = end > self->first_page && rest[4] == 's';
    }
    free(line);
    (void)fclose(maps);
    return !is_shared;
}

static void track(memory *self) {
    if (self->first_page == self->pages_end || !can_track() || !is_private(self)) return;
    /* Protecting the pages anew would hide a write that an overlapping Memory has yet to see. */
    for (memory *other = tracked, *next; other; other = next) {
        next = other->next;
        if (overlap(self, other) && !is_unwritten(other)) forget(other);
    }
    struct uffdio_register pages = {.range = range_of(self), .mode = UFFDIO_REGISTER_MODE_WP};
    struct uffdio_writeprotect protect = {range_of(self), UFFDIO_WRITEPROTECT_MODE_WP};
    if (ioctl(fault_handler, UFFDIO_REGISTER, &pages) != 0 ||
        ioctl(fault_handler, UFFDIO_WRITEPROTECT, &protect) != 0)
        return;
    self->faults = -1;
    self->was_tracked = true;
    self->next = tracked;
    if (tracked) tracked->link = &self->next;
    *(self->link = &tracked) = self;
}

static void stop_tracking(memory *self) {
    forget(self);
    for (const memory *other = tracked; other; other = other->next)
        if (overlap(self, other)) return;
    struct uffdio_range pages = range_of(self);
    if (self->was_tracked && page_map >= 0) ioctl(fault_handler, UFFDIO_UNREGISTER, &pages);
}

PyObject *page_faults(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    struct rusage usage;
    if (getrusage(RUSAGE_SELF, &usage) != 0) return PyErr_SetFromErrno(PyExc_OSError);
    return PyLong_FromLong(usage.ru_minflt + usage.ru_majflt);
}

/* ---- The type ---- */

static uint64_t hash_of(uintptr_t start, uintptr_t end, uint64_t seed) {
    return XXH3_64bits_withSeed((const void *)start, end - start, seed); // NOLINT(*-int-to-ptr)
}

/* The bytes at both ends share their pages with other data, so they are always hashed. */
static uint64_t hash_of_edges(const memory *self) {
    return hash_of(self->pages_end, self->end, hash_of(self->start, self->first_page, 0));
}

/* The first write to a tracked page is a fault, so with no new fault there is nothing to ask. */
static bool pages_are_same(memory *self, long faults) {
    if (self->link && (faults == self->faults || is_unwritten(self))) {
        self->faults = faults;
        return true;
    }
    if (!self->was_tracked && !self->hashes) return true;
    forget(self);
    if (self->was_tracked) track(self);
    return hash_of(self->first_page, self->pages_end, 0) == self->pages_hash;
}

/* Takes the count of page faults. The array must still lie where it did. */
static PyObject *memory_has_changed(PyObject *object, PyObject *faults) {
    memory *self = (memory *)object;
    self->has_changed = self->has_changed || hash_of_edges(self) != self->edges_hash ||
                        !pages_are_same(self, PyLong_AsLong(faults));
    return PyErr_Occurred() ? NULL : PyBool_FromLong(self->has_changed);
}

static PyObject *memory_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    (void)keywords;
    PyObject *array, *name;
    array_view view;
    int hashes;
    if (!PyArg_ParseTuple(args, "OUp", &array, &name, &hashes) ||
        !view_open(&view, array, name, (gpu_stream){0}))
        return NULL;
    memory *self = (memory *)PyType_GenericAlloc(type, 0);
    extent bytes = view.on_gpu ? (extent){0} : extent_of(&view);
    view_close(&view);
    if (!self) return NULL;
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE);
    self->start = (uintptr_t)bytes.start, self->end = (uintptr_t)bytes.end;
    self->first_page = (self->start + page - 1) / page * page;
    self->pages_end = self->end / page * page;
    if (self->first_page + FEWEST_TRACKED > self->pages_end)
        self->first_page = self->pages_end = self->end;
    self->hashes = hashes;
    track(self);
    self->edges_hash = hash_of_edges(self);
    self->pages_hash = hash_of(self->first_page, self->pages_end, 0);
    return (PyObject *)self;
}

static void memory_free(PyObject *self) {
    stop_tracking((memory *)self);
    free_instance(self);
}

static PyMethodDef memory_methods[] = {{"has_changed", memory_has_changed, METH_O, NULL}, {0}};

PyType_Spec memory_spec = {"pliant._native.Memory", sizeof(memory), 0, Py_TPFLAGS_DEFAULT,
                           (PyType_Slot[]){{Py_tp_new, memory_new},
                                           {Py_tp_dealloc, memory_free},
                                           {Py_tp_methods, memory_methods},
                                           {0}}};
