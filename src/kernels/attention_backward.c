/* Attention's backward pass, as in FlashAttention. The weights are recomputed a block at a time
 * from the forward pass's log-sum-exp, so the score matrix is never stored.
 *
 * A task usually owns one kv head of one row, and so adds to its gradients in a fixed order. A row
 * that would keep the other threads waiting is split: some tasks take a few keys each and find
 * their gradients, and others do so for a few tokens each. Both kinds compute the weights, which
 * costs two more products beside five, and every sum keeps its order. */
#include "kernels/attention_backward.h"
#include "kernels/work.h"

#include "base/memory.h"
#include "base/tensor.h"

#include <math.h>
#include <string.h>

enum {
    PARTS_PER_THREAD = 2,            /* of each kind */
    SPLIT_MULTIPLY_ADDS = 256 << 10, /* less work is not worth splitting */
};

typedef struct {
    int64_t row, parts; /* of each kind, for each kv head */
    int64_t end_task;
} split_row;

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    int64_t rows, kv_heads, group;
    unsigned wanted;   /* a bit for each gradient */
    double most_pairs; /* a row with more is split */
    split_row *splits; /* their tasks come first */
    int64_t split_count, split_tasks;
} backward_job;

int64_t attention_backward_workspace_floats(int64_t head_size) {
    return int_max(int_max(unit_backward_floats(head_size), float_backward_floats(head_size)),
                   POOL_MAX_THREADS * (int64_t)(sizeof(split_row) / sizeof(float)));
}

/* ---- Blocks ---- */

static matrix gradient_rows(const backward_block *b, int which, int64_t first, int64_t count) {
    const int64_t *shape = b->problem->operands[which].shape;
    return (matrix){gradient_row(b, which, first), PLI_F32, count, shape[3],
                    shape[2] * shape[3],           1};
}

void add_to_gradient(const backward_block *b, int which, int64_t first, int64_t count,
                     const float *rows) {
    const matrix to = gradient_rows(b, which, first, count);
    b->set->add_rows((float *)to.data, to.row_stride,
                     &(matrix){rows, PLI_F32, count, to.columns, round_up(to.columns, PANEL), 1});
}

static void queue_tokens(const backward_block *b, const backward_part *part, int64_t head,
                         int64_t token, int64_t most) {
    static const int operands[] = {ATTENTION_GIVEN_RESULT, ATTENTION_GIVEN_COTANGENT,
                                   ATTENTION_QUERIES};
    for (int i = 0; i < COUNT_OF(operands); i++)
        queue_rows(b->queue, rows_of(&b->problem->operands[operands[i]], part->row.batch, token,
                                     int_min(most, part->end_token - token), head));
}

/* After a tile's last block come the stores of its keys' gradients, and then another tile. */
static void queue_next_tile(const backward_block *b, int64_t tokens) {
    const bool is_last = b->keys.end == b->part.keys.end;
    const backward_part *part = is_last ? b->following : &b->part;
    if (part && part->keys.begin < part->keys.end) {
        const int64_t tile = (is_last ? part->keys.begin : b->keys.end) / KEY_TILE;
        const tile_region next = {b->problem, &part->row, part->kv_head,
                                  within_tile(part->keys, tile)};
        if (is_last) queue_tokens(b, part, part->kv_head * b->group, part->first_token, tokens);
        for (int which = ATTENTION_KEYS; which <= ATTENTION_VALUES; which++)
            queue_tile(b->queue, &next, which);
    }
    for (int which = ATTENTION_KEYS; which <= ATTENTION_VALUES; which++)
        if (writes(b, which))
            queue_rows(b->queue,
                       gradient_rows(b, which, b->keys.begin, b->keys.end - b->keys.begin));
}

bool next_block(backward_block *b, int64_t tokens) {
    const backward_part *part = &b->part;
    const int64_t end_head = (part->kv_head + 1) * b->group;
    if (b->count == 0) b->head = end_head - b->group, b->token = part->first_token;
    for (;;) {
        b->token += b->count;
        if (b->token == part->end_token) b->head++, b->token = part->first_token;
        if (b->head == end_head) return false;
        b->count = int_min(tokens, part->end_token - b->token);
        const key_range seen = seen_by(b, 0, b->count);
        if (seen.begin < seen.end) break;
    }
    b->queue->count = 0;
    if (b->token + b->count < part->end_token)
        queue_tokens(b, part, b->head, b->token + b->count, tokens);
    else if (b->head + 1 < end_head)
        queue_tokens(b, part, b->head + 1, part->first_token, tokens);
    else
        queue_next_tile(b, tokens);
    if (writes(b, ATTENTION_QUERIES))
        queue_rows(b->queue, gradient_rows(b, ATTENTION_QUERIES, 0, b->count));
    return true;
}

static float entry_of(const matrix *m, int64_t row, int64_t column) {
    int64_t index = row * m->row_stride + column * m->column_stride;
    return m->dtype == PLI_F32 ? ((const float *)m->data)[index]
                               : (float)scalar_load(m->data, m->dtype, index).real;
}

void read_cotangents(const backward_block *b) {
    const matrix results = token_rows(b, ATTENTION_GIVEN_RESULT),
                 given = token_rows(b, ATTENTION_GIVEN_COTANGENT);
    const int64_t stride = round_up(results.columns, PANEL);
    copy_in_panels(b->set, b->cotangents, &given);
    for (int64_t i = 0; i < b->count; i++) {
        const float *cotangent = b->cotangents + i * stride;
        b->deltas[i] = 0;
        if (results.column_stride == 1)
            b->deltas[i] = b->set->dot((const float *)results.data + i * results.row_stride,
                                       cotangent, results.columns);
        else
            for (int64_t d = 0; d < results.columns; d++)
                b->deltas[i] += entry_of(&results, i, d) * cotangent[d];
    }
}

/* ---- The softmax ---- */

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
                     (b->part.row.index * shape[1] + b->head) * shape[2];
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

static query_cursor queries_from(const backward_block *b, int64_t first) {
    return (query_cursor){&b->part.row, b->token + first, b->head, b->head, 1};
}

void masked_scores_of(const backward_block *b, int64_t first, int count, key_range keys,
                      score_row *rows) {
    const query_cursor queries = queries_from(b, first);
    masked_scores(b->set, b->problem, &queries, count, keys, b->weights + first * LEFT_STRIDE,
                  rows);
    for (int i = 0; i < count; i++) rows[i].given_max = log_sum_of(b, first + i);
}

/* Takes token i's gradients from those of its final scores to those of QK. `tanhs` is NULL without
 * a soft cap. */
static void differentiate_scores(const backward_block *b, int64_t i, key_range keys,
                                 const float *tanhs) {
    const attention_query query = {&b->part.row, b->token + i, b->head};
    const int64_t count = keys.end - keys.begin;
    float *gradients = b->score_gradients + i * LEFT_STRIDE + keys.begin % KEY_TILE;
    if (writes(b, ATTENTION_BIAS_GRADIENT)) store_bias_gradient(b->problem, query, keys, gradients);
    if (writes(b, ATTENTION_POSITION_GRADIENT)) add_to_position_gradient(b, query, keys, gradients);
    if (tanhs) differentiate_soft_cap(gradients, tanhs, count);
    b->set->scale(gradients, gradients, scalar_operand(b->problem, ATTENTION_SCALE), count);
}

void differentiate_softmax(const backward_block *b, int64_t first, int count, key_range keys) {
    const kernel_problem *problem = b->problem;
    const bool is_capped = optional_operand(problem, ATTENTION_SOFT_CAP),
               drops = dropout_rate(problem) != 0, has_more = needs_score_gradients(problem);
    float *weights = b->weights + first * LEFT_STRIDE;
    float tanhs[SLICE_ROWS][KEY_TILE], undropped[SLICE_ROWS * LEFT_STRIDE];
    score_row rows[SLICE_ROWS];
    softmax_stats unused[SLICE_ROWS];
    for (int i = 0; is_capped && i < count; i++)
        b->set->scaled_tanh(tanhs[i], weights + i * LEFT_STRIDE + keys.begin % KEY_TILE,
                            soft_cap_factor(problem), keys.end - keys.begin);
    masked_scores_of(b, first, count, keys, rows);
    b->set->exponentiate_rows(rows, count, unused);
    if (drops) {
        memcpy(undropped, weights, (size_t)count * LEFT_STRIDE * sizeof *weights);
        drop_weights(b->set, problem, queries_from(b, first), count, keys, weights);
    }
    b->set->softmax_backward(b->score_gradients + first * LEFT_STRIDE, rows, count,
                             drops ? undropped : weights, b->deltas + first,
                             has_more ? 1 : scalar_operand(problem, ATTENTION_SCALE));
    for (int i = 0; has_more && i < count; i++)
        differentiate_scores(b, first + i, keys, is_capped ? tanhs[i] : NULL);
}

/* ---- Tasks ---- */

/* About how many pairs of a token and a key that it sees a row has. */
static double pairs_of(const kernel_problem *problem, const attention_row *row) {
    const int64_t middle = row->first_token + row->tokens / 2;
    const key_range seen = visible_keys(problem, row, middle, middle);
    return (double)row->tokens * (double)int_max(seen.end - seen.begin, 0);
}

/* Parts alternate between the two kinds. In a causal row, each pair is then about the same work.
 * They begin on panels, as the matrix unit's blocks of keys and of tokens do. */
static void narrow_part(const backward_job *job, backward_part *part, int64_t parts,
                        int64_t index) {
    const attention_row *row = &part->row;
    const bool by_keys = index % 2 == 0;
    part->writes &= by_keys ? KEY_GRADIENTS : ~(unsigned)KEY_GRADIENTS;
    index /= 2;
    if (by_keys) {
        part->keys = (key_range){part_begin(row->keys, PANEL, parts, index),
                                 part_begin(row->keys, PANEL, parts, index + 1)};
        return;
    }
    /* A position bias's gradient is a sum over all the tokens. */
    if (job->wanted >> ATTENTION_POSITION_GRADIENT & 1) parts = 1;
    part->first_token = row->first_token + part_begin(row->tokens, PANEL, parts, index);
    part->end_token = row->first_token + part_begin(row->tokens, PANEL, parts, index + 1);
}

/* A part with nothing to do has no keys. */
static backward_part find_part(const backward_job *job, int64_t task) {
    const split_row *split = task < job->split_tasks ? job->splits : NULL;
    while (split && task >= split->end_task) split++;
    const int64_t parts = split ? 2 * split->parts : 1,
                  index =
                      task - (split ? split->end_task - parts * job->kv_heads : job->split_tasks);
    const attention_row row =
        describe_row(job->problem, split ? split->row : index / job->kv_heads);
    backward_part part = {row,
                          index / parts % job->kv_heads,
                          row.first_token,
                          row.first_token + row.tokens,
                          {0, row.keys},
                          job->wanted};
    if (split)
        narrow_part(job, &part, split->parts, index % parts);
    else if (pairs_of(job->problem, &row) > job->most_pairs)
        part.writes = 0;
    part.keys = common_keys(part.keys,
                            visible_keys(job->problem, &row, part.first_token, part.end_token - 1));
    if (!part.writes || part.first_token == part.end_token) part.keys = (key_range){0, 0};
    return part;
}

static int64_t task_count(const backward_job *job) {
    return job->split_tasks + job->rows * job->kv_heads;
}

static void part_task(void *context, int64_t task, int thread) {
    const backward_job *job = context;
    prefetch_queue queue;
    backward_part following;
    backward_block b = {job->cpu->isa, job->problem, find_part(job, task), .group = job->group,
                        .queue = &queue};
    if (task + 1 < task_count(job)) {
        following = find_part(job, task + 1);
        b.following = &following;
    }
    for (int64_t key = b.part.keys.begin; key < b.part.keys.end; key = b.keys.end) {
        b.keys = within_tile(b.part.keys, key / KEY_TILE);
        (attention_unit(b.set, b.problem) ? unit_differentiate_tile : float_differentiate_tile)(
            &b, &(tile_region){b.problem, &b.part.row, b.part.kv_head, b.keys},
            workspace_of(job->cpu, thread));
    }
}

/* A split row takes about two thirds more work, with its copies, so that pays for a task that
 * exceeds a thread's share by as much. Fewer rows than threads are that large. */
static void split_long_rows(backward_job *job) {
    const int threads = pool_threads(job->cpu->pool);
    const int64_t width = job->group * job->problem->operands[ATTENTION_KEYS].shape[3];
    double share = 0;
    for (int64_t index = 0; index < job->rows; index++) {
        const attention_row row = describe_row(job->problem, index);
        share += pairs_of(job->problem, &row) * (double)job->kv_heads / threads;
    }
    job->most_pairs = fmax(share * 5 / 3, SPLIT_MULTIPLY_ADDS / (double)int_max(width, 1));
    job->splits = (split_row *)(void *)workspace_of(job->cpu, threads);
    for (int64_t index = 0; index < job->rows; index++) {
        const attention_row row = describe_row(job->problem, index);
        const double pairs = pairs_of(job->problem, &row);
        if (pairs <= job->most_pairs) continue;
        const int64_t parts = int_min((int64_t)(PARTS_PER_THREAD * pairs / share),
                                      ceil_div(int_max(row.tokens, row.keys), PANEL));
        job->split_tasks += 2 * parts * job->kv_heads;
        job->splits[job->split_count++] = (split_row){index, parts, job->split_tasks};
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
    backward_job job = {cpu, problem, attention_row_count(problem),
                        .kv_heads = problem->operands[ATTENTION_KEYS].shape[2]};
    pool_run(cpu->pool, pool_threads(cpu->pool), clear_task, &job);
    if (job.kv_heads == 0) return;
    job.group = problem->operands[ATTENTION_QUERIES].shape[2] / job.kv_heads;
    for (int i = 0; i < ATTENTION_GRADIENTS; i++) job.wanted |= problem->results[i] ? 1U << i : 0;
    split_long_rows(&job);
    pool_run(cpu->pool, task_count(&job), part_task, &job);
}

const cpu_kernel attention_backward_on_cpu = {attention_backward_run, attention_backward_describe};
