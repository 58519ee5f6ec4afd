/* Linear attention's forward kernel. Tokens are taken in order, each by the same operations, so no
 * split of tokens, rows or columns changes a bit. */
#include "kernels/scan.h"

#include "base/memory.h"
#include "kernels/logits.h"
#include "kernels/work.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>

enum { WORKER_ELEMENTS = 32 << 10, TASKS_PER_THREAD = 4, PREFETCH_TOKENS = 2 };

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

state_block scan_load_block(const block_scan *s, const strided *states, int64_t slot,
                            float *memory) {
    const state_block block = packed_block(s, memory);
    if (!states || s->width < block.stride)
        memset(memory, 0, (size_t)(s->sizes.dk * block.stride) * sizeof *memory);
    if (states)
        s->isa->copy(memory, block.stride,
                     &(matrix){head_at(states, slot, s->head) + s->column * states->strides[3],
                               PLI_F32, s->sizes.dk, s->width, states->strides[2],
                               states->strides[3]});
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

static void prefetch_floats(const float *data, int64_t stride, int64_t count) {
    for (int64_t i = 0; stride == 1 && i < count; i += CACHE_LINE / sizeof(float))
        __builtin_prefetch(data + i);
}

/* A head's tokens lie too far apart for the hardware to prefetch them. */
static void prefetch_token(const block_scan *s, int64_t token) {
    const strided *v = &s->operands[SCAN_VALUES];
    for (int operand = SCAN_QUERIES; operand <= SCAN_KEYS; operand++) {
        const scan_vector x = key_head_at(s, operand, token);
        prefetch_floats(x.data, x.stride, s->sizes.dk);
    }
    prefetch_floats(head_at(v, token, s->head) + s->column * v->strides[2], v->strides[2],
                    s->width);
}

void scan_advance(block_scan *s, int64_t token, state_block from, state_block to, float *output) {
    const bool recalls = s->operands[SCAN_BETA].data, projects = recalls && token + 1 < s->end;
    const float decay = gate_at(s, SCAN_DECAY, token), beta = gate_at(s, SCAN_BETA, token);
    float update[SCAN_MAX_COLUMNS];
    if (token + PREFETCH_TOKENS < s->end) prefetch_token(s, token + PREFETCH_TOKENS);
    scan_load_columns(s, SCAN_VALUES, token, s->residual);
    if (recalls)
        for (int j = 0; j < SCAN_MAX_COLUMNS; j++) s->residual[j] -= decay * s->projection[j];
    for (int j = 0; j < SCAN_MAX_COLUMNS; j++) update[j] = beta * s->residual[j];
    s->isa->scan->step(&(scan_step){s->sizes.dk, from, to, decay, key_head_at(s, SCAN_KEYS, token),
                                    key_head_at(s, SCAN_QUERIES, token),
                                    key_head_at(s, SCAN_KEYS, token + projects), update, output,
                                    projects ? s->projection : NULL});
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

/* The first token reads a whole block where it lies, and the last writes it where it belongs, so
 * decoding copies nothing. In between it is packed, to spread over the sets of the L1 cache. */
static void scan_block(block_scan *s, const kernel_problem *problem, int64_t row, float *scratch) {
    float *states = problem->operands[SCAN_STATES].data, *outputs = problem->results[SCAN_OUTPUTS],
          *final = problem->results[SCAN_FINAL_STATES], output[SCAN_MAX_COLUMNS];
    const int64_t read = states ? slot_of(problem, SCAN_READ_SLOTS, row) : -1,
                  write = final ? slot_of(problem, SCAN_WRITE_SLOTS, row) : -1;
    const scan_sizes n = s->sizes;
    const bool is_whole = s->width == s->isa->scan->columns;
    const strided pool = {states, .strides = {n.heads * n.dk * n.dv, n.dk * n.dv, n.dv, 1}};
    state_block state = read >= 0 && is_whole
                            ? block_in(s, states, read)
                            : scan_load_block(s, read >= 0 ? &pool : NULL, read, scratch);
    if (s->begin < s->end) scan_start(s, s->begin, state);
    for (int64_t token = s->begin; token < s->end; token++) {
        const state_block next = token + 1 == s->end && write >= 0 && is_whole
                                     ? block_in(s, final, write)
                                     : packed_block(s, scratch);
        scan_advance(s, token, state, next, output);
        state = next;
        if (outputs)
            memcpy(outputs + (token * n.heads + s->head) * n.dv + s->column, output,
                   (size_t)s->width * sizeof *output);
    }
    if (write >= 0) scan_store_block(s, final, write, state);
}

static void scan_part(const cpu_context *cpu, const kernel_problem *problem, int64_t task,
                      int64_t tasks, float *scratch) {
    const scan_sizes n = scan_sizes_of(problem);
    const int64_t parts = tasks / (n.rows * n.heads), part = task % parts,
                  row = task / parts / n.heads, columns = cpu->isa->scan->columns;
    for (int64_t column = part_begin(n.dv, columns, parts, part);
         column < part_begin(n.dv, columns, parts, part + 1); column += columns) {
        block_scan s = scan_of(cpu, problem, row, task / parts % n.heads, column);
        scan_block(&s, problem, row, scratch);
    }
}

/* A head's columns are split among threads only if there are too few heads to go round. */
static void scan_run(const cpu_context *cpu, const kernel_problem *problem) {
    const scan_sizes n = scan_sizes_of(problem);
    const int64_t heads = n.rows * n.heads;
    if (heads == 0) return;
    const int64_t parts = int_min(ceil_div(n.dv, cpu->isa->scan->columns),
                                  ceil_div(TASKS_PER_THREAD * pool_threads(cpu->pool), heads));
    scan_run_tasks(cpu, problem, heads * parts, 1, scan_part);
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
