/* Loop nests as C, and as CUDA C. */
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
 * graph, and no number that tells two nests of one form apart, so equal texts can be merged.
 * `scratch` is working space. */
void emit_nest(text_buffer *out, text_buffer *scratch, task_list *list, const loop_nest *nest,
               kernel_parameters *parameters);

/* ---- CUDA ---- */

/* The same for a kernel, and for an epilogue also a function of one element, both named by the
 * macro NUMBER. Fills in the grid, but for `reduced`, which it returns. */
const sym *emit_cuda_nest(text_buffer *out, text_buffer *scratch, task_list *list,
                          const loop_nest *nest, kernel_parameters *parameters, nest_grid *grid);

/* The hand-written kernels that a task list's tasks launch, as a kernel_set. */
uint64_t cuda_kernels_for(const task_list *list);

/* What goes before the nests, around the text of each, and after them. */
void emit_cuda_prelude(text_buffer *out, uint64_t kernels);
void emit_cuda_numbered(text_buffer *out, int number, const char *text);
void emit_cuda_ending(text_buffer *out, uint64_t kernels, int count, const bool *has_epilogue);

/* The files that this source includes. */
extern const int cuda_header_count;
extern const char *const cuda_header_names[];
extern const char *const cuda_header_texts[];

#endif
