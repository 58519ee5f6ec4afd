/* The state of one compile. A failed arena allocation jumps back to the driver (see arena.h), so
 * the passes do not check for one. They keep every other resource in this struct, for the driver to
 * free. */
#ifndef PLIANT_COMPILE_COMPILATION_H
#define PLIANT_COMPILE_COMPILATION_H

#include "compile/target.h"
#include "emit/emit.h"
#include "passes/passes.h"

/* A compilation unit: the main program, or the body of one of its loops. */
typedef struct {
    task_list *task_list; /* with the reference backend, it has a graph and nothing else */
    routine *code;
    formula_builder formulas;
} unit;

struct compilation {
    const pli_graph *source;
    const compile_target *target;
    pli_compile_options options;
    arena memory;
    pli_graph *graph; /* our own copy */
    task_list task_list;
    VEC(unit) units;     /* a loop's body comes before the unit that contains the loop */
    pli_program *plan;   /* runs on the interpreter or the evaluator, which read this struct */
    pli_program *loaded; /* the plan with its generated code, loaded from `library` */

    bool stops_at_source;
    uint64_t library_kernels; /* which of the target's hand-written kernels `code` includes */
    text_buffer code, library, kernel, scratch;
};

/* compile.c: creates a compilation and runs no pass yet. A NULL `set` means the instruction set in
 * use. With NULL `options` the target is the CPU, whatever the default device. */
compilation *compilation_new(const pli_graph *graph, const pli_compile_options *options,
                             const isa *set);
pli_status compilation_run(compilation *c);
void compilation_free(compilation *c);

/* Calls `work` so that a failed arena allocation inside it returns PLI_ERROR_MEMORY from here. */
pli_status compilation_guard(compilation *c, pli_status (*work)(void *context), void *context);

/* signature.c: writes the routine's symbols, ports and entry checks. */
pli_status write_signature(compilation *c, unit *u);

/* thunks.c: writes the routine's thunks. Their loop nests are interpreted until code is built. */
void write_thunks(compilation *c, unit *u);

/* native.c: write_image appends the serialised plan to the generated C in `code`. build_library
 * does that too, then compiles `code` into `library`. */
pli_status write_image(compilation *c);
pli_status build_library(compilation *c);

/* Sets nest->kernel to the number of the function whose text is in c->kernel. Returns true if no
 * earlier nest had that text. */
bool number_kernel(compilation *c, map *known, plan_nest *nest);
void pass_parameters(compilation *c, unit *u, plan_nest *nest, const kernel_parameters *parameters);

/* interpreter.c: a kernel_function whose context is a loop_nest. */
void interpret_nest(const kernel_call *call);

#endif
