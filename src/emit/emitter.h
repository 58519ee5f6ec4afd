/* Shared by the two halves of the C emitter: values (c_values.c) and loops (c_loops.c). */
#ifndef PLIANT_EMIT_EMITTER_H
#define PLIANT_EMIT_EMITTER_H

#include "emit/emit.h"

typedef struct {
    text_buffer *out;
    schedule *schedule;
    const loop_nest *nest;
    kernel_parameters *parameters;
    VEC(buffer *) buffers; /* as in `parameters` */
    int indent;

    /* By expression id. Expression N is the C variable vN. */
    int *declared_at; /* the indent of the open block that declares it, or 0 */
    bool *across;     /* a reduction done for a block of columns at once, into sumsN */
} emitter;

void begin_line(emitter *e);
void emit_line(emitter *e, const char *format, ...) PLI_PRINTF(2, 3);

const char *value_type(pli_dtype dtype);
const char *memory_type(pli_dtype dtype);
void emit_sym(emitter *e, const sym *x);
void emit_scalar(emitter *e, pli_dtype dtype, scalar value);
void emit_element(emitter *e, buffer *b, const sym *index);
void emit_cast(emitter *e, pli_dtype from, pli_dtype to, const char *value);

/* The statement `result = op(operands)`, with the NULL-terminated operands converted to `dtype`. */
void emit_map(emitter *e, op_id op, pli_dtype dtype, const char *result,
              const char *const *operands);

/* Declares any expression but a reduction, whose inputs are declared already. */
void emit_declaration(emitter *e, const expr *x);

#endif
