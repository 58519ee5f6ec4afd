/* The tuned CPU kernels. They allocate nothing and cannot fail. */
#ifndef PLIANT_KERNELS_KERNELS_H
#define PLIANT_KERNELS_KERNELS_H

#include "base/pool.h"
#include "base/scalar.h"
#include "kernels/isa.h"
#include "kernels/operands.h"

/* An operand. Absent if `data` is NULL. */
typedef struct {
    void *data;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
} strided;

static inline void *element_at(const void *data, pli_dtype dtype, int64_t index) {
    if (dtype == QUANTIZED) return (char *)data + quantized_block(index);
    return (char *)data + index * (dtype == PLI_F32 ? 4 : (int64_t)pli_dtype_size(dtype));
}

typedef struct {
    const isa *isa;
    thread_pool *pool;
    float *workspace;         /* one area for each thread, then a shared one */
    int64_t workspace_floats; /* in each area */
} cpu_context;

static inline float *workspace_of(const cpu_context *cpu, int area) {
    return cpu->workspace + area * cpu->workspace_floats;
}

/* Where part `index` of `parts` nearly equal parts begins, in whole units. */
static inline int64_t part_begin(int64_t total, int64_t unit, int64_t parts, int64_t index) {
    return int_min(total, ceil_div(total, unit) * index / parts * unit);
}

/* ---- Matmul ---- */

/* Takes each finished block of the product while it is in cache. Rows count across batches. */
typedef void matmul_epilogue(void *context, int64_t row_begin, int64_t row_end,
                             int64_t column_begin, int64_t column_end, const float *block,
                             int64_t block_stride);

typedef struct {
    strided left;  /* [batch..., rows, depth] */
    strided right; /* [batch..., depth, columns]; its column stride holds within a panel */
    int64_t panel_stride;
    matmul_epilogue *epilogue;
    void *context;
} matmul_problem;

int64_t matmul_workspace_floats(void);
void matmul_run(const cpu_context *cpu, const matmul_problem *problem);

/* The same for two plain matrices, stored or added to row-major memory. */
void matmul_into(const cpu_context *cpu, matrix left, matrix right, float *result, int64_t stride,
                 bool add);

/* ---- Kernels that are whole ops. Their operands are described in kernels/operands.h. ---- */

typedef struct {
    strided operands[KERNEL_MAX_OPERANDS];
    int64_t attrs[KERNEL_MAX_ATTRS];
    float *results[KERNEL_MAX_RESULTS]; /* row-major; NULL if not wanted */
    float *scratch;
} kernel_problem;

static inline const strided *optional_operand(const kernel_problem *problem, int which) {
    return problem->operands[which].data ? &problem->operands[which] : NULL;
}

void attention_run(const cpu_context *cpu, const kernel_problem *problem);
void attention_backward_run(const cpu_context *cpu, const kernel_problem *problem);
void cross_entropy_run(const cpu_context *cpu, const kernel_problem *problem);
void sort_run(const cpu_context *cpu, const kernel_problem *problem);

int64_t attention_workspace_floats(int64_t head_size);
int64_t attention_backward_workspace_floats(int64_t head_size);

#endif
