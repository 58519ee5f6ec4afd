/* The CPU device: it runs a routine's steps, once its frame is filled. */
#ifndef PLIANT_RUNTIME_CPU_H
#define PLIANT_RUNTIME_CPU_H

#include "runtime/frame.h"

pli_status cpu_run(call_stack *stack, frame *own, const routine *code);

/* A view, or all that a kernel takes, at this call's addresses and sizes. */
void cpu_resolve(const frame *own, const plan_view *view, strided *operand);
void cpu_resolve_kernel(const frame *own, const plan_step *step, kernel_problem *problem);

/* repeat.c: runs a loop's body in the frame after `outer`. */
pli_status cpu_repeat(call_stack *stack, frame *outer, const plan_loop *loop);

/* exchange.c */
pli_status cpu_exchange(const pli_exchange_handler *host, const frame *own, const plan_step *step);

#endif
