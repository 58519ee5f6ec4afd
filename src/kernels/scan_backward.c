/* Linear attention's backward kernel. A first scan keeps the state once in each chunk of tokens.
 * Then, from the last chunk to the first, a chunk's states are recomputed and its tokens are taken
 * in reverse. One task adds every term of a key head's gradients, so their order is fixed. */
#include "kernels/logits.h"
#include "kernels/scan.h"
#include "kernels/work.h"

#include <string.h>

typedef struct {
    block_scan scan;
    const kernel_problem *problem;
    int64_t row, block_floats;
    float *checkpoints; /* the state before each chunk but the first */
    float *states;      /* those before each token of a chunk */
    float *gradient;    /* of the state */
    float *unwanted;    /* for unwanted gradients; it is the unread state after a chunk */
    float residuals[SCAN_CHUNK][SCAN_MAX_COLUMNS];
    float projection[SCAN_MAX_COLUMNS]; /* the next token's key times `gradient` */
} backward_scan;

static state_block nth_block(const backward_scan *b, float *blocks, int64_t index) {
    return packed_block(&b->scan, blocks + index * b->block_floats);
}

/* Packs the block of an operand that has the shape of the states, or zeros if it is NULL. */
static state_block pack_operand(const block_scan *s, const strided *x, float *memory) {
    if (!x) return scan_pack(s, NULL, 0, 0, memory);
    return scan_pack(s, head_at(x, s->row, s->head) + s->column * x->strides[3], x->strides[2],
                     x->strides[3], memory);
}

static state_block state_before_chunk(const backward_scan *b, int64_t chunk) {
    return chunk > 0 ? nth_block(b, b->checkpoints, chunk - 1)
                     : pack_operand(&b->scan, optional_operand(b->problem, SCAN_STATES), b->states);
}

static void keep_checkpoints(backward_scan *b, int64_t chunks) {
    block_scan *s = &b->scan;
    state_block state = state_before_chunk(b, 0);
    scan_start(s, s->begin, state);
    for (int64_t i = 0; i < (chunks - 1) * SCAN_CHUNK; i++) {
        const state_block next = (i + 1) % SCAN_CHUNK
                                     ? nth_block(b, b->states, 0)
                                     : nth_block(b, b->checkpoints, i / SCAN_CHUNK);
        scan_advance(s, s->begin + i, state, next, NULL);
        state = next;
    }
}

/* The gradient's entries for a token and head, or NULL if it is not wanted. */
static float *gradient_at(const backward_scan *b, int operand, int64_t token, int64_t head) {
    const strided *x = &b->problem->operands[operand];
    float *result = b->problem->results[operand];
    return result ? result + (token * x->shape[1] + head) * (x->rank == 3 ? x->shape[2] : 1) : NULL;
}

static float dot_of(const isa *set, scan_vector a, scan_vector b, int64_t count) {
    if (a.stride == 1 && b.stride == 1) return set->dot(a.data, b.data, count);
    float sum = 0;
    for (int64_t i = 0; i < count; i++) sum += a.data[i * a.stride] * b.data[i * b.stride];
    return sum;
}

INLINE void prefetch_gradients(const backward_scan *b, int64_t token) {
    const block_scan *s = &b->scan;
    const float *dv = gradient_at(b, SCAN_VALUES, token, s->head);
    if (dv) prefetch_floats(dv + s->column, 1, s->width);
    for (int operand = SCAN_QUERIES; operand <= SCAN_KEYS; operand++)
        prefetch_floats(gradient_at(b, operand, token, s->key_head), 1, s->sizes.dk);
    if (b->problem->attrs[SCAN_COTANGENT_OF] == SCAN_OUTPUTS)
        prefetch_columns(s, SCAN_COTANGENT, token);
}

static void take_token_back(backward_scan *b, int64_t token, const float *state,
                            const float *residual) {
    const block_scan *s = &b->scan;
    const scan_vector query = key_head_at(s, SCAN_QUERIES, token),
                      key = key_head_at(s, SCAN_KEYS, token);
    const float beta = gate_at(s, SCAN_BETA, token),
                overlap = dot_of(s->isa, query, key, s->sizes.dk),
                recall = s->operands[SCAN_BETA].data ? -beta : 0;
    float cotangent[SCAN_MAX_COLUMNS] = {0}, update[SCAN_MAX_COLUMNS],
          update_gradient[SCAN_MAX_COLUMNS], recalled_gradient[SCAN_MAX_COLUMNS];
    if (b->problem->attrs[SCAN_COTANGENT_OF] == SCAN_OUTPUTS)
        scan_load_columns(s, SCAN_COTANGENT, token, cotangent);
    for (int j = 0; j < SCAN_MAX_COLUMNS; j++) {
        update[j] = beta * residual[j];
        update_gradient[j] = b->projection[j] + overlap * cotangent[j];
        recalled_gradient[j] = recall * update_gradient[j];
    }
    float *dq = gradient_at(b, SCAN_QUERIES, token, s->key_head),
          *dk = gradient_at(b, SCAN_KEYS, token, s->key_head),
          *dv = gradient_at(b, SCAN_VALUES, token, s->head),
          *dbeta = gradient_at(b, SCAN_BETA, token, s->head),
          *ddecay = gradient_at(b, SCAN_DECAY, token, s->head);
    const float decay_gradient = s->isa->scan->step_back(&(scan_backward_step){
        s->sizes.dk, state, b->gradient, gate_at(s, SCAN_DECAY, token), key, query,
        key_head_at(s, SCAN_KEYS, int_max(token - 1, s->begin)), update, cotangent,
        recalled_gradient, dq ? dq : b->unwanted, dk ? dk : b->unwanted, b->projection});
    if (dv) s->isa->scale(dv + s->column, update_gradient, beta, s->width);
    if (dbeta) *dbeta += s->isa->dot(update_gradient, residual, s->width);
    if (ddecay) *ddecay += decay_gradient;
}

static void take_chunk_back(backward_scan *b, int64_t chunk) {
    block_scan *s = &b->scan;
    const int64_t first = s->begin + chunk * SCAN_CHUNK,
                  count = int_min(SCAN_CHUNK, s->end - first);
    state_block states[SCAN_CHUNK + 1] = {state_before_chunk(b, chunk)};
    scan_start(s, first, states[0]);
    for (int64_t i = 0; i < count; i++) {
        states[i + 1] = nth_block(b, b->states, i + 1);
        scan_advance(s, first + i, states[i], states[i + 1], NULL);
        memcpy(b->residuals[i], s->residual, sizeof s->residual);
    }
    for (int64_t i = count - 1; i >= 0; i--) {
        prefetch_gradients(b, int_max(first + i - 1, s->begin));
        take_token_back(b, first + i, states[i].data, b->residuals[i]);
    }
}

static void take_block_back(backward_scan *b) {
    const block_scan *s = &b->scan;
    const bool from_final = b->problem->attrs[SCAN_COTANGENT_OF] == SCAN_FINAL_STATES;
    const state_block gradient =
        pack_operand(s, from_final ? &s->operands[SCAN_COTANGENT] : NULL, b->gradient);
    const int64_t chunks = ceil_div(s->end - s->begin, SCAN_CHUNK);
    if (chunks > 1) keep_checkpoints(b, chunks);
    if (chunks > 0)
        s->isa->scan->project(b->projection, key_head_at(s, SCAN_KEYS, s->end - 1), gradient,
                              s->sizes.dk);
    for (int64_t chunk = chunks - 1; chunk >= 0; chunk--) take_chunk_back(b, chunk);
    if (b->problem->results[SCAN_STATES])
        scan_store_block(s, b->problem->results[SCAN_STATES], b->row, gradient);
}

static void clear_gradient(const backward_scan *b, int operand, int64_t head, int64_t count) {
    const strided *offsets = &b->problem->operands[SCAN_OFFSETS];
    for (int64_t token = integer_entry(offsets, b->row);
         b->problem->results[operand] && token < integer_entry(offsets, b->row + 1); token++)
        memset(gradient_at(b, operand, token, head), 0, (size_t)count * sizeof(float));
}

static void take_key_head_back(const cpu_context *cpu, const kernel_problem *problem, int64_t task,
                               int64_t tasks, float *scratch) {
    const scan_sizes n = scan_sizes_of(problem);
    const int64_t row = task / n.key_heads, key_head = task % n.key_heads,
                  group = n.heads / n.key_heads, floats = n.dk * cpu->isa->scan->columns;
    /* The checkpoints follow the workers' blocks. A row has fewer than its tokens' share. */
    const int64_t first_checkpoint =
        int_min(tasks, SCAN_MAX_WORKERS) * SCAN_BACKWARD_BLOCKS +
        key_head * (problem->operands[SCAN_KEYS].shape[0] / SCAN_CHUNK) +
        integer_entry(&problem->operands[SCAN_OFFSETS], row) / SCAN_CHUNK;
    backward_scan b = {.problem = problem,
                       .row = row,
                       .block_floats = floats,
                       .checkpoints = problem->scratch + first_checkpoint * n.dk * SCAN_MAX_COLUMNS,
                       .gradient = scratch,
                       .states = scratch + floats,
                       .unwanted = scratch + (1 + SCAN_CHUNK) * floats};
    clear_gradient(&b, SCAN_QUERIES, key_head, n.dk);
    clear_gradient(&b, SCAN_KEYS, key_head, n.dk);
    clear_gradient(&b, SCAN_DECAY, key_head * group, group);
    clear_gradient(&b, SCAN_BETA, key_head * group, group);
    for (int64_t head = key_head * group; head < (key_head + 1) * group; head++)
        for (int64_t column = 0; column < n.dv; column += cpu->isa->scan->columns) {
            b.scan = scan_of(cpu, problem, row, head, column);
            take_block_back(&b);
        }
}

static void scan_backward_run(const cpu_context *cpu, const kernel_problem *problem) {
    const scan_sizes n = scan_sizes_of(problem);
    scan_run_tasks(cpu, problem, n.rows * n.key_heads, SCAN_BACKWARD_BLOCKS, take_key_head_back);
}

static void scan_backward_describe(kernel_work *work, const kernel_problem *problem) {
    scan_describe(work, problem);
    work->kind = "linear attention backward";
    work->flops *= 2;
    work->bytes *= 2;
}

const cpu_kernel linear_attention_backward_on_cpu = {.run = scan_backward_run,
                                                     .describe = scan_backward_describe};
