/* Loop nests as C. */
#ifndef PLIANT_EMIT_EMIT_H
#define PLIANT_EMIT_EMIT_H

#include "passes/schedule.h"

/* What a function expects in kernel_call.buffers and .sizes. */
typedef struct {
    VEC(int32_t) buffers;
    VEC(const sym *) sizes;
} kernel_parameters;

void emit_prelude(text_buffer *out);

/* Writes the body of a kernel_function whose argument is `call`. The text holds no name from the
 * graph, and no number that tells two nests of one form apart, so equal texts can be merged.
 * `scratch` is working space. */
void emit_nest(text_buffer *out, text_buffer *scratch, schedule *s, const loop_nest *nest,
               kernel_parameters *parameters);

#endif
