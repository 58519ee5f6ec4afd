/* One compile in progress. The arenas have an escape, so the steps here do not check allocations;
 * everything else that they acquire is kept in this struct, for the driver to release. */
#ifndef PLIANT_COMPILE_COMPILATION_H
#define PLIANT_COMPILE_COMPILATION_H

#include "passes/passes.h"

/* The program itself, or the body of one of its loops. */
typedef struct {
    schedule *schedule; /* with the reference backend, it has a graph and nothing else */
    routine *code;
    formula_builder formulas;
    int *kernel_of_step;
} unit;

typedef struct {
    const pli_graph *source;
    pli_compile_options options;
    arena memory;
    pli_graph *graph; /* our own copy */
    schedule schedule;
    VEC(unit) units; /* each body before the unit that has its loop */
    pli_program *plan;

    text_buffer code, kernel, scratch;
} compilation;

/* signature.c: the symbols, ports and entry checks. */
pli_status write_signature(compilation *c, unit *u);

/* steps.c: the steps, with their nests on the interpreter. */
void write_steps(compilation *c, unit *u);

/* native.c: C for each distinct nest, and then the functions built from it. With no
 * compiler on the machine, the steps keep the interpreter. */
pli_status write_code(compilation *c);
pli_status build_code(compilation *c);

/* interpreter.c: a kernel_function whose context is a loop_nest. */
void interpret_nest(const kernel_call *call);

#endif
