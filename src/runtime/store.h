/* The store's internals: named tensors, each with the device that holds it and its layout. */
#ifndef PLIANT_RUNTIME_STORE_H
#define PLIANT_RUNTIME_STORE_H

#include "base/fork.h"
#include "base/map.h"
#include "base/numa.h"
#include "base/pages.h"
#include "kernels/quantized.h"
#include "runtime/plan.h"

typedef struct stored_tensor {
    const char *name;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK];
    const device *device; /* the device that holds it; always the CPU for a borrowed tensor */
    void *data;
    size_t bytes, capacity;
    int views; /* how many views from pli_store_view are open */
    /* NO_AXIS means row-major. Otherwise the layout is [size of this axis / PANEL, size of the
     * other axis, PANEL]. */
    int panel_axis;
    weight_format format; /* if not 0, its panels are quantised, and it reads as f32 */
    /* An f32 copy for programs that cannot read the quantised layout, or NULL. It is made only for
     * weights that also quantise their activations, since replacing those would change other
     * programs' results. */
    struct stored_tensor *dequantized;
    const void *spread_data; /* `data`, if that has been spread over NUMA nodes */
    bool borrowed;
    bool stays_row_major; /* it has been viewed, or programs disagree about its layout */
} stored_tensor;

typedef struct {
    const char *name;
    pli_quantization quantization;
    bool is_copy;
} dequantization_note;

struct pli_store {
    /* A running program reads under this lock; whatever moves or replaces a tensor writes. */
    fork_safe_lock lock;
    uint64_t version; /* changes with any tensor's address, type or layout */
    arena memory;
    map by_name;
    VEC(stored_tensor *) tensors;
    page_source pages;
    dequantization_note
        first_dequantized; /* the first tensor that had to be dequantised, for one warning */
    bool has_warned;
};

/* Ends lock_begin_change on the store's lock, and then gives any warning. */
void store_end_change(pli_store *store);

stored_tensor *store_find(const pli_store *store, const char *name);
pli_status store_check_arguments(const pli_store *store, const char *name);
pli_status store_missing(const char *name);

/* Checks a type, and describes a row-major tensor of it that has no memory yet. */
pli_status store_describe(stored_tensor *tensor, const char *name, pli_dtype dtype, int rank,
                          const int64_t *shape);

/* Allocates zeros for the tensor, calls `fill` (if not NULL) with no lock held, and adds the tensor
 * unless that fails. */
pli_status store_add_filled(pli_store *store, const char *name, stored_tensor *tensor,
                            pli_status (*fill)(void *context), void *context);

/* runner.c: checks a number of threads, and replaces 0 by the default. */
pli_status choose_threads(int *threads);

/* ---- Devices (placement.c). To change a tensor, the caller holds the write lock. ---- */

/* Whether the tensor already has the best device and layout for a reader on `on` that wants these
 * panels. placement_adapt makes that so. */
bool placement_suits(const stored_tensor *tensor, const device *on, panel_request wanted);
pli_status placement_adapt(pli_store *store, stored_tensor *tensor, const device *on,
                           panel_request wanted);

/* The tensor that a port should read: this one, or its dequantised copy. NULL if that copy is
 * needed and has not been made. */
stored_tensor *placement_choose(stored_tensor *tensor, const plan_port *port);
pli_status placement_add_dequantized(pli_store *store, stored_tensor *tensor);
void placement_drop_dequantized(stored_tensor *tensor);

/* The device whose memory really holds the tensor, even a borrowed one. */
const device *placement_holder(const stored_tensor *tensor);

/* Whether a tensor has been moved to the NUMA nodes of a pool's threads, or need not be.
 * placement_spread makes that so. `nodes` may be NULL. */
bool placement_is_spread(const stored_tensor *tensor, const numa_plan *nodes);
void placement_spread(stored_tensor *tensor, const numa_plan *nodes);

/* Changes the size in bytes. New bytes are zero. */
pli_status placement_resize(pli_store *store, stored_tensor *tensor, size_t bytes);

/* Writes the elements to the host's memory, in row-major order. */
pli_status placement_read(const stored_tensor *tensor, void *destination);

/* ---- Layouts, of a tensor in the host's memory ---- */

/* Whether the tensor is laid out as well as it can be for a reader that wants these panels. */
bool layout_suits(const stored_tensor *tensor, panel_request wanted);

/* Converts the tensor so that layout_suits holds. The caller holds the write lock. */
pli_status layout_adapt(pli_store *store, stored_tensor *tensor, panel_request wanted);

void layout_note_dequantization(pli_store *store, const stored_tensor *tensor);

/* Fills a port's LAYOUT_* slots with the tensor's current layout. */
void layout_describe(const stored_tensor *tensor, panel_request wanted, int64_t *layout);

/* Writes the elements in row-major order. */
void layout_read(const stored_tensor *tensor, void *destination);

#endif
