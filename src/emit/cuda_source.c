/* Emits the CUDA source around a program's nests: the hand-written kernels of cuda/ that it needs,
 * and the dispatch to its epilogues. */
#include "base/memory.h"
#include "emit/emit.h"
#include "runtime/cuda/module.h"

#include "cuda_headers.inc" /* from cmake/cuda.cmake */

#define BIT(name) ((kernel_set)1 << CUDA_##name)

#define MEMORY (BIT(copy_bytes) | BIT(gather_elements) | BIT(check_range))
#define MATRICES (BIT(pack_rows) | BIT(store_product))
#define FORWARD (BIT(attend) | BIT(merge_splits))
#define BACKWARD (BIT(find_deltas) | BIT(query_gradients) | BIT(key_gradients))
#define CROSS_ENTROPY (BIT(score_tokens) | BIT(add_bias_gradient) | BIT(total_loss))
#define SORT (BIT(make_keys) | BIT(merge_runs))
#define FEW_ROWS_KERNELS (~(kernel_set)0 << CUDA_FEW_ROWS)

static kernel_set kernels_for_matmul(const task *t) {
    const buffer_view *right = &t->views[1];
    const buffer *weight = right->source;
    /* A GPU keeps floats row-major, so the depth is contiguous if it is their last axis. */
    const sym *depth_stride = right->strides[right->rank - 2];
    bool along =
        weight->panels.axis == NO_AXIS
            ? sym_is(depth_stride, 1)
            : depth_stride ==
                  weight->layout[weight->panels.axis ? LAYOUT_WITHIN_PANEL : LAYOUT_ALONG_PANEL];
    pli_dtype left = t->views[0].dtype;
    kernel_set set =
        kernel_bit(few_rows_kernel(along ? ALONG_DEPTH : ACROSS_COLUMNS, left, (int)right->dtype));
    if (right->format) set |= kernel_bit(few_rows_kernel(ACROSS_COLUMNS, left, OF_QUANTIZED));
    return MATRICES | set;
}

uint64_t cuda_kernels_for(const task_list *list) {
    static const kernel_set of_ops[KERNEL_COUNT] = {[KERNEL_attention] = FORWARD,
                                                    [KERNEL_attention_backward] = BACKWARD,
                                                    [KERNEL_cross_entropy] =
                                                        MATRICES | CROSS_ENTROPY,
                                                    [KERNEL_argsort] = SORT};
    kernel_set set = MEMORY;
    for (int i = 0; i < list->tasks.count; i++) {
        const task *t = list->tasks.items[i];
        if (t->kind == THUNK_MATMUL) set |= kernels_for_matmul(t);
        if (t->kind == THUNK_KERNEL) set |= of_ops[def_of(t->node)->kernel];
    }
    return set;
}

void emit_cuda_prelude(text_buffer *out, uint64_t kernels) {
    static const struct {
        const char *name;
        kernel_set users;
    } files[] = {{"common", MEMORY},
                 {"memory", MEMORY},
                 {"matrices", MATRICES},
                 {"few_rows", FEW_ROWS_KERNELS},
                 {"attention_tiles", FORWARD | BACKWARD},
                 {"attention", FORWARD},
                 {"attention_backward", BACKWARD},
                 {"cross_entropy", CROSS_ENTROPY},
                 {"sort", SORT}};
    for (int i = 0; i < COUNT_OF(files); i++)
        if (kernels & files[i].users) text_printf(out, "#include \"%s.cuh\"\n", files[i].name);
    for (library_kernel id = CUDA_FEW_ROWS; id < CUDA_KERNEL_COUNT; id++) {
        product_form form;
        int left, right;
        few_rows_describe(id, &form, &left, &right);
        if (kernels & kernel_bit(id))
            text_printf(out, "%s(%d, %d)\n", form == ALONG_DEPTH ? "ALONG" : "ACROSS", left, right);
    }
}

void emit_cuda_numbered(text_buffer *out, int number, const char *text) {
    text_printf(out, "\n#define NUMBER %d\n%s#undef NUMBER\n", number, text);
}

void emit_cuda_ending(text_buffer *out, uint64_t kernels, int count, const bool *has_epilogue) {
    if (!(kernels & FEW_ROWS_KERNELS)) return;
    text_add(out, "\nFINISH_PRODUCT {\n  switch (epilogue) {\n");
    for (int i = 1; i <= count; i++)
        if (has_epilogue[i])
            text_printf(out, "  case %d: epilogue%d(a, row, column, product); break;\n", i, i);
    text_add(out, "  }\n}\n");
}
