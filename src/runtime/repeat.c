/* Running a loop. A step enters the body as a call enters a program: it fills the table of sizes,
 * which may depend on the index, and checks the requirements. */
#include "base/error.h"
#include "runtime/cpu.h"
#include "runtime/entry.h"

#include <string.h>

static int64_t steps_allowed(const frame *outer, const plan_loop *loop) {
    int64_t bound = outer->slots[loop->bound];
    if (loop->count == NO_BUFFER) return bound;
    return int_max(0, int_min(bound, *(const int64_t *)outer->addresses[loop->count]));
}

static bool has_finished(const frame *outer, const plan_loop *loop) {
    return loop->flags != NO_BUFFER &&
           !memchr(outer->addresses[loop->flags], 0, (size_t)outer->slots[loop->flag_count]);
}

static pli_status take_step(call_stack *stack, frame *outer, const plan_loop *loop, int64_t index) {
    frame *own = outer + 1;
    own->slots[0] = index;
    for (int i = 0; i < first_temporary(loop->body); i++) {
        const port_link *link = &loop->ports[i];
        if (link->buffer != NO_BUFFER)
            own->addresses[i] =
                (char *)outer->addresses[link->buffer] + index * outer->slots[link->step_bytes];
    }
    TRY(entry_fill_slots(loop->body, own->slots));
    TRY(entry_check_requirements(loop->body, own->slots, stack->writes_state));
    TRY(frame_place(stack, own, loop->body, 0));
    return cpu_run(stack, own, loop->body);
}

static void clear_steps_not_taken(const frame *outer, const plan_loop *loop, int64_t taken) {
    const routine *body = loop->body;
    for (int i = first_temporary(body) - body->outputs.count; i < first_temporary(body); i++) {
        int64_t bytes = outer->slots[loop->ports[i].step_bytes];
        memset((char *)outer->addresses[loop->ports[i].buffer] + taken * bytes, 0,
               (size_t)((outer->slots[loop->bound] - taken) * bytes));
    }
}

pli_status cpu_repeat(call_stack *stack, frame *outer, const plan_loop *loop) {
    frame *own = outer + 1;
    TRY(frame_reserve(own, loop->body));
    for (int i = 0; i < loop->sizes.count; i++)
        own->slots[loop->sizes.items[i].inner] = outer->slots[loop->sizes.items[i].outer];
    int64_t count = steps_allowed(outer, loop), taken = 0;
    for (; taken < count && !has_finished(outer, loop); taken++)
        TRY(take_step(stack, outer, loop, loop->reversed ? count - 1 - taken : taken));
    clear_steps_not_taken(outer, loop, taken);
    *(int64_t *)outer->addresses[loop->steps] = taken;
    return PLI_OK;
}
