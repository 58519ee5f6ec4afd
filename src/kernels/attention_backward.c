/* The gradients of attention. Weights are computed again a block at a time, from the forward pass's
 * log sums, so the score matrix never exists. A task owns one kv head of one row, and so adds to
 * its gradients in a fixed order. */
#include "kernels/attention_rows.h"

#include "base/tensor.h"

#include <string.h>

enum { BLOCK_TOKENS = 96, BLOCK_FLOATS = BLOCK_TOKENS * LEFT_STRIDE };

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
} backward_job;

/* Some tokens of one head, against a range of keys in one tile. */
typedef struct {
    cpu_context cpu; /* this thread alone */
    const kernel_problem *problem;
    attention_row row;
    int64_t kv_head, head, token, count;
    key_range keys;
    float *weights, *slopes; /* [count, KEY_TILE]: probabilities, and the gradients of the scores */
    float shares[BLOCK_TOKENS]; /* each token's result times that result's gradient */
} backward_block;

int64_t attention_backward_workspace_floats(void) {
    return matmul_workspace_floats() + 2 * BLOCK_FLOATS;
}

static matrix rows_of(const strided *x, int64_t batch, int64_t first, int64_t count, int64_t head) {
    return (matrix){
        element_at(x->data, x->dtype,
                   batch * x->strides[0] + first * x->strides[1] + head * x->strides[2]),
        x->dtype,
        count,
        x->shape[3],
        x->strides[1],
        x->strides[3]};
}

static matrix token_rows(const backward_block *b, int which) {
    return rows_of(&b->problem->operands[which], b->row.batch, b->token, b->count, b->head);
}

static int64_t key_batch(const backward_block *b) {
    return optional_operand(b->problem, ATTENTION_KEY_OFFSETS) ? 0 : b->row.index;
}

static matrix key_rows(const backward_block *b, int which) {
    return rows_of(&b->problem->operands[which], key_batch(b), b->row.first_key + b->keys.begin,
                   b->keys.end - b->keys.begin, b->kv_head);
}

static matrix block_matrix(const backward_block *b, const float *values) {
    return (matrix){values + b->keys.begin % KEY_TILE, PLI_F32,     b->count,
                    b->keys.end - b->keys.begin,       LEFT_STRIDE, 1};
}

static float entry_of(const matrix *m, int64_t row, int64_t column) {
    int64_t index = row * m->row_stride + column * m->column_stride;
    return m->dtype == PLI_F32 ? ((const float *)m->data)[index]
                               : (float)scalar_load(m->data, m->dtype, index).real;
}

/* ---- Adding coefficients times rows to a gradient ---- */

typedef struct {
    const isa *set;
    matrix coefficients, rows;
    float *gradient;
    int64_t stride;
} gradient_sum;

/* Masked terms have a zero coefficient, which fails to hide a NaN or an infinity. When one shows,
 * the row is summed again without them. */
static void add_block(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                      int64_t column_end, const float *block, int64_t block_stride) {
    const gradient_sum *sum = context;
    for (int64_t row = row_begin; row < row_end; row++, block += block_stride) {
        float *gradient = sum->gradient + row * sum->stride;
        if (!sum->set->has_nan(block, column_end - column_begin)) {
            sum->set->add(gradient + column_begin, block, column_end - column_begin);
            continue;
        }
        for (int64_t k = 0; k < sum->rows.rows; k++) {
            float coefficient = entry_of(&sum->coefficients, row, k);
            for (int64_t column = column_begin; coefficient != 0 && column < column_end; column++)
                gradient[column] += coefficient * entry_of(&sum->rows, k, column);
        }
    }
}

/* The gradient has the shape of operand `which`, and is row-major. */
static void add_to_gradient(const backward_block *b, int which, matrix coefficients, matrix rows) {
    const int64_t *shape = b->problem->operands[which].shape;
    float *gradient = b->problem->results[which];
    if (!gradient) return;
    int64_t first =
        which == ATTENTION_QUERIES
            ? (b->row.batch * shape[1] + b->token) * shape[2] + b->head
            : (key_batch(b) * shape[1] + b->row.first_key + b->keys.begin) * shape[2] + b->kv_head;
    gradient_sum sum = {b->cpu.isa, coefficients, rows, gradient + first * shape[3],
                        shape[2] * shape[3]};
    matmul_matrices(&b->cpu, coefficients, rows, add_block, &sum);
}

/* ---- One block ---- */

static void find_shares(backward_block *b) {
    const isa *set = b->cpu.isa;
    matrix results = token_rows(b, ATTENTION_GIVEN_RESULT),
           cotangents = token_rows(b, ATTENTION_GIVEN_COTANGENT);
    for (int64_t i = 0; i < b->count; i++) {
        if (results.column_stride == 1 && cotangents.column_stride == 1) {
            b->shares[i] = set->dot((const float *)results.data + i * results.row_stride,
                                    (const float *)cotangents.data + i * cotangents.row_stride,
                                    results.columns);
            continue;
        }
        b->shares[i] = 0;
        for (int64_t d = 0; d < results.columns; d++)
            b->shares[i] += entry_of(&results, i, d) * entry_of(&cotangents, i, d);
    }
}

/* On entry `weights` has q.k, and `slopes` the cotangent dotted with each value. */
static void differentiate_softmax(const backward_block *b, int64_t i) {
    const kernel_problem *problem = b->problem;
    const strided *log_sums = &problem->operands[ATTENTION_GIVEN_LOG_SUMS];
    attention_query query = {&b->row, b->token + i, b->head};
    float *weights = b->weights + i * LEFT_STRIDE, *slopes = b->slopes + i * LEFT_STRIDE,
          undropped[KEY_TILE];
    int64_t first = b->keys.begin % KEY_TILE, count = b->keys.end - b->keys.begin;
    weigh_scores(b->cpu.isa, problem, query, b->keys, weights,
                 element_at(log_sums->data, PLI_F32,
                            b->row.batch * log_sums->strides[0] +
                                query.token * log_sums->strides[1] +
                                b->head * log_sums->strides[2]));
    const float *probabilities = weights + first;
    if (optional_operand(problem, ATTENTION_DROPOUT)) {
        probabilities = memcpy(undropped, probabilities, (size_t)count * sizeof(float));
        drop_weights(b->cpu.isa, problem, query, b->keys, weights);
    }
    float scale = *(const float *)problem->operands[ATTENTION_SCALE].data,
          *bias_gradient = problem->results[ATTENTION_BIAS_GRADIENT];
    b->cpu.isa->softmax_slopes(slopes + first, weights + first, probabilities, b->shares[i],
                               bias_gradient ? 1 : scale, count);
    if (!bias_gradient) return;
    const int64_t *shape = problem->operands[ATTENTION_BIAS].shape;
    bias_gradient += ((b->row.batch * shape[1] + b->head) * shape[2] + query.token) * shape[3] +
                     b->row.first_key + b->keys.begin;
    for (int64_t key = 0; key < count; key++) {
        bias_gradient[key] = slopes[first + key];
        slopes[first + key] *= scale;
    }
}

static void differentiate_tile(backward_block *b) {
    matrix queries = token_rows(b, ATTENTION_QUERIES),
           cotangents = token_rows(b, ATTENTION_GIVEN_COTANGENT),
           keys = key_rows(b, ATTENTION_KEYS);
    int64_t first = b->keys.begin % KEY_TILE;
    matmul_into(&b->cpu, queries, transposed(keys), b->weights + first, LEFT_STRIDE, false);
    matmul_into(&b->cpu, cotangents, transposed(key_rows(b, ATTENTION_VALUES)), b->slopes + first,
                LEFT_STRIDE, false);
    for (int64_t i = 0; i < b->count; i++) differentiate_softmax(b, i);
    add_to_gradient(b, ATTENTION_QUERIES, block_matrix(b, b->slopes), keys);
    add_to_gradient(b, ATTENTION_KEYS, transposed(block_matrix(b, b->slopes)), queries);
    add_to_gradient(b, ATTENTION_VALUES, transposed(block_matrix(b, b->weights)), cotangents);
}

static void head_task(void *context, int64_t task, int thread) {
    const backward_job *job = context;
    const kernel_problem *problem = job->problem;
    int64_t rows = attention_row_count(problem),
            group = problem->operands[ATTENTION_QUERIES].shape[2] /
                    problem->operands[ATTENTION_KEYS].shape[2];
    backward_block b = {.cpu = {job->cpu->isa, NULL, workspace_of(job->cpu, thread), 0},
                        .problem = problem,
                        .row = describe_row(problem, task % rows),
                        .kv_head = task / rows};
    b.weights = b.cpu.workspace + matmul_workspace_floats();
    b.slopes = b.weights + BLOCK_FLOATS;
    int64_t blocks = ceil_div(b.row.tokens, BLOCK_TOKENS);
    for (b.head = b.kv_head * group; b.head < (b.kv_head + 1) * group; b.head++)
        for (int64_t block = 0; block < blocks; block++) {
            int64_t first = part_begin(b.row.tokens, 1, blocks, block);
            b.token = b.row.first_token + first;
            b.count = part_begin(b.row.tokens, 1, blocks, block + 1) - first;
            find_shares(&b);
            key_range all = visible_keys(problem, &b.row, b.token, b.token + b.count - 1);
            for (int64_t tile = all.begin / KEY_TILE;
                 all.begin < all.end && tile * KEY_TILE < all.end; tile++) {
                b.keys = within_tile(all, tile);
                differentiate_tile(&b);
            }
        }
}

void attention_backward_run(const cpu_context *cpu, const kernel_problem *problem) {
    for (int i = 0; i < ATTENTION_GRADIENTS; i++) {
        const int64_t *shape =
            problem->operands[i == ATTENTION_BIAS_GRADIENT ? ATTENTION_BIAS : i].shape;
        if (problem->results[i])
            memset(problem->results[i], 0,
                   (size_t)(shape[0] * shape[1] * shape[2] * shape[3]) * sizeof(float));
    }
    pool_run(cpu->pool, attention_row_count(problem) * problem->operands[ATTENTION_KEYS].shape[2],
             head_task, &(backward_job){cpu, problem});
}
