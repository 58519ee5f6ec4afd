/* Reports each thunk's time and work to the profile callback. */
#include "runtime/profile.h"

#include "base/clock.h"
#include "kernels/work.h"
#include "runtime/cpu.h"

#include <inttypes.h>
#include <stdio.h>

static pli_profile_callback *callback;
static void *callback_context;

void pli_set_profile_callback(pli_profile_callback *function, void *context) {
    callback = function;
    callback_context = context;
}

bool profile_is_on(void) { return callback; }

static void describe_thunk(kernel_work *work, const frame *own, const plan_thunk *thunk,
                           int count) {
    strided left, rights[MATMUL_MAX_JOINED] = {0};
    kernel_problem problem;
    int element_bytes = 0;
    switch (thunk->kind) {
    case THUNK_NEST:
        for (int i = 0; i < count; i++) element_bytes += thunk[i].nest.element_bytes;
        work->kind = "fused";
        work->bytes = (double)own->slots[thunk->nest.rows] *
                      (double)own->slots[thunk->nest.columns] * element_bytes;
        snprintf(work->form, sizeof work->form, "%" PRId64 " x %" PRId64 ", %d bytes each",
                 own->slots[thunk->nest.rows], own->slots[thunk->nest.columns], element_bytes);
        break;
    case THUNK_MATMUL:
        cpu_resolve(own, &thunk->views[0], &left);
        for (int i = 0; i < count; i++) cpu_resolve(own, &thunk[i].views[1], &rights[i]);
        matmul_describe(work, &left, rights, count);
        break;
    case THUNK_KERNEL:
        cpu_resolve_kernel(own, thunk, &problem);
        kernel_describe(work, thunk->kernel.id, &problem);
        break;
    case THUNK_COPY:
        work->kind = "copy";
        work->bytes = 2 * (double)own->slots[thunk->copy.bytes];
        break;
    case THUNK_CHECK: work->kind = "check"; break;
    case THUNK_LOOP: work->kind = "loop"; break;
    case THUNK_EXCHANGE: work->kind = "exchange"; break;
    case THUNK_CALL: work->kind = "reference"; break;
    }
}

void profile_thunk(const call_stack *stack, const frame *own, const routine *code, int index,
                   int count, double start) {
    double seconds = clock_seconds() - start;
    kernel_work work = {.on_host = stack->cpu.isa != NULL};
    describe_thunk(&work, own, &code->thunks.items[index], count);
    pli_kernel_profile p = {
        sizeof p, work.kind,           work.form,          index, (int)(own - stack->frames), start,
        seconds,  .flops = work.flops, .bytes = work.bytes};
    callback(callback_context, &p);
}
