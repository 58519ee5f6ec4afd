/* The CPU's entry in the table of devices. Outside loops, all memory is allocated before the first
 * thunk runs, so running out of it changes no state. */
#include "base/error.h"
#include "base/memory.h"
#include "base/tensor.h"
#include "runtime/cpu.h"
#include "runtime/device.h"
#include "runtime/entry.h"
#include "runtime/result_cache.h"

#include <string.h>

static void *allocate(page_source *pages, size_t bytes, bool may_grow, size_t *capacity) {
    (void)may_grow;
    return pages_alloc(pages, *capacity = bytes);
}

static pli_status copy(void *to, const void *from, size_t bytes) {
    if (bytes) memcpy(to, from, bytes);
    return PLI_OK;
}

/* ---- Calls ---- */

static int64_t bytes_of(const pli_tensor *tensor) {
    return pli_tensor_count(tensor) * (int64_t)pli_dtype_size(tensor->dtype);
}

/* Kernels read row-major memory that no thunk writes, so any other input is first copied. */
static bool needs_copy(const call_operands *operands, const pli_tensor *input) {
    return !input->data || !tensor_is_plain(input) ||
           (operands->plan->writes_state &&
            call_overwrites(operands, input->data, (size_t)bytes_of(input)));
}

static pli_status place_buffers(call_stack *stack, const call_operands *operands) {
    const routine *code = &operands->plan->main;
    const pli_tensor *inputs = operands->inputs;
    frame *own = stack->frames;
    int64_t used = own->slots[code->scratch_bytes], copied = 0;
    for (int i = 0; i < code->inputs.count; i++) {
        own->addresses[i] = needs_copy(operands, &inputs[i]) ? NULL : inputs[i].data;
        if (!own->addresses[i] &&
            __builtin_add_overflow(copied, round_up(bytes_of(&inputs[i]), CACHE_LINE), &copied))
            return mem_fail(SIZE_MAX);
    }
    TRY(frame_place(stack, own, code, copied));
    for (int i = 0; i < code->inputs.count; i++) {
        if (own->addresses[i]) continue;
        own->addresses[i] = own->scratch.start + used;
        tensor_copy(own->addresses[i], inputs[i].dtype, &inputs[i]);
        used += round_up(bytes_of(&inputs[i]), CACHE_LINE);
    }
    for (int i = 0; i < code->states.count; i++) /* an empty tensor needs an address too */
        own->addresses[code->inputs.count + i] =
            operands->states[i]->data ? operands->states[i]->data : own->scratch.start;
    return PLI_OK;
}

static pli_status check_outputs_fit(const frame *own, const routine *code) {
    int64_t total = 0, bytes, shape[PLI_MAX_RANK];
    for (int i = 0; i < code->outputs.count; i++) {
        const plan_port *port = &code->outputs.items[i];
        frame_shape_of(own, port, shape);
        TRY(shape_bytes(port->name, port->dtype, port->rank, shape, &bytes));
        if (__builtin_add_overflow(total, bytes, &total)) return mem_fail(SIZE_MAX);
    }
    return mem_fits((size_t)total) ? PLI_OK : mem_fail((size_t)total);
}

static pli_status allocate_outputs(const frame *own, const routine *code, pli_tensor *outputs) {
    if (code->outputs.count > 1) TRY(check_outputs_fit(own, code));
    for (int i = 0; outputs && i < code->outputs.count; i++) {
        const plan_port *port = &code->outputs.items[i];
        int64_t shape[PLI_MAX_RANK];
        frame_shape_of(own, port, shape);
        TRY(host_allocate_result(&outputs[i], port->dtype, port->rank, shape));
        own->addresses[code->inputs.count + code->states.count + i] = outputs[i].data;
    }
    return PLI_OK;
}

static pli_status check_on_host(const call_operands *operands) {
    const routine *code = &operands->plan->main;
    for (int i = 0; i < code->inputs.count; i++)
        TRY(placement_check_on_host(code->inputs.items[i].name, operands->inputs[i].data));
    for (int i = 0; i < code->states.count; i++)
        if (operands->states[i]->borrowed)
            TRY(placement_check_on_host(code->states.items[i].name, operands->states[i]->data));
    return PLI_OK;
}

static pli_status call(call_stack *stack, const call_operands *operands) {
    const pli_program *plan = operands->plan;
    stack->cpu = (cpu_context){.isa = plan->isa, .pool = stack->cpu.pool};
    if (opened_gpu) TRY(check_on_host(operands));
    TRY(entry_bind(plan, operands->inputs, operands->states, stack->frames->slots));
    TRY(place_buffers(stack, operands));
    TRY(allocate_outputs(stack->frames, &plan->main, operands->outputs));
    return cpu_run(stack, stack->frames, &plan->main);
}

/* ---- Loops ---- */

static pli_status place(call_stack *stack, frame *own, const routine *code) {
    return frame_place(stack, own, code, 0);
}

static pli_status read_in_place(call_stack *stack, const void *from, int64_t bytes,
                                const void **seen) {
    (void)stack, (void)bytes;
    *seen = from;
    return PLI_OK;
}

static pli_status fill(call_stack *stack, void *to, int64_t word, int64_t bytes) {
    (void)stack;
    if (word)
        memcpy(to, &word, sizeof word);
    else
        memset(to, 0, (size_t)bytes);
    return PLI_OK;
}

const device cpu_device = {.id = PLI_DEVICE_CPU,
                           .reads_panels = true,
                           .allocate = allocate,
                           .release = pages_free,
                           .copy = copy,
                           .call = call,
                           .place = place,
                           .run = cpu_run,
                           .read = read_in_place,
                           .fill = fill};
