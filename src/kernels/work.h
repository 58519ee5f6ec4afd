/* The work of a kernel launch, for profiles: the arithmetic that it needs, and each byte once. */
#ifndef PLIANT_KERNELS_WORK_H
#define PLIANT_KERNELS_WORK_H

#include "kernels/kernels.h"

struct kernel_work {
    const char *kind;
    double flops, bytes;
    char form[96]; /* the sizes that matter, such as "1 x 576 x 1536 bf16" */
    bool on_host;  /* given: whether the operands' values may be read */
};

double work_elements(const strided *x);
double work_bytes(const strided *x);

/* Sets the form to "a x b x c type". */
void write_form(kernel_work *work, int64_t a, int64_t b, int64_t c, const char *type);

/* Of the products of one left operand with `count` right ones. */
void matmul_describe(kernel_work *work, const strided *left, const strided *rights, int count);

void attention_describe(kernel_work *work, const kernel_problem *problem);
void attention_backward_describe(kernel_work *work, const kernel_problem *problem);

/* What the op's own `describe` says, or else its name and the bytes of its operands. */
void kernel_describe(kernel_work *work, kernel_id id, const kernel_problem *problem);

#endif
