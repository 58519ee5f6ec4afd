/* One compile in progress. The arenas have an escape, so the passes do not check allocations;
 * everything else that they acquire is kept in this struct, for the driver to release. */
#ifndef PLIANT_COMPILE_COMPILATION_H
#define PLIANT_COMPILE_COMPILATION_H

#include "compile/target.h"
#include "emit/emit.h"
#include "passes/passes.h"

/* The program itself, or the body of one of its loops. */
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
    VEC(unit) units;     /* each body before the unit that has its loop */
    pli_program *plan;   /* on the interpreter or the evaluator, which read this struct */
    pli_program *loaded; /* the same with its generated code, read back from `library` */

    bool stops_at_source;
    uint64_t library_kernels; /* which of the target's hand-written kernels `code` includes */
    text_buffer code, library, kernel, scratch;
};

/* compile.c: a compile that has not begun. `set` is NULL for the instruction set in use. With no
 * options it is for the CPU, whatever the default device. */
compilation *compilation_new(const pli_graph *graph, const pli_compile_options *options,
                             const isa *set);
pli_status compilation_run(compilation *c);
void compilation_free(compilation *c);

/* Runs other work with the arenas' escape set. */
pli_status compilation_guard(compilation *c, pli_status (*work)(void *context), void *context);

/* signature.c: the symbols, ports and entry checks. */
pli_status write_signature(compilation *c, unit *u);

/* thunks.c: the thunks, with their nests on the interpreter. */
void write_thunks(compilation *c, unit *u);

/* native.c: the first adds the plan to the CPU's `code`; the second does that, and fills `library`.
 */
pli_status write_image(compilation *c);
pli_status build_library(compilation *c);

/* The number of the function whose text is in `kernel`. True if that text is new. */
bool number_kernel(compilation *c, map *known, plan_nest *nest);
void pass_parameters(compilation *c, unit *u, plan_nest *nest, const kernel_parameters *parameters);

/* interpreter.c: a kernel_function whose context is a loop_nest. */
void interpret_nest(const kernel_call *call);

#endif
