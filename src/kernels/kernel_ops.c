/* The list in kernel_ops.h as tables, for the plan and the CPU. */
#include "kernels/kernels.h"

#define SIGNATURE(name, operands, attrs, results) {#name, operands, attrs, results},
const kernel_signature kernel_signatures[KERNEL_COUNT] = {KERNEL_OPS(SIGNATURE)};

#define CPU_KERNEL(name, ...) &name##_on_cpu,
const cpu_kernel *const cpu_kernels[KERNEL_COUNT] = {KERNEL_OPS(CPU_KERNEL)};
