/* The tuned CPU kernels. They allocate nothing and cannot fail. */
#ifndef PLIANT_KERNELS_KERNELS_H
#define PLIANT_KERNELS_KERNELS_H

#include "base/pool.h"
#include "base/scalar.h"
#include "kernels/isa.h"
#include "kernels/kernel_ops.h"
#include "kernels/quantized.h"

/* An operand of a kernel. It is absent if `data` is NULL. */
typedef struct {
    void *data;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];

    /* A matmul's right operand and a loss's weight may be packed in panels, which split the last
     * axis or the one before it. That axis's stride then applies within a panel. */
    int64_t panel_stride;
    bool panels_cross_rows;
    weight_format format; /* if not 0, `dtype` is f32 and the strides mean nothing */

    /* For a window of a matrix whose panels cross rows: the rows of its first panel that come
     * before it, and the columns of the matrix that are outside it. */
    int64_t skipped_rows, skipped_columns;
} strided;

static inline strided strided_matrix(matrix m) {
    return (strided){(void *)m.data,
                     m.dtype,
                     2,
                     {m.rows, m.columns},
                     {m.row_stride, m.column_stride},
                     .panel_stride = PANEL * m.column_stride};
}

/* A matrix with plain strides can be read as panels along either axis. Kernels prefer panels of
 * columns. */
static inline strided prefer_column_panels(strided m) {
    if (m.panels_cross_rows && !m.format && m.panel_stride == PANEL * m.strides[0]) {
        m.panels_cross_rows = false;
        m.panel_stride = PANEL * m.strides[1];
    }
    return m;
}

static inline strided strided_transpose(const strided *m) {
    return prefer_column_panels((strided){m->data,
                                          m->dtype,
                                          2,
                                          {m->shape[1], m->shape[0]},
                                          {m->strides[1], m->strides[0]},
                                          m->panel_stride,
                                          !m->panels_cross_rows,
                                          .format = m->format});
}

static inline void *element_at(const void *data, pli_dtype dtype, int64_t index) {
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

/* What a task needs to run a parallel kernel on its own thread. That thread's area serves as the
 * shared one too, so a kernel must keep the two apart within an area, as matmul does. */
static inline cpu_context cpu_of_thread(const cpu_context *cpu, int thread) {
    return (cpu_context){.isa = cpu->isa, .workspace = workspace_of(cpu, thread)};
}

/* Splits `total` into `parts` nearly equal runs of whole units, and returns where run `index`
 * begins. */
static inline int64_t part_begin(int64_t total, int64_t unit, int64_t parts, int64_t index) {
    return int_min(total, ceil_div(total, unit) * index / parts * unit);
}

/* ---- Matmul ---- */

/* Receives each finished block of the product while it is still in cache. Rows are numbered across
 * batches. */
typedef void matmul_epilogue(void *context, int64_t row_begin, int64_t row_end,
                             int64_t column_begin, int64_t column_end, const float *block,
                             int64_t block_stride);

typedef struct {
    strided left;     /* [batch..., rows, depth] */
    strided right;    /* [batch..., depth, columns] */
    bool allows_bf16; /* the matrix unit may round operands that are not bf16 */
    matmul_epilogue *epilogue;
    void *context;
} matmul_problem;

enum { MATMUL_MAX_JOINED = 8 };

int64_t matmul_workspace_floats(void);

/* Runs matmuls that share their left operand. An epilogue may read what an earlier one wrote at the
 * same row and column, provided that both products have the same number of columns. */
void matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count);

/* Runs one 2-D matmul without an epilogue, and stores or adds the product to row-major memory. */
void matmul_into(const cpu_context *cpu, matmul_problem problem, float *result, int64_t stride,
                 bool add);

/* ---- Kernels that are whole ops. Their operands are described in kernels/kernel_ops.h. ---- */

typedef struct {
    strided operands[KERNEL_MAX_OPERANDS];
    int64_t attrs[KERNEL_MAX_ATTRS];
    float *results[KERNEL_MAX_RESULTS]; /* row-major; NULL if not wanted */
    float *scratch;
} kernel_problem;

static inline const strided *optional_operand(const kernel_problem *problem, int which) {
    return problem->operands[which].data ? &problem->operands[which] : NULL;
}

typedef struct {
    const char *name;
    int operands, attrs, results;
} kernel_signature;

extern const kernel_signature kernel_signatures[KERNEL_COUNT];

typedef struct kernel_work kernel_work;

typedef struct {
    void (*run)(const cpu_context *cpu, const kernel_problem *problem);
    /* Optional. It refines the estimate that kernel_describe has filled in: see kernels/work.h. */
    void (*describe)(kernel_work *work, const kernel_problem *problem);
} cpu_kernel;

#define DECLARE_CPU_KERNEL(name, ...) extern const cpu_kernel name##_on_cpu;
KERNEL_OPS(DECLARE_CPU_KERNEL)

extern const cpu_kernel *const cpu_kernels[KERNEL_COUNT];

int64_t patch_workspace_floats(void); /* it includes matmul's */
int64_t attention_workspace_floats(int64_t head_size);
int64_t attention_backward_workspace_floats(int64_t head_size);

#endif
