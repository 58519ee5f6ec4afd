/* Shared by the parts of the emitter: values, blocks, and the loops of each device. */
#ifndef PLIANT_EMIT_EMITTER_H
#define PLIANT_EMIT_EMITTER_H

#include "emit/emit.h"

typedef struct emitter {
    text_buffer *out;
    task_list *task_list;
    const loop_nest *nest;
    kernel_parameters *parameters;
    void (*emit_value)(struct emitter *e, const expr *x, uint64_t open); /* declares vN */
    VEC(buffer *) buffers;                                               /* as in `parameters` */
    int indent;
    bool assumes_floats; /* whether the code being emitted runs only if no buffer is quantised */

    /* By expression id. Expression N is the C variable vN. */
    int *declared_at; /* the indent of the open block that declares it, or 0 */
    bool *per_column; /* whether it is reduced for a block of columns at once, into sumsN */
} emitter;

/* ---- c_values.c ---- */

void begin_line(emitter *e);
void emit_line(emitter *e, const char *format, ...) PLI_PRINTF(2, 3);

const char *value_type(pli_dtype dtype);
const char *memory_type(pli_dtype dtype);
void emit_sym(emitter *e, const sym *x);
void emit_scalar(emitter *e, pli_dtype dtype, scalar value);
void emit_element(emitter *e, buffer *b, const sym *index);
void emit_cast(emitter *e, pli_dtype from, pli_dtype to, const char *value);

/* Emits `result = op(operands)`, with the NULL-terminated operands converted to `dtype`. */
void emit_map(emitter *e, op_id op, pli_dtype dtype, const char *result,
              const char *const *operands);

/* Declares an expression that is not a reduction. Its inputs must be declared already. */
void emit_declaration(emitter *e, const expr *x);

/* ---- blocks.c ---- */

void open_block(emitter *e);
void close_block(emitter *e);
void open_loop(emitter *e, int loop, const char *start);

/* Visits the undeclared expressions that `root` needs, inputs first. A NULL root stands for the
 * nest's store. */
void for_each_needed(emitter *e, const expr *root, void (*visit)(emitter *, const expr *, void *),
                     void *context);

/* Declares the expressions that `root` needs and that depend only on the loops in `open`. */
void declare(emitter *e, const expr *root, uint64_t open);

/* For a running reduction: its accumulator's dtype, the declaration of one that starts as the
 * identity, and `total = combine(earlier, later)`. */
pli_dtype running_dtype(const loop_nest *nest);
void declare_running(emitter *e, const char *name);
void emit_running_step(emitter *e, const char *earlier, const char *later);

void emit_store(emitter *e);

pli_dtype accumulator_dtype(const expr *x);

/* Whether a reduction's loads are mostly contiguous along the column loop rather than its own. */
bool runs_down_columns(emitter *e, const expr *x);

/* If the nest is an in-place x = where(condition, new, x) with a scalar condition, returns the
 * condition. Otherwise returns NULL. */
const expr *update_condition(const loop_nest *nest);

#endif
