/* From a plan's nests to machine code. Nests with equal text share one function, so thirty layers
 * cost the C compiler what one does. */
#include "compile/compilation.h"

#include "base/memory.h"
#include "compile/toolchain.h"
#include "emit/emit.h"

#include <dlfcn.h>
#include <stdatomic.h>

static int kernel_number(compilation *c, map *known) {
    int *number = map_get(known, c->kernel.bytes, c->kernel.length);
    if (number) return *number;
    map_put(known, &c->memory, c->kernel.bytes, c->kernel.length,
            arena_copy(&c->memory, &c->plan->kernel_count, sizeof(int)));
    text_printf(&c->code, "\nstatic void kernel%d(const kernel_call *call) {\n%s}\n",
                c->plan->kernel_count, c->kernel.bytes);
    return c->plan->kernel_count++;
}

static void pass_parameters(compilation *c, unit *u, plan_nest *nest,
                            const kernel_parameters *parameters) {
    slot *sizes = ARENA_NEW(&c->plan->memory, slot, parameters->sizes.count);
    for (int i = 0; i < parameters->sizes.count; i++)
        sizes[i] = formula_of(&u->formulas, parameters->sizes.items[i]);
    nest->sizes = sizes;
    nest->buffers = arena_copy(&c->plan->memory, parameters->buffers.items,
                               (size_t)parameters->buffers.count * sizeof(int32_t));
}

static pli_status write_kernels(compilation *c, unit *u, map *known) {
    u->kernel_of_step = ARENA_NEW(&c->memory, int, u->code->steps.count);
    for (int i = 0; i < u->code->steps.count; i++) {
        plan_nest *nest = &u->code->steps.items[i].nest;
        if (!nest->context) continue;
        kernel_parameters parameters = {0};
        text_truncate(&c->kernel, 0);
        emit_nest(&c->kernel, &c->scratch, u->schedule, nest->context, &parameters);
        if (c->kernel.failed) return mem_fail(c->kernel.length);
        u->kernel_of_step[i] = kernel_number(c, known);
        pass_parameters(c, u, nest, &parameters);
    }
    return PLI_OK;
}

pli_status write_code(compilation *c) {
    map known = {0};
    emit_prelude(&c->code);
    for (int i = 0; i < c->units.count; i++) TRY(write_kernels(c, &c->units.items[i], &known));
    text_add(&c->code, "\nkernel_function *const pliant_kernels[] = {");
    for (int i = 0; i < c->plan->kernel_count; i++) text_printf(&c->code, "kernel%d, ", i);
    text_add(&c->code, "0};\n");
    return c->code.failed ? mem_fail(c->code.length) : PLI_OK;
}

static void unload(void *library) { dlclose(library); }

static void link_kernels(const unit *u, kernel_function *const *functions) {
    for (int i = 0; i < u->code->steps.count; i++) {
        plan_nest *nest = &u->code->steps.items[i].nest;
        if (!nest->context) continue;
        nest->function = functions[u->kernel_of_step[i]];
        nest->context = NULL;
    }
}

pli_status build_code(compilation *c) {
    static atomic_flag warned = ATOMIC_FLAG_INIT;
    pli_program *plan = c->plan;
    if (plan->kernel_count == 0) return PLI_OK;
    TRY(toolchain_load(&c->code, plan->isa->compiler_flags, &plan->code));
    if (!plan->code) {
        if (!atomic_flag_test_and_set(&warned))
            pli_report(PLI_LOG_WARNING,
                       "no C compiler was found (%s), so loops are interpreted, which is much "
                       "slower; install one, or set PLIANT_CC",
                       toolchain_compiler());
        return PLI_OK;
    }
    plan->release_code = unload;
    kernel_function *const *functions = dlsym(plan->code, "pliant_kernels");
    if (!functions)
        return FAIL(PLI_ERROR_COMPILER, "the C compiler (%s) built a library with no kernels",
                    toolchain_compiler());
    for (int i = 0; i < c->units.count; i++) link_kernels(&c->units.items[i], functions);
    return PLI_OK;
}
