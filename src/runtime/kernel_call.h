/* How a loop nest is called. Generated code embeds this file's text. */
#ifndef PLIANT_RUNTIME_KERNEL_CALL_H
#define PLIANT_RUNTIME_KERNEL_CALL_H

#include <stdint.h>

typedef struct {
    /* The call's tables, and the indices of the entries that this thunk uses. The indirection lets
     * one function serve every thunk with the same loop nest. */
    void *const *addresses;
    const int64_t *slots;
    const int32_t *buffers, *sizes;

    /* The range to compute, which is never empty. Rows enumerate all loops but the innermost. */
    int64_t row_begin, row_end, column_begin, column_end;

    /* For a matmul's epilogue: the product at those rows and columns. */
    const float *block;
    int64_t block_stride;

    const void *context; /* for the interpreter */
} kernel_call;

typedef void kernel_function(const kernel_call *call);

#endif
