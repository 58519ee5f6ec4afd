/* Creates, frees and describes programs, and keeps the counters of compiles. */
#include "runtime/plan.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "runtime/device.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <string.h>

pli_program *plan_new(void) {
    static _Atomic uint64_t programs;
    pli_program *plan = mem_zeroed(1, sizeof *plan);
    if (!plan) return NULL;
    plan->identity = ++programs;
    plan->device = &cpu_device;
    return plan;
}

static _Atomic int64_t compile_count, compile_nanoseconds;

pli_program *plan_count(pli_program *plan, double start) {
    if (!plan) return NULL;
    compile_count++;
    compile_nanoseconds += (int64_t)((clock_seconds() - start) * 1e9);
    return plan;
}

int64_t pli_compile_count(void) { return compile_count; }

double pli_compile_seconds(void) { return (double)compile_nanoseconds * 1e-9; }

void pli_program_free(pli_program *program) {
    if (!program) return;
    if (program->release_code) program->release_code(program->code);
    arena_free(&program->memory);
    mem_free(program);
}

pli_status pli_program_get_info(const pli_program *program, pli_program_info *info) {
    if (!program) return FAIL(PLI_ERROR_ARGUMENT, "the program is NULL");
    pli_program_info known = {.inputs = program->main.inputs.count,
                              .outputs = program->main.outputs.count,
                              .steps = program->thunk_count,
                              .kernels = program->kernel_count,
                              .state_copies = program->state_copies,
                              .states = program->main.states.count};
    return options_write(info, &known, sizeof known, "pli_program_info");
}

static pli_status describe_port(const char *noun, const plan_port *ports, int count, int index,
                                const char **name, const char **type) {
    if (index < 0 || index >= count)
        return FAIL(PLI_ERROR_ARGUMENT, "the program has no %s number %d", noun, index);
    if (name) *name = ports[index].name;
    if (type) *type = ports[index].type;
    return PLI_OK;
}

#define PORTS(group) \
    program ? program->main.group.items : NULL, program ? program->main.group.count : 0

pli_status pli_program_input(const pli_program *program, int index, const char **name,
                             const char **type) {
    return describe_port("input", PORTS(inputs), index, name, type);
}

pli_status pli_program_state(const pli_program *program, int index, const char **name,
                             const char **type) {
    return describe_port("state", PORTS(states), index, name, type);
}

pli_status pli_program_output(const pli_program *program, int index, const char **name,
                              const char **type) {
    return describe_port("output", PORTS(outputs), index, name, type);
}

const char *pli_program_label(const pli_program *program) {
    return program && program->label ? program->label : "";
}

static void print_ports(text_buffer *out, const plan_port *ports, int count) {
    text_add(out, "(");
    for (int i = 0; i < count; i++)
        text_printf(out, "%s%s: %s", i ? ", " : "", ports[i].name, ports[i].type);
    text_add(out, ")");
}

void plan_print_signature(text_buffer *out, const pli_program *plan) {
    print_ports(out, plan->main.inputs.items, plan->main.inputs.count);
    text_add(out, " -> ");
    print_ports(out, plan->main.outputs.items, plan->main.outputs.count);
}

const isa *plan_find_isa(const char *name) {
    const isa *const *set = all_isas;
    while (*set && strcmp((*set)->name, name) != 0) set++;
    return *set;
}

pli_status plan_refuse_value(const char *what, int64_t value, int64_t position, int64_t min,
                             int64_t limit, bool writes_state) {
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s %" PRId64 " (entry %" PRId64 ") is outside [%" PRId64 ", %" PRId64 ")%s", what,
                value, position, min, limit, writes_state ? "; nothing was written" : "");
}
