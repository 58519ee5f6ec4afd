/* A description of a compiled program, for pli_explain. A "step" here is the user's name for a
 * thunk. All strings are printable UTF-8, whatever names the graph uses. */
#ifndef PLIANT_COMPILE_EXPLANATION_H
#define PLIANT_COMPILE_EXPLANATION_H

#include "compile/compilation.h"
#include "pliant_explain.h"

typedef VEC(const char *) string_list;

typedef struct {
    const char *name, *type;
    bool assigned;
} shown_port;

/* A value that a step reads or writes. */
typedef struct {
    const char *name;
    bool is_port; /* an input, a state or an output of the program */
    int writer;   /* the step in the same list that last wrote it, or -1 */
} shown_value;

typedef VEC(shown_value) value_list;
typedef VEC(struct shown_step) step_list;

typedef struct shown_step {
    const char *kind;
    const char *size;  /* a nest's extents, a matmul's or a kernel's shapes, a loop's bound */
    int kernel;        /* its function in the source, or NO_KERNEL */
    string_list fused; /* operations, in order */
    value_list reads, writes;
    step_list body;
} shown_step;

/* A sum, kept as a list of parts because the length of one sym is limited. */
typedef VEC(const sym *) byte_formula;

typedef enum { NEED_INPUTS, NEED_STATES, NEED_OUTPUTS, NEED_SCRATCH, NEEDS } memory_need;

struct pli_explanation {
    compilation *compiled; /* its arena holds everything in this struct */
    string_list checks;    /* the entry checks */
    VEC(shown_port) ports[PORT_GROUPS];
    step_list steps;
    string_list copies;
    byte_formula needs[NEEDS];
    const sym *max_head_size;
    bool packs_patches;
};

/* explain_memory.c: fills `needs`, `max_head_size` and `packs_patches`. */
void find_memory_formulas(pli_explanation *e);

#endif
