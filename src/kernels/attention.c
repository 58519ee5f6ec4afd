/* Blocked attention. A task takes a block of queries that share a kv head, so each key is read once
 * for all of them, and visits only the keys that they can see.
 *
 * Keys are cut into tiles at fixed positions. Each tile has its own softmax, and tiles are merged
 * in order, so a query's bits depend neither on its block nor on which thread took which tile. */
#include "kernels/attention_rows.h"
#include "kernels/panel.h"

#include <math.h>
#include <string.h>

enum {

    BLOCK_QUERIES = 48,
    BLOCK_FLOATS = BLOCK_QUERIES * LEFT_STRIDE,
    PART_FLOATS = 16, /* room before a query's weighted values, for its softmax_part */
    TASKS_PER_THREAD = 4,
};

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    const strided *queries, *keys, *values;
    int64_t rows, group, head_size, value_size;
    int64_t blocks;       /* an upper bound, over all rows */
    int64_t most_queries; /* in a block */
    int64_t state_stride; /* floats in one query's softmax_part and weighted values */
    int64_t tiles;        /* when tiles are tasks of their own: of the longest row */
} attention_job;

/* Query i of a row is head i % group of token i / group. */
typedef struct {
    attention_row row;
    int64_t kv_head, first, count;
} query_block;

typedef struct {
    float *buffer, *scores, *tile_state, *total_state, *queries;
} workspace;

static int64_t state_floats(int64_t value_size) {
    return PART_FLOATS + round_up(value_size, PANEL);
}

int64_t attention_workspace_floats(int64_t head_size) {
    return PANEL_BUFFER_FLOATS + BLOCK_FLOATS + state_floats(head_size) * 2 * BLOCK_QUERIES +
           ceil_div(head_size, DEPTH_BLOCK) * BLOCK_FLOATS;
}

static workspace thread_workspace(const attention_job *job, int thread) {
    workspace w = {.buffer = workspace_of(job->cpu, thread)};
    w.scores = w.buffer + PANEL_BUFFER_FLOATS;
    w.tile_state = w.scores + BLOCK_FLOATS;
    w.total_state = w.tile_state + BLOCK_QUERIES * job->state_stride;
    w.queries = w.total_state + BLOCK_QUERIES * job->state_stride;
    return w;
}

static softmax_part *part_of(float *state) { return (softmax_part *)(void *)state; }

/* ---- Rows, blocks and pages ---- */

/* Numbering blocks this way needs no table, at the cost of at most one empty block a row. */
static int64_t first_block(const attention_job *job, int64_t row) {
    const strided *offsets = optional_operand(job->problem, ATTENTION_QUERY_OFFSETS);
    if (!offsets) return row * ceil_div(job->queries->shape[1] * job->group, BLOCK_QUERIES);
    return list_entry(offsets, row) * job->group / BLOCK_QUERIES + row;
}

static query_block find_block(const attention_job *job, int64_t unit) {
    int64_t index = unit % job->blocks, low = 0, high = job->rows - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (first_block(job, middle) <= index)
            low = middle;
        else
            high = middle - 1;
    }
    query_block block = {.row = describe_row(job->problem, low)};
    block.kv_head = unit / job->blocks;
    block.first = (index - first_block(job, low)) * BLOCK_QUERIES;
    block.count = int_min(BLOCK_QUERIES, block.row.tokens * job->group - block.first);
    return block;
}

static attention_query first_query(const attention_job *job, const query_block *block) {
    return (attention_query){&block->row, block->row.first_token + block->first / job->group,
                             block->kv_head * job->group + block->first % job->group};
}

static void next_query(const attention_job *job, const query_block *block, attention_query *query) {
    if (++query->head < (block->kv_head + 1) * job->group) return;
    query->head -= job->group;
    query->token++;
}

static key_range keys_of_block(const attention_job *job, const query_block *block) {
    int64_t last = block->row.first_token + (block->first + block->count - 1) / job->group;
    return visible_keys(job->problem, &block->row, first_query(job, block).token, last);
}

/* Where a key lies in the keys or the values, and how many follow it in memory, itself included. */
static const void *locate(const attention_job *job, const query_block *block, const strided *cache,
                          int64_t key, int64_t *run) {
    const strided *table = optional_operand(job->problem, ATTENTION_PAGE_TABLE);
    int64_t page = optional_operand(job->problem, ATTENTION_KEY_OFFSETS) ? 0 : block->row.index,
            place = block->row.first_key + key;
    if (table) {
        page = ((const int64_t *)table->data)[block->row.index * table->strides[0] +
                                              key / cache->shape[1] * table->strides[1]];
        place = key % cache->shape[1];
    }
    *run = cache->shape[1] - place;
    return element_at(cache->data, cache->dtype,
                      page * cache->strides[0] + place * cache->strides[1] +
                          block->kv_head * cache->strides[2]);
}

/* ---- One tile of keys ---- */

static void copy_queries(const attention_job *job, const query_block *block, float *copied) {
    const strided *q = job->queries;
    attention_query at = first_query(job, block);
    for (int64_t i = 0; i < block->count; i++, next_query(job, block, &at)) {
        int64_t offset =
            block->row.batch * q->strides[0] + at.token * q->strides[1] + at.head * q->strides[2];
        for (int64_t d = 0; d < job->head_size; d += DEPTH_BLOCK) {
            matrix query = {element_at(q->data, q->dtype, offset + d * q->strides[3]),
                            q->dtype,
                            1,
                            int_min(DEPTH_BLOCK, job->head_size - d),
                            0,
                            q->strides[3]};
            job->cpu->isa->copy(copied + d / DEPTH_BLOCK * BLOCK_FLOATS + i * LEFT_STRIDE,
                                LEFT_STRIDE, &query);
        }
    }
}

static void score_keys(const attention_job *job, const query_block *block, key_range range,
                       const workspace *w) {
    const strided *k = job->keys;
    for (int64_t key = range.begin / PANEL * PANEL, run, ignored; key < range.end; key += run) {
        const void *data = locate(job, block, k, key, &run);
        run = int_min(run, PANEL);
        /* A whole panel can be read where it lies. Otherwise copy no more than is live. */
        if (k->strides[1] != 1) run = int_min(run, range.end - key);
        const void *next = key + run < range.end
                               ? locate(job, block, k, key + run, &ignored)
                               : locate(job, block, job->values, range.begin, &ignored);
        int64_t d = 0;
        do {
            panel_product product = {.rows = block->count,
                                     .left = w->queries + d / DEPTH_BLOCK * BLOCK_FLOATS,
                                     .left_stride = LEFT_STRIDE,
                                     .right = {element_at(data, k->dtype, d * k->strides[3]),
                                               k->dtype, int_min(DEPTH_BLOCK, job->head_size - d),
                                               run, k->strides[3], k->strides[1]},
                                     .next = next,
                                     .result = w->scores + key % KEY_TILE,
                                     .result_stride = LEFT_STRIDE,
                                     .accumulate = d > 0};
            panel_multiply(job->cpu->isa, &product, w->buffer);
            d += DEPTH_BLOCK;
        } while (d < job->head_size);
    }
}

/* Adds weights times values over a range of keys, for `count` queries. */
static void add_values(const attention_job *job, const query_block *block, key_range range,
                       const float *weights, float *state, int64_t count, float *buffer) {
    const strided *v = job->values;
    for (int64_t key = range.begin, run, ignored; key < range.end; key += run) {
        const void *data = locate(job, block, v, key, &run);
        run = int_min(run, range.end - key);
        const void *next =
            key + run < range.end ? locate(job, block, v, key + run, &ignored) : NULL;
        for (int64_t d = 0; d < job->value_size; d += PANEL) {
            panel_product product = {.rows = count,
                                     .left = weights + key % KEY_TILE,
                                     .left_stride = LEFT_STRIDE,
                                     .right = {element_at(data, v->dtype, d * v->strides[3]),
                                               v->dtype, run, int_min(PANEL, job->value_size - d),
                                               v->strides[1], v->strides[3]},
                                     .next = next ? element_at(next, v->dtype, d * run) : NULL,
                                     .result = state + PART_FLOATS + d,
                                     .result_stride = job->state_stride,
                                     .accumulate = true};
            panel_multiply(job->cpu->isa, &product, buffer);
        }
    }
}

/* A masked key's zero weight is harmless unless its value is not finite. When that shows, as a NaN,
 * go over the keys again and leave the masked ones out: the others keep their order. */
static void add_unmasked_values(const attention_job *job, const query_block *block, key_range range,
                                const float *weights, float *state, float *buffer) {
    memset(state + PART_FLOATS, 0, (size_t)job->value_size * sizeof *state);
    for (int64_t key = range.begin; key < range.end; key++) {
        key_range open = {key, key};
        while (open.end < range.end && f32_bits(weights[open.end % KEY_TILE]) != f32_bits(-0.0F))
            open.end++;
        add_values(job, block, open, weights, state, 1, buffer);
        key = open.end;
    }
}

static void attend_tile(const attention_job *job, const query_block *block, key_range range,
                        const workspace *w, float *states) {
    memset(states, 0, (size_t)(block->count * job->state_stride) * sizeof *states);
    score_keys(job, block, range, w);
    attention_query query = first_query(job, block);
    for (int64_t i = 0; i < block->count; i++, next_query(job, block, &query)) {
        float *scores = w->scores + i * LEFT_STRIDE;
        *part_of(states + i * job->state_stride) =
            weigh_scores(job->cpu->isa, job->problem, query, range, scores, NULL);
        drop_weights(job->cpu->isa, job->problem, query, range, scores);
    }
    add_values(job, block, range, w->scores, states, block->count, w->buffer);
    for (int64_t i = 0; i < block->count; i++) {
        float *state = states + i * job->state_stride;
        if (job->cpu->isa->has_nan(state + PART_FLOATS, job->value_size))
            add_unmasked_values(job, block, range, w->scores + i * LEFT_STRIDE, state, w->buffer);
    }
}

/* ---- Tasks ---- */

static float *shared_states(const attention_job *job, int64_t unit, int64_t tile) {
    return workspace_of(job->cpu, pool_threads(job->cpu->pool)) +
           (unit * job->tiles + tile) * job->most_queries * job->state_stride;
}

static void tile_task(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    int64_t unit = task / job->tiles, tile = task % job->tiles;
    query_block block = find_block(job, unit);
    if (block.count <= 0) return;
    key_range range = within_tile(keys_of_block(job, &block), tile);
    if (range.begin >= range.end) return;
    workspace w = thread_workspace(job, thread);
    copy_queries(job, &block, w.queries);
    attend_tile(job, &block, range, &w, shared_states(job, unit, tile));
}

static void write_results(const attention_job *job, attention_query query, float *state) {
    float *result = job->problem->results[ATTENTION_RESULT],
          *log_sums = job->problem->results[ATTENTION_LOG_SUMS];
    int64_t place =
        (query.row->batch * job->queries->shape[1] + query.token) * job->queries->shape[2] +
        query.head;
    float sum = part_of(state)->sum, factor = sum == 0 ? 0 : 1 / sum;
    if (log_sums) log_sums[place] = part_of(state)->max + logf(sum);
    if (!result) return;
    result += place * job->value_size;
#pragma omp simd
    for (int64_t d = 0; d < job->value_size; d++) result[d] = state[PART_FLOATS + d] * factor;
}

static void block_task(void *context, int64_t unit, int thread) {
    const attention_job *job = context;
    query_block block = find_block(job, unit);
    if (block.count <= 0) return;
    workspace w = thread_workspace(job, thread);
    if (!job->tiles) copy_queries(job, &block, w.queries);
    memset(w.total_state, 0, (size_t)(block.count * job->state_stride) * sizeof(float));
    for (int64_t i = 0; i < block.count; i++)
        part_of(w.total_state + i * job->state_stride)->max = -INFINITY;

    key_range all = keys_of_block(job, &block);
    for (int64_t tile = all.begin / KEY_TILE; all.begin < all.end && tile * KEY_TILE < all.end;
         tile++) {
        float *states = job->tiles ? shared_states(job, unit, tile) : w.tile_state;
        if (!job->tiles) attend_tile(job, &block, within_tile(all, tile), &w, states);
        for (int64_t i = 0; i < block.count; i++) {
            float *state = states + i * job->state_stride,
                  *total = w.total_state + i * job->state_stride;
            if (part_of(state)->sum != 0)
                job->cpu->isa->merge(part_of(total), total + PART_FLOATS, *part_of(state),
                                     state + PART_FLOATS, job->value_size);
        }
    }
    attention_query query = first_query(job, &block);
    for (int64_t i = 0; i < block.count; i++, next_query(job, &block, &query))
        write_results(job, query, w.total_state + i * job->state_stride);
}

/* With too few blocks for the threads, as when decoding one row, tiles become tasks. */
static void consider_splitting(attention_job *job, int64_t units) {
    int64_t threads = pool_threads(job->cpu->pool), tiles = 0;
    if (threads == 1 || units >= TASKS_PER_THREAD * threads) return;
    for (int64_t index = 0; index < job->rows; index++) {
        attention_row row = describe_row(job->problem, index);
        tiles = int_max(tiles, ceil_div(row.keys, KEY_TILE));
        job->most_queries =
            int_max(job->most_queries, int_min(row.tokens * job->group, BLOCK_QUERIES));
    }
    if (tiles > 1 &&
        units * tiles * job->most_queries * job->state_stride <= job->cpu->workspace_floats)
        job->tiles = tiles;
}

void attention_run(const cpu_context *cpu, const kernel_problem *problem) {
    const strided *q = &problem->operands[ATTENTION_QUERIES],
                  *v = &problem->operands[ATTENTION_VALUES];
    if (q->shape[0] == 0 || q->shape[1] == 0 || q->shape[2] == 0) return;
    attention_job job = {cpu,
                         problem,
                         q,
                         &problem->operands[ATTENTION_KEYS],
                         v,
                         .group = q->shape[2] / v->shape[2],
                         .head_size = q->shape[3],
                         .value_size = v->shape[3],
                         .state_stride = state_floats(v->shape[3])};
    job.rows = attention_row_count(problem);
    job.blocks = first_block(&job, job.rows);
    int64_t units = job.blocks * v->shape[2];
    consider_splitting(&job, units);
    if (job.tiles) pool_run(cpu->pool, units * job.tiles, tile_task, &job);
    pool_run(cpu->pool, units, block_task, &job);
}
