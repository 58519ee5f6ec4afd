/* Sorts a list's entries into groups, by counting. */
#include "kernels/kernels.h"

#include <string.h>

static int64_t *integers(float *memory) { return (int64_t *)(void *)memory; }

static void group_by_run(const cpu_context *cpu, const kernel_problem *problem) {
    (void)cpu;
    const strided *list = &problem->operands[0];
    const int64_t *indices = list->data, groups = problem->attrs[GROUP_BY_GROUPS];
    const size_t offset_bytes = (size_t)(groups + 1) * sizeof(int64_t);
    int64_t *order = integers(problem->results[GROUP_BY_ORDER]),
            *inverse = integers(problem->results[GROUP_BY_INVERSE]),
            *next = memset(problem->scratch, 0, offset_bytes);
    for (int64_t i = 0; i < list->shape[0]; i++) next[indices[i * list->strides[0]] + 1]++;
    for (int64_t group = 0; group < groups; group++) next[group + 1] += next[group];
    if (problem->results[GROUP_BY_OFFSETS])
        memcpy(problem->results[GROUP_BY_OFFSETS], next, offset_bytes);
    for (int64_t i = 0; i < list->shape[0]; i++) {
        const int64_t place = next[indices[i * list->strides[0]]]++;
        if (order) order[place] = i;
        if (inverse) inverse[i] = place;
    }
}

const cpu_kernel group_by_on_cpu = {.run = group_by_run};
