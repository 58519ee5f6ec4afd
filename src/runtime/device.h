/* What a device does for stores and for calls. The CPU is one (cpu_device.c), and CUDA another. */
#ifndef PLIANT_RUNTIME_DEVICE_H
#define PLIANT_RUNTIME_DEVICE_H

#include "runtime/frame.h"
#include "runtime/store.h"

typedef struct {
    const pli_program *plan;
    const pli_tensor *inputs;
    stored_tensor *const *states;
    pli_tensor *outputs; /* after a failure, the runner frees those that were made */
} call_operands;

struct device {
    pli_device id;
    bool reads_panels; /* of floats; every device reads those of int8 */

    /* ---- Stored tensors. Each of these has finished when it returns. ---- */

    /* Zeroed memory. `*room` is at least the bytes asked for, and the block may grow to that. */
    void *(*allocate)(page_source *pages, size_t bytes, bool may_grow, size_t *room);
    void (*release)(void *block, size_t room);
    /* Either side may be the host's memory. */
    pli_status (*copy)(void *to, const void *from, size_t bytes);

    bool (*holds)(const void *data);

    /* ---- Calls ---- */

    /* All of a call whose states have been found. */
    pli_status (*call)(call_stack *stack, const call_operands *operands);

    /* For loops, within a call: finding room for a body's temporaries, running it, and what comes
     * between its iterations. `read` gives memory that the host can read until the next of these.
     */
    pli_status (*place)(call_stack *stack, frame *own, const routine *code);
    pli_status (*run)(call_stack *stack, frame *own, const routine *code);
    pli_status (*read)(call_stack *stack, const void *from, int64_t bytes, const void **seen);
    pli_status (*fill)(call_stack *stack, void *to, int64_t word,
                       int64_t bytes); /* 0, or 8 bytes */
};

extern const device cpu_device;

/* The GPU, from when a program has opened it; else NULL. */
extern const device *_Atomic opened_gpu;

/* placement.c: refuses a GPU's memory, which the host would fault on. */
pli_status placement_check_on_host(const char *name, const void *data);

/* loop.c: runs a loop's body in the frame after `outer`. */
pli_status run_loop(const device *on, call_stack *stack, frame *outer, const plan_loop *loop);

call_stack *runner_stack(pli_runner *runner);

/* Whether an input lies in a state that the call assigns. */
bool call_overwrites(const call_operands *operands, const void *data, size_t bytes);

#endif
