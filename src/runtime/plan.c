/* The life of a program, apart from compiling it. */
#include "runtime/plan.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"

#include <inttypes.h>
#include <stdatomic.h>

pli_program *plan_new(void) {
    static _Atomic uint64_t programs;
    pli_program *plan = mem_zeroed(1, sizeof *plan);
    if (plan) plan->identity = ++programs;
    return plan;
}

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
                              .steps = program->step_count,
                              .kernels = program->kernel_count,
                              .state_copies = program->state_copies,
                              .states = program->main.states.count};
    return options_write(info, &known, sizeof known, "pli_program_info");
}

pli_status pli_program_state(const pli_program *program, int index, const char **name,
                             const char **type) {
    if (!program || index < 0 || index >= program->main.states.count)
        return FAIL(PLI_ERROR_ARGUMENT, "the program has no state number %d", index);
    if (name) *name = program->main.states.items[index].name;
    if (type) *type = program->main.states.items[index].type;
    return PLI_OK;
}

pli_status plan_refuse_value(const char *what, int64_t value, int64_t position, int64_t min,
                             int64_t limit, bool writes_state) {
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s %" PRId64 " (entry %" PRId64 ") is outside [%" PRId64 ", %" PRId64 ")%s", what,
                value, position, min, limit, writes_state ? "; nothing was written" : "");
}
