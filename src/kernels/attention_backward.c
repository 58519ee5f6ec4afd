/* Attention's backward pass, as in FlashAttention. The weights are recomputed a block at a time
 * from the forward pass's log-sum-exp, so the score matrix is never stored. A task owns one kv head
 * of one row, and so adds to its gradients in a fixed order. */
#include "kernels/attention_backward.h"
#include "kernels/work.h"

#include "base/memory.h"
#include "base/tensor.h"

#include <string.h>

enum { BLOCK_TOKENS = 8 * SLICE_ROWS, BLOCK_FLOATS = BLOCK_TOKENS * LEFT_STRIDE };

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
} backward_job;

static int64_t token_floats(int64_t size) { return BLOCK_TOKENS / SLICE_ROWS * slice_floats(size); }

int64_t attention_backward_workspace_floats(int64_t head_size) {
    return int_max(unit_backward_floats(head_size), 2 * BLOCK_FLOATS + 4 * token_floats(head_size) +
                                                        slice_floats(head_size) +
                                                        3 * tile_buffer_floats(head_size));
}

static void lay_out(backward_block *b, float *memory) {
    b->queries.size = b->problem->operands[ATTENTION_KEYS].shape[3];
    b->cotangents.size = b->problem->operands[ATTENTION_VALUES].shape[3];
    int64_t size = int_max(b->queries.size, b->cotangents.size);
    b->weights = memory;
    b->score_gradients = b->weights + BLOCK_FLOATS;
    b->queries.slices = b->score_gradients + BLOCK_FLOATS;
    b->queries.rows = b->queries.slices + token_floats(size);
    b->cotangents.slices = b->queries.rows + token_floats(size);
    b->cotangents.rows = b->cotangents.slices + token_floats(size);
    b->sums = b->cotangents.rows + token_floats(size);
    for (int i = 0; i < COUNT_OF(b->buffers); i++)
        b->buffers[i] = b->sums + slice_floats(size) + i * tile_buffer_floats(size);
}

static float entry_of(const matrix *m, int64_t row, int64_t column) {
    int64_t index = row * m->row_stride + column * m->column_stride;
    return m->dtype == PLI_F32 ? ((const float *)m->data)[index]
                               : (float)scalar_load(m->data, m->dtype, index).real;
}

/* ---- Adding coefficients times rows to a gradient ---- */

/* Adds the result of `pv` or `pv_transposed` to a gradient. Masked terms have a zero coefficient,
 * but zero times a NaN or an infinity is NaN. So a row with a NaN is summed again without them. */
static void add_to_gradient(const backward_block *b, int which, int64_t first, int64_t count,
                            const slice_product *p) {
    const bool by_key = which != ATTENTION_QUERIES;
    const int64_t stride = b->problem->operands[which].shape[2] * p->size;
    float *gradient = gradient_row(b, which, first);
    const bool has_nan = b->set->has_nan(p->result, count * round_up(p->size, PANEL));
    for (int64_t row = 0; row < count; row++, gradient += stride) {
        float *sums = p->result + row * round_up(p->size, PANEL);
        if (has_nan && b->set->has_nan(sums, p->size)) {
            memset(sums, 0, (size_t)p->size * sizeof *sums);
            for (int k = p->begin; k < p->end; k++) {
                float coefficient = p->left[by_key ? k * LEFT_STRIDE + row : row * LEFT_STRIDE + k];
                if (coefficient != 0) b->set->add_scaled(sums, coefficient, p->right, k, p->size);
            }
        }
        b->set->add(gradient, sums, p->size);
    }
}

/* ---- One block ---- */

static void copy_vectors(const backward_block *b, int which, const token_vectors *to) {
    matrix rows = token_rows(b, which);
    int64_t stride = round_up(to->size, PANEL);
    if (to->size < stride) memset(to->rows, 0, (size_t)(b->count * stride) * sizeof(float));
    b->set->copy(to->rows, stride, &rows);
    copy_to_slices(b->set, to->slices, 0,
                   &(matrix){to->rows, PLI_F32, b->count, to->size, stride, 1});
}

float delta_of(const backward_block *b, int64_t i) {
    matrix results = token_rows(b, ATTENTION_GIVEN_RESULT);
    const float *cotangent = b->cotangents.rows + i * round_up(results.columns, PANEL);
    if (results.column_stride == 1)
        return b->set->dot((const float *)results.data + i * results.row_stride, cotangent,
                           results.columns);
    float delta = 0;
    for (int64_t d = 0; d < results.columns; d++) delta += entry_of(&results, i, d) * cotangent[d];
    return delta;
}

static void store_bias_gradient(const kernel_problem *problem, attention_query query,
                                key_range keys, const float *gradients) {
    const int64_t *shape = problem->operands[ATTENTION_BIAS].shape;
    memcpy(problem->results[ATTENTION_BIAS_GRADIENT] +
               ((query.row->batch * shape[1] + query.head) * shape[2] + query.token) * shape[3] +
               query.row->first_key + keys.begin,
           gradients, (size_t)(keys.end - keys.begin) * sizeof *gradients);
}

static void add_to_position_gradient(const backward_block *b, attention_query query, key_range keys,
                                     const float *gradients) {
    const int64_t *shape = b->problem->operands[ATTENTION_POSITION_BIAS].shape;
    float *entries = b->problem->results[ATTENTION_POSITION_GRADIENT] +
                     (b->row.index * shape[1] + b->head) * shape[2];
    bias_run runs[BIAS_RUNS];
    for (int i = 0, count = find_bias_runs(b->problem, query, keys, runs); i < count; i++) {
        const float *terms = gradients + (runs[i].keys.begin - keys.begin);
        const int64_t length = runs[i].keys.end - runs[i].keys.begin;
        if (runs[i].step) {
            b->set->add(entries + runs[i].entry, terms, length);
            continue;
        }
        float sum = 0;
#pragma omp simd reduction(+ : sum)
        for (int64_t key = 0; key < length; key++) sum += terms[key];
        entries[runs[i].entry] += sum;
    }
}

/* A masked key's gradient stays 0, although its tanh may be NaN. */
static void differentiate_soft_cap(float *gradients, const float *tanhs, int64_t count) {
#pragma omp simd
    for (int64_t key = 0; key < count; key++) {
        const float gradient = gradients[key] * (1 - tanhs[key] * tanhs[key]);
        gradients[key] = gradients[key] == 0 ? 0 : gradient;
    }
}

void masked_scores_of(const backward_block *b, int64_t first, int count, key_range keys,
                      score_row *rows) {
    attention_query queries[UNIT_SLICE_ROWS];
    queries[0] = (attention_query){&b->row, b->token + first, b->head};
    for (int i = 1; i < count; i++)
        queries[i] = (attention_query){&b->row, queries[0].token + i, b->head};
    masked_scores(b->set, b->problem, queries, count, keys, b->weights + first * LEFT_STRIDE, rows);
    for (int i = 0; i < count; i++) rows[i].given_max = log_sum_of(b, first + i);
}

/* Turns token i's dP into dS, and drops some of its weights. `tanhs` is NULL without a soft cap. */
static void differentiate_row(const backward_block *b, int64_t i, key_range keys,
                              const float *tanhs) {
    const kernel_problem *problem = b->problem;
    const attention_query query = {&b->row, b->token + i, b->head};
    const int64_t first = keys.begin % KEY_TILE, count = keys.end - keys.begin;
    float *weights = b->weights + i * LEFT_STRIDE,
          *gradients = b->score_gradients + i * LEFT_STRIDE + first, undropped[KEY_TILE];
    const float *probabilities = weights + first, scale = scalar_operand(problem, ATTENTION_SCALE);
    if (dropout_rate(problem) != 0) {
        probabilities = memcpy(undropped, probabilities, (size_t)count * sizeof(float));
        drop_weights(b->set, problem, query, keys, weights);
    }
    b->set->softmax_backward(gradients, weights + first, probabilities, delta_of(b, i),
                             needs_score_gradients(problem) ? 1 : scale, count);
    if (!needs_score_gradients(problem)) return;
    if (problem->results[ATTENTION_BIAS_GRADIENT])
        store_bias_gradient(problem, query, keys, gradients);
    if (problem->results[ATTENTION_POSITION_GRADIENT])
        add_to_position_gradient(b, query, keys, gradients);
    if (tanhs) differentiate_soft_cap(gradients, tanhs, count);
    b->set->scale(gradients, gradients, scale, count);
}

void differentiate_softmax(const backward_block *b, int64_t first, int count, key_range keys) {
    const bool is_capped = optional_operand(b->problem, ATTENTION_SOFT_CAP);
    float tanhs[SLICE_ROWS][KEY_TILE];
    score_row rows[SLICE_ROWS];
    softmax_stats unused[SLICE_ROWS];
    for (int i = 0; is_capped && i < count; i++)
        b->set->scaled_tanh(tanhs[i],
                            b->weights + (first + i) * LEFT_STRIDE + keys.begin % KEY_TILE,
                            soft_cap_factor(b->problem), keys.end - keys.begin);
    masked_scores_of(b, first, count, keys, rows);
    b->set->exponentiate_rows(rows, count, unused);
    for (int i = 0; i < count; i++)
        differentiate_row(b, first + i, keys, is_capped ? tanhs[i] : NULL);
}

static void qk_slice(const backward_block *b, int64_t first, int64_t count, key_range keys,
                     const token_vectors *left, const tile_panels *right, float *result) {
    slice_product product =
        product_over(keys, left->slices + first / SLICE_ROWS * slice_floats(left->size), right,
                     left->size, result + first * LEFT_STRIDE);
    b->set->qk[OPERAND_INDEX(right->dtype)][count](&product);
}

/* pv_transposed takes whole slices of keys, so it reads a little beyond what these tokens see. */
static void clear_margins(float *rows, int64_t count, const slice_product *seen) {
    for (float *row = rows; row < rows + count * LEFT_STRIDE; row += LEFT_STRIDE) {
        memset(row + seen->end, 0, SLICE_ROWS * sizeof *row);
        for (int key = seen->begin - 1; key >= 0 && key > seen->begin - SLICE_ROWS; key--)
            row[key] = 0;
    }
}

static void differentiate_tokens(const backward_block *b, int64_t first, int64_t count) {
    key_range keys = seen_by(b, first, count);
    if (keys.begin >= keys.end) return;
    qk_slice(b, first, count, keys, &b->queries, &b->keys_for_qk, b->weights);
    qk_slice(b, first, count, keys, &b->cotangents, &b->values_for_qk, b->score_gradients);
    differentiate_softmax(b, first, (int)count, keys);
    slice_product product = product_over(keys, b->score_gradients + first * LEFT_STRIDE,
                                         &b->keys_for_pv, b->queries.size, b->sums);
    clear_margins(b->weights + first * LEFT_STRIDE, count, &product);
    clear_margins(b->score_gradients + first * LEFT_STRIDE, count, &product);
    if (!b->problem->results[ATTENTION_QUERIES]) return;
    b->set->pv[OPERAND_INDEX(b->keys_for_pv.dtype)][count](&product);
    add_to_gradient(b, ATTENTION_QUERIES, first, count, &product);
}

static void differentiate_keys(const backward_block *b, int which, const float *coefficients,
                               const token_vectors *vectors) {
    if (!b->problem->results[which]) return;
    tile_panels rows = tile_of_rows(vectors->rows, round_up(vectors->size, PANEL));
    slice_product p = {.right = &rows, .size = vectors->size, .result = b->sums};
    key_range all = seen_by(b, 0, b->count);
    for (int64_t key = all.begin; key < all.end; key += SLICE_ROWS) {
        int64_t count = int_min(SLICE_ROWS, all.end - key);
        /* Finds the tokens that see some of these keys. Both bounds only move forward. */
        while (p.begin < b->count && seen_by(b, p.begin, 1).end <= key) p.begin++;
        while (p.end < b->count && seen_by(b, p.end, 1).begin < key + count) p.end++;
        p.left = coefficients + key % KEY_TILE;
        b->set->pv_transposed(&p);
        add_to_gradient(b, which, key, count, &p);
    }
}

static void differentiate_block(const backward_block *b) {
    key_range keys = seen_by(b, 0, b->count);
    if (keys.begin >= keys.end) return;
    copy_vectors(b, ATTENTION_QUERIES, &b->queries);
    copy_vectors(b, ATTENTION_GIVEN_COTANGENT, &b->cotangents);
    for (int64_t first = 0; first < b->count; first += SLICE_ROWS)
        differentiate_tokens(b, first, int_min(SLICE_ROWS, b->count - first));
    differentiate_keys(b, ATTENTION_KEYS, b->score_gradients, &b->queries);
    differentiate_keys(b, ATTENTION_VALUES, b->weights, &b->cotangents);
}

static void head_task(void *context, int64_t task, int thread) {
    const backward_job *job = context;
    const kernel_problem *problem = job->problem;
    int64_t heads = problem->operands[ATTENTION_KEYS].shape[2],
            group = problem->operands[ATTENTION_QUERIES].shape[2] / heads;
    backward_block b = {.set = job->cpu->isa,
                        .problem = problem,
                        .row = describe_row(problem, task / heads),
                        .kv_head = task % heads};
    lay_out(&b, workspace_of(job->cpu, thread));
    int64_t end = b.row.first_token + b.row.tokens;
    for (b.tile = 0; b.row.tokens > 0 && b.tile * KEY_TILE < b.row.keys; b.tile++) {
        b.token = b.row.first_token;
        tile_region region = {problem, &b.row, b.kv_head, seen_by(&b, 0, b.row.tokens)};
        if (region.range.begin >= region.range.end) continue;
        if (attention_unit(b.set, problem)) {
            unit_differentiate_tile(&b, &region, workspace_of(job->cpu, thread));
            continue;
        }
        b.keys_for_qk = tile_for_qk(b.set, &region, ATTENTION_KEYS, true, b.buffers[0]);
        b.keys_for_pv = tile_for_pv(b.set, &region, ATTENTION_KEYS, true, b.buffers[1]);
        b.values_for_qk = tile_for_qk(b.set, &region, ATTENTION_VALUES, true, b.buffers[2]);
        for (b.head = b.kv_head * group; b.head < (b.kv_head + 1) * group; b.head++)
            for (b.token = b.row.first_token; b.token < end; b.token += BLOCK_TOKENS) {
                b.count = int_min(BLOCK_TOKENS, end - b.token);
                differentiate_block(&b);
            }
    }
}

static void clear_task(void *context, int64_t task, int thread) {
    (void)thread;
    const backward_job *job = context;
    int64_t parts = pool_threads(job->cpu->pool);
    for (int i = 0; i < ATTENTION_GRADIENTS; i++) {
        if (!job->problem->results[i]) continue;
        const strided *like = &job->problem->operands[ATTENTION_OPERAND_OF(i)];
        int64_t count = 1;
        for (int axis = 0; axis < like->rank; axis++) count *= like->shape[axis];
        const int64_t first = part_begin(count, PANEL, parts, task);
        memset(job->problem->results[i] + first, 0,
               (size_t)(part_begin(count, PANEL, parts, task + 1) - first) * sizeof(float));
    }
}

static void attention_backward_run(const cpu_context *cpu, const kernel_problem *problem) {
    backward_job job = {cpu, problem};
    pool_run(cpu->pool, pool_threads(cpu->pool), clear_task, &job);
    pool_run(cpu->pool, attention_row_count(problem) * problem->operands[ATTENTION_KEYS].shape[2],
             head_task, &job);
}

const cpu_kernel attention_backward_on_cpu = {attention_backward_run, attention_backward_describe};
