/* The tables and the scratch memory of a call: one frame for the program, and one for each nesting
 * depth of its loops. They grow geometrically, and keep no values between calls. */
#ifndef PLIANT_RUNTIME_FRAME_H
#define PLIANT_RUNTIME_FRAME_H

#include "base/pages.h"
#include "kernels/kernels.h"
#include "runtime/plan.h"

typedef struct {
    char *start;
    size_t bytes;
} region;

typedef struct {
    int64_t *slots;
    void **addresses;
    size_t slot_capacity, address_capacity;
    region scratch;
} frame;

/* A runner's state on a device other than the CPU. Each device's own struct begins with this
 * one. */
typedef struct device_session {
    int64_t scratch_bytes;
    void (*close)(struct device_session *session);
} device_session;

typedef struct {
    cpu_context cpu;
    bool writes_state; /* only affects the wording of errors */
    pli_exchange_handler exchange;
    page_source pages;
    region workspace;
    device_session *session; /* or NULL */
    frame frames[PLI_MAX_NESTING + 1];
} call_stack;

/* Grows the frame's tables of slots and addresses to fit the routine. */
pli_status frame_reserve(frame *own, const routine *code);

/* Allocates the temporaries, `extra` bytes after them, and the kernels' workspace. The slots must
 * have been filled. */
pli_status frame_place(call_stack *stack, frame *own, const routine *code, int64_t extra);

/* Sets the temporaries' addresses within scratch memory that the caller has allocated. */
void frame_place_in(frame *own, const routine *code, char *scratch);

/* The shape of a result, once the slots are filled. */
static inline void frame_shape_of(const frame *own, const plan_port *port, int64_t *shape) {
    for (int axis = 0; axis < port->rank; axis++) shape[axis] = own->slots[port->shape[axis]];
}

int64_t call_stack_scratch_bytes(const call_stack *stack);
void call_stack_close(call_stack *stack);

#endif
