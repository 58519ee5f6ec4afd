/* Matmul and attention on the CPU. They allocate nothing and cannot fail. */
#ifndef PLIANT_KERNELS_KERNELS_H
#define PLIANT_KERNELS_KERNELS_H

#include "base/pool.h"
#include "base/scalar.h"
#include "kernels/isa.h"

/* An operand. Absent if `data` is NULL. */
typedef struct {
    void *data;
    pli_dtype dtype;
    int rank;
    int64_t shape[PLI_MAX_RANK], strides[PLI_MAX_RANK];
} strided;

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

/* ---- Attention ---- */

/* The operands of the attention op, in order. */
enum {
    ATTENTION_QUERIES,       /* [batch, tokens, heads, d] */
    ATTENTION_KEYS,          /* [batch or pages, keys, kv heads, d] */
    ATTENTION_VALUES,        /* [batch or pages, keys, kv heads, dv] */
    ATTENTION_SCALE,         /* f32 scalar */
    ATTENTION_MASK,          /* bool [batch, heads, tokens, keys]; this and the rest are optional */
    ATTENTION_BIAS,          /* f32, the same shape */
    ATTENTION_QUERY_OFFSETS, /* i64 [rows + 1], with a batch of 1 */
    ATTENTION_KEY_OFFSETS,   /* i64 [rows + 1], likewise */
    ATTENTION_KEY_LENGTHS,   /* i64 [rows] */
    ATTENTION_PAGE_TABLE,    /* i64 [rows, pages of a row] */
    ATTENTION_OPERANDS,
};

typedef struct {
    strided operands[ATTENTION_OPERANDS];
    bool causal;
    int64_t window; /* 0 for none */
    float *result;  /* [batch, tokens, heads, dv] */
} attention_problem;

int64_t attention_workspace_floats(int64_t head_size);
void attention_run(const cpu_context *cpu, const attention_problem *problem);

#endif
