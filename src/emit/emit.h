/* Code generation: loop nests as C and as CUDA C. */
#ifndef PLIANT_EMIT_EMIT_H
#define PLIANT_EMIT_EMIT_H

#include "passes/task_list.h"

/* What a function expects in kernel_call.buffers and .sizes. */
typedef struct {
    VEC(int32_t) buffers;
    VEC(const sym *) sizes;
} kernel_parameters;

void emit_prelude(text_buffer *out, bool reads_quantized);

/* Writes the body of a kernel_function whose argument is `call`. The text holds no name from the
 * graph, and no number that differs between nests of the same form, so such nests can share one
 * function. `scratch` is working space. */
void emit_nest(text_buffer *out, text_buffer *scratch, task_list *list, const loop_nest *nest,
               kernel_parameters *parameters);

/* ---- CUDA ---- */

/* Writes a nest as a CUDA kernel and, if it is an epilogue, also as a function of one element. The
 * macro NUMBER names both. Fills in `grid`, except for `reduced`, whose size it returns. */
const sym *emit_cuda_nest(text_buffer *out, text_buffer *scratch, task_list *list,
                          const loop_nest *nest, kernel_parameters *parameters, nest_grid *grid);

/* The hand-written kernels that a task list's tasks launch, as a kernel_set. */
uint64_t cuda_kernels_for(const task_list *list);

/* These write the text before the nests, one numbered nest, and the text after them. */
void emit_cuda_prelude(text_buffer *out, uint64_t kernels);
void emit_cuda_numbered(text_buffer *out, int number, const char *text);
void emit_cuda_ending(text_buffer *out, uint64_t kernels, int count, const bool *has_epilogue);

/* The embedded headers that the CUDA source includes. */
extern const int cuda_header_count;
extern const char *const cuda_header_names[];
extern const char *const cuda_header_texts[];

#endif
