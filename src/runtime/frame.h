/* The tables and the scratch memory of a call: one frame for the program, and one for each depth of
 * its loops. They grow geometrically, and keep no values between calls. */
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

typedef struct {
    cpu_context cpu;
    bool writes_state; /* for messages */
    pli_exchange_handler exchange;
    page_source pages;
    region workspace;
    frame frames[PLI_MAX_NESTING + 1];
} call_stack;

/* Makes room in the tables. */
pli_status frame_reserve(frame *own, const routine *code);

/* Once the slots are filled: finds room for the temporaries, `extra` bytes after them, and the
 * kernels' workspace. */
pli_status frame_place(call_stack *stack, frame *own, const routine *code, int64_t extra);

int64_t call_stack_scratch_bytes(const call_stack *stack);
void call_stack_close(call_stack *stack);

#endif
