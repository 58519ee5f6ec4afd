/* Named tensors, and how they lie in memory. */
#ifndef PLIANT_RUNTIME_STORE_H
#define PLIANT_RUNTIME_STORE_H

#include "base/fork.h"
#include "base/map.h"
#include "base/pages.h"
#include "kernels/quantized.h"
#include "runtime/plan.h"

typedef struct stored_tensor {
    const char *name;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK];
    const device *device; /* that holds it; the CPU for a borrowed one, wherever that lies */
    void *data;
    size_t bytes, room;
    int views;      /* that have not ended */
    int panel_axis; /* NO_AXIS: row-major. Else [size of that axis / PANEL, the other axis, PANEL].
                     */
    weight_format format; /* if not 0, its panels are quantised, and it reads as f32 */
    /* Or NULL: an f32 copy for programs that cannot read these weights. Weights that round their
     * activations are not replaced by it, since that would change other programs' results. */
    struct stored_tensor *decoded;
    bool borrowed;
    bool settled; /* viewed, or programs disagree about its layout: it stays row-major */
} stored_tensor;

typedef struct {
    const char *name;
    pli_quantization quantization;
    bool is_copy;
} decoding_note;

struct pli_store {
    /* A running program reads under this lock; whatever moves or replaces a tensor writes. */
    fork_safe_lock lock;
    uint64_t version; /* changes with any tensor's address, type or layout */
    arena memory;
    map by_name;
    VEC(stored_tensor *) tensors;
    page_source pages;
    decoding_note first_decoded; /* which is worth one warning */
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

/* Gives the tensor zeros, and adds it unless `fill` fails. That may be NULL, and holds no lock. */
pli_status store_add_filled(pli_store *store, const char *name, stored_tensor *tensor,
                            pli_status (*fill)(void *context), void *context);

/* runner.c: checks a number of threads, and replaces 0 by the default. */
pli_status choose_threads(int *threads);

/* ---- Devices (placement.c). To change a tensor, the caller holds the write lock. ---- */

/* Whether the tensor lies as well as it can for a reader on a device that wants these panels. */
bool placement_suits(const stored_tensor *tensor, const device *on, panel_request wanted);
pli_status placement_adapt(pli_store *store, stored_tensor *tensor, const device *on,
                           panel_request wanted);

/* The tensor that a program's port reads: this one or its decoded copy, which may not exist yet. */
stored_tensor *placement_choose(stored_tensor *tensor, const plan_port *port);
pli_status placement_add_decoded(pli_store *store, stored_tensor *tensor);
void placement_drop_decoded(stored_tensor *tensor);

/* The device whose memory it is in, even if it is borrowed. */
const device *placement_holder(const stored_tensor *tensor);

/* Changes the size in bytes, with zeros for what is new. */
pli_status placement_resize(pli_store *store, stored_tensor *tensor, size_t bytes);

/* Writes the elements to the host's memory, in row-major order. */
pli_status placement_read(const stored_tensor *tensor, void *destination);

/* ---- Layouts, of a tensor in the host's memory ---- */

/* Whether the tensor is laid out as well as it can be for a reader that wants these panels. */
bool layout_suits(const stored_tensor *tensor, panel_request wanted);

/* Makes it so. The caller holds the write lock. */
pli_status layout_adapt(pli_store *store, stored_tensor *tensor, panel_request wanted);

void layout_note_decoding(pli_store *store, const stored_tensor *tensor);

/* What plan_port.layout describes. */
void layout_describe(const stored_tensor *tensor, panel_request wanted, int64_t *layout);

/* Writes the elements in row-major order. */
void layout_read(const stored_tensor *tensor, void *destination);

#endif
