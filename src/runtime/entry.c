/* Binds a call's symbols from its arguments, runs the entry checks, and words their errors. */
#include "runtime/entry.h"

#include "base/error.h"
#include "base/tensor.h"

#include <inttypes.h>

static pli_status refuse(text_buffer *message) {
    pli_fail(PLI_ERROR_ARGUMENT, "%s", text_string(message));
    text_free(message);
    return PLI_ERROR_ARGUMENT;
}

static text_buffer describe_mismatch(const plan_port *port, pli_dtype dtype, int rank,
                                     const int64_t *shape) {
    text_buffer message = {0};
    text_printf(&message, "%s: expected %s, got ", port->name, port->type);
    tensor_print_type(&message, dtype, rank, shape);
    return message;
}

pli_status entry_check_kind(const plan_port *port, pli_dtype dtype, int rank,
                            const int64_t *shape) {
    if (dtype == port->dtype && rank == port->rank) return PLI_OK;
    text_buffer message = describe_mismatch(port, dtype, rank, shape);
    return refuse(&message);
}

static pli_status bind_symbol(const routine *code, const plan_port *port, slot index, int64_t value,
                              int64_t *slots) {
    const plan_symbol *symbol = &code->symbols.items[index];
    slots[index] = value;
    if (value < symbol->min || value > symbol->max)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %s = %" PRId64 " is %s %" PRId64, port->name,
                    symbol->name, value,
                    value < symbol->min ? "below its minimum of" : "above its maximum of",
                    value < symbol->min ? symbol->min : symbol->max);
    if (symbol->divisor != 1 && value % symbol->divisor != 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %s = %" PRId64 " is not a multiple of %" PRId64,
                    port->name, symbol->name, value, symbol->divisor);
    return PLI_OK;
}

static pli_status bind_axes(const routine *code, const plan_port *port, const int64_t *shape,
                            int64_t *slots) {
    for (int axis = 0; port->binding_axes >> axis; axis++)
        if (port->binding_axes >> axis & 1)
            TRY(bind_symbol(code, port, port->shape[axis], shape[axis], slots));
    return PLI_OK;
}

static pli_status check_axes(const plan_port *port, const int64_t *shape, const int64_t *slots) {
    for (int axis = 0; axis < port->rank; axis++) {
        if (shape[axis] == slots[port->shape[axis]]) continue;
        text_buffer message = describe_mismatch(port, port->dtype, port->rank, shape);
        text_printf(&message, " (axis %d should be %" PRId64 ")", axis, slots[port->shape[axis]]);
        return refuse(&message);
    }
    return PLI_OK;
}

static void print_symbol(text_buffer *out, const routine *code, slot index, const int64_t *slots,
                         bool first) {
    text_printf(out, "%s%s = %" PRId64, first ? " (" : ", ", code->symbols.items[index].name,
                slots[index]);
}

static pli_status check_requirement(const routine *code, const plan_requirement *rule,
                                    const int64_t *slots, bool writes_state) {
    if (slots[rule->count] == 0 ||
        relation_holds(rule->kind, slots[rule->left], slots[rule->right]))
        return PLI_OK;
    text_buffer message = {0};
    text_printf(&message, "%s: %s", rule->what, rule->left_text);
    if (rule->kind == RELATION_MULTIPLE)
        text_printf(&message, " = %" PRId64 " does not divide by %" PRId64, slots[rule->left],
                    slots[rule->right]);
    else
        text_printf(&message, " %s %s does not hold", relation_name(rule->kind), rule->right_text);
    for (int i = 0; i < rule->symbols.count; i++)
        print_symbol(&message, code, rule->symbols.items[i], slots, i == 0);
    text_printf(&message, "%s%s", rule->symbols.count ? ")" : "",
                writes_state ? "; nothing was written" : "");
    return refuse(&message);
}

pli_status entry_check_requirements(const routine *code, const int64_t *slots, bool writes_state) {
    for (int i = 0; i < code->requirements.count; i++)
        TRY(check_requirement(code, &code->requirements.items[i], slots, writes_state));
    return PLI_OK;
}

pli_status entry_fill_slots(const routine *code, int64_t *slots) {
    if (formulas_run(&code->formulas, slots)) return PLI_OK;
    text_buffer message = {0};
    text_add(&message, "a size overflows 64 bits");
    int shown = 0;
    for (int i = 0; i < code->symbols.count; i++)
        if (code->symbols.items[i].name) print_symbol(&message, code, i, slots, shown++ == 0);
    text_add(&message, shown ? ")" : "");
    return refuse(&message);
}

pli_status entry_bind(const pli_program *plan, const pli_tensor *inputs,
                      stored_tensor *const *states, int64_t *slots) {
    const routine *code = &plan->main;
    for (int i = 0; i < code->inputs.count; i++) {
        const plan_port *port = &code->inputs.items[i];
        int64_t bytes;
        TRY(tensor_bytes(port->name, &inputs[i], &bytes));
        TRY(entry_check_kind(port, inputs[i].dtype, inputs[i].rank, inputs[i].shape));
        TRY(bind_axes(code, port, inputs[i].shape, slots));
        if (port->symbol != NO_SLOT)
            TRY(bind_symbol(code, port, port->symbol,
                            scalar_load(inputs[i].data, PLI_I64, 0).integer, slots));
    }
    for (int i = 0; i < code->states.count; i++) {
        const plan_port *port = &code->states.items[i];
        TRY(bind_axes(code, port, states[i]->shape, slots));
        if (port->panels.axis != NO_AXIS)
            layout_describe(states[i], port->panels, slots + port->layout);
    }
    TRY(entry_fill_slots(code, slots));
    for (int i = 0; i < code->inputs.count; i++)
        TRY(check_axes(&code->inputs.items[i], inputs[i].shape, slots));
    for (int i = 0; i < code->states.count; i++)
        TRY(check_axes(&code->states.items[i], states[i]->shape, slots));
    return entry_check_requirements(code, slots, plan->writes_state);
}
