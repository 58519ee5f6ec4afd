/* The interface that a device implements to hold stored tensors and to run calls. There are two:
 * the CPU (cpu_device.c) and CUDA (cuda/). */
#ifndef PLIANT_RUNTIME_DEVICE_H
#define PLIANT_RUNTIME_DEVICE_H

#include "runtime/frame.h"
#include "runtime/store.h"

/* The memory of the states that a program assigns, sorted by address. No two overlap. */
typedef struct {
    struct assigned_range {
        uintptr_t begin, end;
        int state;
    } * items;
    size_t count, capacity;
} assigned_memory;

typedef struct {
    const pli_program *plan;
    const pli_tensor *inputs;
    stored_tensor *const *states;
    pli_tensor *outputs; /* after a failure, the runner frees those that were made */
    const assigned_memory *assigned;
} call_operands;

struct device {
    pli_device id;
    /* Whether it reads floats packed in panels; every device reads int8 panels. */
    bool reads_panels;

    /* ---- Stored tensors. These functions are synchronous. ---- */

    /* Allocates zeroed memory. The block may later grow in place to `*capacity`, which is at least
     * `bytes`. */
    void *(*allocate)(page_source *pages, size_t bytes, bool may_grow, size_t *capacity);
    void (*release)(void *block, size_t capacity);
    /* Either side may be the host's memory. */
    pli_status (*copy)(void *to, const void *from, size_t bytes);

    bool (*holds)(const void *data);

    /* ---- Calls ---- */

    /* Runs a whole call, once the runner has looked up its states. */
    pli_status (*call)(call_stack *stack, const call_operands *operands);

    /* These serve loops within a call. `place` allocates a body's temporaries, and `run` runs the
     * body once. `read` makes device memory readable by the host, until the next of these calls.
     * `fill` zeroes `bytes` bytes or, if `word` is not 0, stores that one 8-byte word. */
    pli_status (*place)(call_stack *stack, frame *own, const routine *code);
    pli_status (*run)(call_stack *stack, frame *own, const routine *code);
    pli_status (*read)(call_stack *stack, const void *from, int64_t bytes, const void **seen);
    pli_status (*fill)(call_stack *stack, void *to, int64_t word, int64_t bytes);
};

extern const device cpu_device;

/* The GPU once a program has opened it, and NULL before that. */
extern const device *_Atomic opened_gpu;

/* placement.c: refuses a GPU's memory, which the host would fault on. */
pli_status placement_check_on_host(const char *name, const void *data);

/* loop.c: runs a loop's body in the frame after `outer`. */
pli_status run_loop(const device *on, call_stack *stack, frame *outer, const plan_loop *loop);

call_stack *runner_stack(pli_runner *runner);

/* Whether this memory overlaps a state that the call assigns. */
bool call_overwrites(const call_operands *operands, const void *data, size_t bytes);

#endif
