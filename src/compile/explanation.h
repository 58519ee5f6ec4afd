/* What a compile did, in words. All its strings are printable UTF-8, whatever the graph's names. */
#ifndef PLIANT_COMPILE_EXPLANATION_H
#define PLIANT_COMPILE_EXPLANATION_H

#include "compile/compilation.h"
#include "pliant_explain.h"

typedef VEC(const char *) word_list;

typedef struct {
    const char *name, *type;
    bool assigned;
} shown_port;

/* A value that a step reads or writes. */
typedef struct {
    const char *name;
    bool is_port; /* of the program: an input, a state or an output */
    int writer;   /* the step, of the same list, that wrote it last; or -1 */
} shown_value;

typedef VEC(shown_value) value_list;
typedef VEC(struct shown_step) step_list;

typedef struct shown_step {
    const char *kind;
    const char *size; /* a nest's extents, a matmul's or a kernel's shapes, a loop's bound */
    int kernel;       /* its function in the source, or NO_KERNEL */
    word_list fused;  /* operations, in order */
    value_list reads, writes;
    step_list body;
} shown_step;

/* A sum, in parts because one sym may not be very long. */
typedef VEC(const sym *) byte_formula;

typedef enum { NEED_INPUTS, NEED_STATES, NEED_OUTPUTS, NEED_SCRATCH, NEEDS } memory_need;

struct pli_explanation {
    compilation *compiled; /* whose memory holds all of this */
    word_list checks;      /* at entry */
    VEC(shown_port) ports[PORT_GROUPS];
    step_list steps;
    word_list copies;
    byte_formula needs[NEEDS];
    const sym *widest_head;
};

/* explain_memory.c: fills `needs` and `widest_head`. */
void find_memory_formulas(pli_explanation *e);

#endif
