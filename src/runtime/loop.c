/* Runs a loop on any device. Each iteration enters the body as a call enters a program: it fills
 * the table of sizes, which may depend on the index, and checks the requirements. */
#include "base/error.h"
#include "runtime/device.h"
#include "runtime/entry.h"

#include <string.h>

typedef struct {
    const device *on;
    call_stack *stack;
    frame *outer;
    const plan_loop *loop;
} loop_run;

static pli_status count_iterations(const loop_run *r, int64_t *count) {
    const void *limit;
    *count = r->outer->slots[r->loop->bound];
    if (r->loop->count == NO_BUFFER) return PLI_OK;
    TRY(r->on->read(r->stack, r->outer->addresses[r->loop->count], sizeof *count, &limit));
    *count = int_max(0, int_min(*count, *(const int64_t *)limit));
    return PLI_OK;
}

static pli_status read_flags(const loop_run *r, bool *finished) {
    const void *flags;
    *finished = false;
    if (r->loop->flags == NO_BUFFER) return PLI_OK;
    int64_t count = r->outer->slots[r->loop->flag_count];
    TRY(r->on->read(r->stack, r->outer->addresses[r->loop->flags], count, &flags));
    *finished = !memchr(flags, 0, (size_t)count);
    return PLI_OK;
}

static pli_status run_iteration(const loop_run *r, int64_t index) {
    const plan_loop *loop = r->loop;
    call_stack *stack = r->stack;
    frame *outer = r->outer;
    frame *own = outer + 1;
    own->slots[0] = index;
    for (int i = 0; i < first_temporary(loop->body); i++) {
        const port_link *link = &loop->ports[i];
        if (link->buffer != NO_BUFFER)
            own->addresses[i] =
                (char *)outer->addresses[link->buffer] + index * outer->slots[link->stride_bytes];
    }
    TRY(entry_fill_slots(loop->body, own->slots));
    TRY(entry_check_requirements(loop->body, own->slots, stack->writes_state));
    TRY(r->on->place(stack, own, loop->body));
    return r->on->run(stack, own, loop->body);
}

static pli_status clear_skipped_iterations(const loop_run *r, int64_t taken) {
    const routine *body = r->loop->body;
    for (int i = first_temporary(body) - body->outputs.count; i < first_temporary(body); i++) {
        const port_link *link = &r->loop->ports[i];
        int64_t bytes = r->outer->slots[link->stride_bytes];
        TRY(r->on->fill(r->stack, (char *)r->outer->addresses[link->buffer] + taken * bytes, 0,
                        (r->outer->slots[r->loop->bound] - taken) * bytes));
    }
    return PLI_OK;
}

pli_status run_loop(const device *on, call_stack *stack, frame *outer, const plan_loop *loop) {
    const loop_run r = {on, stack, outer, loop};
    frame *own = outer + 1;
    TRY(frame_reserve(own, loop->body));
    for (int i = 0; i < loop->sizes.count; i++)
        own->slots[loop->sizes.items[i].inner] = outer->slots[loop->sizes.items[i].outer];
    int64_t count, taken = 0;
    TRY(count_iterations(&r, &count));
    for (bool finished; taken < count; taken++) {
        TRY(read_flags(&r, &finished));
        if (finished) break;
        TRY(run_iteration(&r, loop->reversed ? count - 1 - taken : taken));
    }
    TRY(clear_skipped_iterations(&r, taken));
    return on->fill(stack, outer->addresses[loop->iterations], taken, sizeof taken);
}
