/* Linear attention's forward kernel. Tokens are taken in order, each by the same operations, so no
 * split of tokens, rows or columns changes a bit. */
#include "kernels/scan.h"

#include "kernels/logits.h"
#include "kernels/work.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum {
    WORKER_ELEMENTS = 32 << 10,
    STREAMED_ELEMENTS = 256 << 10,
    TASKS_PER_THREAD = 4,
    PREFETCH_TOKENS = 2
};

scan_sizes scan_sizes_of(const kernel_problem *problem) {
    const int64_t *k = problem->operands[SCAN_KEYS].shape,
                  *v = problem->operands[SCAN_VALUES].shape;
    return (scan_sizes){problem->operands[SCAN_OFFSETS].shape[0] - 1, k[1], v[1], k[2], v[2]};
}

block_scan scan_of(const cpu_context *cpu, const kernel_problem *problem, int64_t row, int64_t head,
                   int64_t column) {
    const scan_sizes sizes = scan_sizes_of(problem);
    return (block_scan){.isa = cpu->isa,
                        .operands = problem->operands,
                        .sizes = sizes,
                        .row = row,
                        .begin = integer_entry(&problem->operands[SCAN_OFFSETS], row),
                        .end = integer_entry(&problem->operands[SCAN_OFFSETS], row + 1),
                        .key_head = head / (sizes.heads / sizes.key_heads),
                        .head = head,
                        .column = column,
                        .width = int_min(cpu->isa->scan->columns, sizes.dv - column)};
}

/* ---- Moving blocks ---- */

void scan_load_columns(const block_scan *s, int operand, int64_t token, float *columns) {
    const int64_t stride = s->operands[operand].strides[2];
    const float *source = head_at(&s->operands[operand], token, s->head) + s->column * stride;
    if (stride == 1)
        memcpy(columns, source, (size_t)s->width * sizeof *columns);
    else
        for (int64_t j = 0; j < s->width; j++) columns[j] = source[j * stride];
}

state_block scan_pack(const block_scan *s, const float *data, int64_t row_stride,
                      int64_t column_stride, float *memory) {
    const state_block block = packed_block(s, memory);
    if (!data || s->width < block.stride)
        memset(memory, 0, (size_t)(s->sizes.dk * block.stride) * sizeof *memory);
    if (data)
        s->isa->copy(memory, block.stride,
                     &(matrix){data, PLI_F32, s->sizes.dk, s->width, row_stride, column_stride});
    return block;
}

static state_block block_in(const block_scan *s, float *states, int64_t slot) {
    const int64_t head = slot * s->sizes.heads + s->head;
    return (state_block){states + head * s->sizes.dk * s->sizes.dv + s->column, s->sizes.dv};
}

void scan_store_block(const block_scan *s, float *states, int64_t slot, state_block block) {
    const state_block to = block_in(s, states, slot);
    for (int64_t i = 0; to.data != block.data && i < s->sizes.dk; i++)
        memcpy(to.data + i * to.stride, block.data + i * block.stride,
               (size_t)s->width * sizeof(float));
}

/* ---- Tokens ---- */

void scan_start(block_scan *s, int64_t token, state_block state) {
    if (s->operands[SCAN_BETA].data)
        s->isa->scan->project(s->projection, key_head_at(s, SCAN_KEYS, token), state, s->sizes.dk);
}

INLINE void prefetch_token(const block_scan *s, int64_t token) {
    for (int operand = SCAN_QUERIES; operand <= SCAN_KEYS; operand++) {
        const scan_vector x = key_head_at(s, operand, token);
        prefetch_floats(x.data, x.stride, s->sizes.dk);
    }
    prefetch_columns(s, SCAN_VALUES, token);
}

void scan_advance(block_scan *s, int64_t token, state_block from, state_block to, float *output) {
    const bool is_last = token + 1 == s->end, recalls = s->operands[SCAN_BETA].data,
               projects = recalls && !is_last;
    const float decay = gate_at(s, SCAN_DECAY, token), beta = gate_at(s, SCAN_BETA, token);
    float update[SCAN_MAX_COLUMNS];
    if (token + PREFETCH_TOKENS < s->end) prefetch_token(s, token + PREFETCH_TOKENS);
    scan_load_columns(s, SCAN_VALUES, token, s->residual);
    if (recalls)
        for (int j = 0; j < SCAN_MAX_COLUMNS; j++) s->residual[j] -= decay * s->projection[j];
    for (int j = 0; j < SCAN_MAX_COLUMNS; j++) update[j] = beta * s->residual[j];
    s->isa->scan->step(&(scan_step){
        s->sizes.dk, from, to, decay, key_head_at(s, SCAN_KEYS, token),
        key_head_at(s, SCAN_QUERIES, token), key_head_at(s, SCAN_KEYS, token + projects), update,
        output, projects ? s->projection : NULL, is_last ? s->prefetch : (state_block){0},
        is_last && s->streams});
}

/* ---- Threads ---- */

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    int64_t tasks, scratch_floats;
    scan_task *run;
    atomic_int_fast64_t next;
} scan_job;

static void run_worker(void *context, int64_t worker, int thread) {
    (void)thread;
    scan_job *job = context;
    for (int64_t task; (task = atomic_fetch_add(&job->next, 1)) < job->tasks;)
        job->run(job->cpu, job->problem, task, job->tasks,
                 job->problem->scratch + worker * job->scratch_floats);
}

void scan_run_tasks(const cpu_context *cpu, const kernel_problem *problem, int64_t tasks,
                    int64_t blocks, scan_task *run) {
    const scan_sizes n = scan_sizes_of(problem);
    const double elements = (double)(problem->operands[SCAN_VALUES].shape[0] + n.rows) *
                            (double)n.heads * (double)n.dk * (double)n.dv;
    const int64_t threads = elements < WORKER_ELEMENTS ? 1 : pool_threads(cpu->pool);
    pool_run(cpu->pool, int_min(int_min(tasks, threads), SCAN_MAX_WORKERS), run_worker,
             &(scan_job){cpu, problem, tasks, blocks * n.dk * SCAN_MAX_COLUMNS, run, 0});
}

/* ---- The forward kernel ---- */

static int64_t slot_of(const kernel_problem *problem, int operand, int64_t row) {
    const strided *slots = optional_operand(problem, operand);
    return slots ? integer_entry(slots, row) : row;
}

/* The block of the row's first state, where it lies. Its data is NULL if the row starts from 0. */
static state_block stored_block(const block_scan *s, const kernel_problem *problem) {
    float *states = problem->operands[SCAN_STATES].data;
    const int64_t slot = states ? slot_of(problem, SCAN_READ_SLOTS, s->row) : -1;
    return slot >= 0 ? block_in(s, states, slot) : (state_block){0};
}

/* An ordinary store first reads the line that it overwrites. That is a waste for states that are
 * too large to stay in the cache until the next call. */
static bool should_stream(const block_scan *s, const kernel_problem *problem, state_block to) {
    const scan_sizes n = s->sizes;
    return optional_operand(problem, SCAN_WRITE_SLOTS) &&
           n.rows * n.heads * n.dk * n.dv >= STREAMED_ELEMENTS &&
           to.data != stored_block(s, problem).data &&
           ((uintptr_t)to.data | (uintptr_t)to.stride * sizeof(float)) % CACHE_LINE == 0;
}

/* The first token reads a whole block where it lies, and the last writes it where it belongs, so
 * decoding copies nothing. In between it is packed, to spread over the sets of the L1 cache. */
static void scan_block(block_scan *s, const kernel_problem *problem, float *scratch) {
    float *outputs = problem->results[SCAN_OUTPUTS], *final = problem->results[SCAN_FINAL_STATES],
          output[SCAN_MAX_COLUMNS];
    const int64_t write = final ? slot_of(problem, SCAN_WRITE_SLOTS, s->row) : -1;
    const scan_sizes n = s->sizes;
    const bool is_whole = s->width == s->isa->scan->columns;
    state_block state = stored_block(s, problem);
    if (!state.data || !is_whole) state = scan_pack(s, state.data, state.stride, 1, scratch);
    s->streams = write >= 0 && is_whole && should_stream(s, problem, block_in(s, final, write));
    if (s->begin < s->end) scan_start(s, s->begin, state);
    for (int64_t token = s->begin; token < s->end; token++) {
        const state_block next = token + 1 == s->end && write >= 0 && is_whole
                                     ? block_in(s, final, write)
                                     : packed_block(s, scratch);
        float *result = outputs ? outputs + (token * n.heads + s->head) * n.dv + s->column : NULL;
        prefetch_floats(result, 1, s->width);
        scan_advance(s, token, state, next, is_whole ? result : output);
        if (result && !is_whole) memcpy(result, output, (size_t)s->width * sizeof *output);
        state = next;
    }
    if (write >= 0) scan_store_block(s, final, write, state);
}

/* Blocks are numbered by head, then row, then column, so that equal runs of them are about equal
 * work even if the rows differ in length. */
static block_scan nth_scan(const cpu_context *cpu, const kernel_problem *problem, int64_t index) {
    const scan_sizes n = scan_sizes_of(problem);
    const int64_t columns = cpu->isa->scan->columns, across = ceil_div(n.dv, columns);
    return scan_of(cpu, problem, index / across % n.rows, index / across / n.rows,
                   index % across * columns);
}

static int64_t block_count(const cpu_context *cpu, const kernel_problem *problem) {
    const scan_sizes n = scan_sizes_of(problem);
    return n.heads * n.rows * ceil_div(n.dv, cpu->isa->scan->columns);
}

static void scan_blocks(const cpu_context *cpu, const kernel_problem *problem, int64_t task,
                        int64_t tasks, float *scratch) {
    const int64_t count = block_count(cpu, problem), end = part_begin(count, 1, tasks, task + 1);
    for (int64_t index = part_begin(count, 1, tasks, task); index < end; index++) {
        block_scan s = nth_scan(cpu, problem, index);
        if (index + 1 < end) {
            const block_scan next = nth_scan(cpu, problem, index + 1);
            s.prefetch = stored_block(&next, problem);
        }
        scan_block(&s, problem, scratch);
    }
}

/* Memory bounds decoding, so there each thread gets one long run, which it can prefetch. */
static void scan_run(const cpu_context *cpu, const kernel_problem *problem) {
    const bool decodes = problem->operands[SCAN_VALUES].shape[0] <= scan_sizes_of(problem).rows;
    const int64_t tasks = (int64_t)(decodes ? 1 : TASKS_PER_THREAD) * pool_threads(cpu->pool);
    scan_run_tasks(cpu, problem, int_min(tasks, block_count(cpu, problem)), 1, scan_blocks);
}

void scan_describe(kernel_work *work, const kernel_problem *problem) {
    const strided *x = problem->operands;
    const scan_sizes n = scan_sizes_of(problem);
    const double state = (double)n.heads * (double)n.dk * (double)n.dv;
    work->kind = "linear attention";
    work->flops = (x[SCAN_BETA].data ? 7 : 5) * (double)x[SCAN_VALUES].shape[0] * state;
    work->bytes = 2 * (work_bytes(&x[SCAN_KEYS]) + work_bytes(&x[SCAN_VALUES])) +
                  (x[SCAN_STATES].data ? 2 * (double)n.rows * state * sizeof(float) : 0);
    snprintf(work->form, sizeof work->form, "%" PRId64 " x %" PRId64 " x %" PRId64 " x %" PRId64,
             x[SCAN_VALUES].shape[0], n.heads, n.dk, n.dv);
}

const cpu_kernel linear_attention_on_cpu = {.run = scan_run, .describe = scan_describe};
