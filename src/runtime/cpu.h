/* The CPU device: it runs a routine's thunks, once its frame is filled. */
#ifndef PLIANT_RUNTIME_CPU_H
#define PLIANT_RUNTIME_CPU_H

#include "runtime/frame.h"

pli_status cpu_run(call_stack *stack, frame *own, const routine *code);

/* These resolve a view, or all of a kernel's arguments, to this call's addresses and sizes. */
void cpu_resolve(const frame *own, const plan_view *view, strided *operand);
void cpu_resolve_kernel(const frame *own, const plan_thunk *thunk, kernel_problem *problem);

/* exchange.c */
pli_status cpu_exchange(const pli_exchange_handler *host, const frame *own,
                        const plan_thunk *thunk);

#endif
