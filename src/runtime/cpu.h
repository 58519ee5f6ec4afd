/* The CPU device: it runs a plan's steps, once the runner has filled the call's two tables. */
#ifndef PLIANT_RUNTIME_CPU_H
#define PLIANT_RUNTIME_CPU_H

#include "kernels/kernels.h"
#include "runtime/plan.h"

/* What cpu_context.workspace_floats must be for this call. */
int64_t cpu_workspace_floats(const pli_program *plan, const int64_t *slots);

pli_status cpu_run(const cpu_context *cpu, const pli_program *plan, void *const *addresses,
                   const int64_t *slots);

#endif
