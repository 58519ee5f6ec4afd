/* What linear attention's forward and backward kernels share: the scan of one block of one head's
 * state along one row's tokens. */
#ifndef PLIANT_KERNELS_SCAN_H
#define PLIANT_KERNELS_SCAN_H

#include "base/memory.h"
#include "kernels/kernels.h"
#include "kernels/scan_kernels.h"
#include "kernels/unrolling.h"

typedef struct {
    int64_t rows, key_heads, heads, dk, dv;
} scan_sizes;

scan_sizes scan_sizes_of(const kernel_problem *problem);

typedef struct {
    const isa *isa;
    const strided *operands;
    scan_sizes sizes;
    int64_t begin, end; /* the row's tokens */
    int64_t row, key_head, head;
    int64_t column, width; /* a block that is narrower than the microkernels' is padded with 0 */
    state_block prefetch;  /* what the thread will read after the last token, if that is known */
    bool streams;          /* whether the last token's state is written past the caches */

    float projection[SCAN_MAX_COLUMNS]; /* the next token's key times the state */
    float residual[SCAN_MAX_COLUMNS];   /* the last token's value, less what the state recalled */
} block_scan;

block_scan scan_of(const cpu_context *cpu, const kernel_problem *problem, int64_t row, int64_t head,
                   int64_t column);

/* The start of x[token, head]. */
static inline const float *head_at(const strided *x, int64_t token, int64_t head) {
    return (const float *)x->data + token * x->strides[0] + head * x->strides[1];
}

static inline scan_vector key_head_at(const block_scan *s, int operand, int64_t token) {
    const strided *x = &s->operands[operand];
    return (scan_vector){head_at(x, token, s->key_head), x->strides[2]};
}

static inline float gate_at(const block_scan *s, int operand, int64_t token) {
    return s->operands[operand].data ? *head_at(&s->operands[operand], token, s->head) : 1;
}

static inline state_block packed_block(const block_scan *s, float *memory) {
    return (state_block){memory, s->isa->scan->columns};
}

/* A head's tokens lie too far apart for the hardware to prefetch them. These are inlined by force,
 * since GCC drops a call to a function that only prefetches. */
INLINE void prefetch_floats(const float *data, int64_t stride, int64_t count) {
    for (int64_t i = 0; data && stride == 1 && i < count; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch(data + i);
}

INLINE void prefetch_columns(const block_scan *s, int operand, int64_t token) {
    const strided *x = &s->operands[operand];
    prefetch_floats(head_at(x, token, s->head) + s->column * x->strides[2], x->strides[2],
                    s->width);
}

/* The block's columns of a token, in an operand that has the shape of the values. */
void scan_load_columns(const block_scan *s, int operand, int64_t token, float *columns);

/* Packs a block that starts at `data`, or zeros if that is NULL. */
state_block scan_pack(const block_scan *s, const float *data, int64_t row_stride,
                      int64_t column_stride, float *memory);

/* Copies a block to its place in row-major states. */
void scan_store_block(const block_scan *s, float *states, int64_t slot, state_block block);

/* Prepares to take `token`, from this state. */
void scan_start(block_scan *s, int64_t token, state_block state);

/* Takes `token`, and prepares for the next. `output` is NULL, or has room for a whole block's. */
void scan_advance(block_scan *s, int64_t token, state_block from, state_block to, float *output);

/* Runs tasks in parallel. Each is lent `blocks` blocks of the problem's scratch. */
typedef void scan_task(const cpu_context *cpu, const kernel_problem *problem, int64_t task,
                       int64_t tasks, float *scratch);
void scan_run_tasks(const cpu_context *cpu, const kernel_problem *problem, int64_t tasks,
                    int64_t blocks, scan_task *run);

void scan_describe(kernel_work *work, const kernel_problem *problem);

#endif
