/* Blocked attention. A task takes a block of queries that share a kv head, so each key is read once
 * for all of them, and visits only the keys that they can see.
 *
 * Keys are cut into tiles at fixed positions. Each tile has its own softmax, and tiles are merged
 * in order, so a query's bits depend neither on its block nor on which thread took which tile. */
#include "base/scalar.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"

#include <math.h>
#include <string.h>

enum {
    KEY_TILE = DEPTH_BLOCK,
    BLOCK_QUERIES = 48,
    BLOCK_FLOATS = BLOCK_QUERIES * LEFT_STRIDE,
    PART_FLOATS = 16, /* room before a query's weighted values, for its softmax_part */
    TASKS_PER_THREAD = 4,
};

typedef struct {
    const cpu_context *cpu;
    const attention_problem *problem;
    const strided *queries, *keys, *values;
    int64_t rows, group, head_size, value_size;
    int64_t blocks;       /* an upper bound, over all rows */
    int64_t most_queries; /* in a block */
    int64_t state_stride; /* floats in one query's softmax_part and weighted values */
    int64_t tiles;        /* when tiles are tasks of their own: of the longest row */
} attention_job;

/* Query i of a row is head i % group of token i / group. */
typedef struct {
    int64_t row, kv_head, batch;
    int64_t first_token, tokens; /* the row's */
    int64_t first_key, keys;     /* the row's */
    int64_t first, count;        /* the block's queries */
} query_block;

typedef struct {
    int64_t begin, end;
} key_range;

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

static const strided *operand(const attention_job *job, int which) {
    return job->problem->operands[which].data ? &job->problem->operands[which] : NULL;
}

static int64_t entry(const strided *list, int64_t index) {
    return ((const int64_t *)list->data)[index * list->strides[0]];
}

static query_block describe_row(const attention_job *job, int64_t row) {
    const strided *query_offsets = operand(job, ATTENTION_QUERY_OFFSETS),
                  *key_offsets = operand(job, ATTENTION_KEY_OFFSETS);
    query_block block = {
        .row = row, .batch = row, .tokens = job->queries->shape[1], .keys = job->keys->shape[1]};
    if (query_offsets) {
        block.batch = 0;
        block.first_token = entry(query_offsets, row);
        block.tokens = entry(query_offsets, row + 1) - block.first_token;
    }
    if (key_offsets) {
        block.first_key = entry(key_offsets, row);
        block.keys = entry(key_offsets, row + 1) - block.first_key;
    }
    if (operand(job, ATTENTION_KEY_LENGTHS))
        block.keys = entry(operand(job, ATTENTION_KEY_LENGTHS), row);
    return block;
}

/* Numbering blocks this way needs no table, at the cost of at most one empty block a row. */
static int64_t first_block(const attention_job *job, int64_t row) {
    const strided *offsets = operand(job, ATTENTION_QUERY_OFFSETS);
    if (!offsets) return row * ceil_div(job->queries->shape[1] * job->group, BLOCK_QUERIES);
    return entry(offsets, row) * job->group / BLOCK_QUERIES + row;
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
    query_block block = describe_row(job, low);
    block.kv_head = unit / job->blocks;
    block.first = (index - first_block(job, low)) * BLOCK_QUERIES;
    block.count = int_min(BLOCK_QUERIES, block.tokens * job->group - block.first);
    return block;
}

static int64_t token_of(const attention_job *job, const query_block *block, int64_t query) {
    return block->first_token + (block->first + query) / job->group;
}

static int64_t head_of(const attention_job *job, const query_block *block, int64_t query) {
    return block->kv_head * job->group + (block->first + query) % job->group;
}

/* The keys that queries `first` to `last` of a block can see, between them. */
static key_range visible_keys(const attention_job *job, const query_block *block, int64_t first,
                              int64_t last) {
    if (!job->problem->causal) return (key_range){0, block->keys};
    int64_t shift = block->keys - block->tokens - block->first_token + 1,
            window = job->problem->window;
    int64_t earliest_end = int_max(token_of(job, block, first) + shift, 0);
    return (key_range){window ? int_max(earliest_end - window, 0) : 0,
                       int_max(token_of(job, block, last) + shift, 0)};
}

static key_range within_tile(key_range range, int64_t tile) {
    return (key_range){int_max(range.begin, tile * KEY_TILE),
                       int_min(range.end, (tile + 1) * KEY_TILE)};
}

/* Where a key lies in the keys or the values, and how many follow it in memory, itself included. */
static const void *locate(const attention_job *job, const query_block *block, const strided *cache,
                          int64_t key, int64_t *run) {
    const strided *table = operand(job, ATTENTION_PAGE_TABLE);
    int64_t page = operand(job, ATTENTION_KEY_OFFSETS) ? 0 : block->row,
            place = block->first_key + key;
    if (table) {
        page = ((const int64_t *)table->data)[block->row * table->strides[0] +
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
    for (int64_t i = 0; i < block->count; i++) {
        int64_t offset = block->batch * q->strides[0] + token_of(job, block, i) * q->strides[1] +
                         head_of(job, block, i) * q->strides[2];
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

static const void *score_entries(const attention_job *job, const query_block *block,
                                 const strided *x, int64_t query) {
    return element_at(x->data, x->dtype,
                      block->batch * x->strides[0] + head_of(job, block, query) * x->strides[1] +
                          token_of(job, block, query) * x->strides[2] +
                          block->first_key * x->strides[3]);
}

static softmax_part weigh_keys(const attention_job *job, const query_block *block, int64_t query,
                               key_range range, float *scores) {
    const strided *mask = operand(job, ATTENTION_MASK), *bias = operand(job, ATTENTION_BIAS);
    int64_t tile = range.begin / KEY_TILE, base = tile * KEY_TILE;
    key_range own = within_tile(visible_keys(job, block, query, query), tile);
    if (own.begin >= own.end) own = (key_range){base, base};
    float scale = *(const float *)operand(job, ATTENTION_SCALE)->data;
    if (mask || bias) {
        const uint8_t *allowed = mask ? score_entries(job, block, mask, query) : NULL;
        const float *terms = bias ? score_entries(job, block, bias, query) : NULL;
        for (int64_t key = own.begin; key < own.end; key++) {
            float term = bias ? terms[key * bias->strides[3]] : 0;
            bool masked = term == -INFINITY || (mask && !allowed[key * mask->strides[3]]);
            scores[key - base] = masked ? -INFINITY : scores[key - base] * scale + term;
        }
        scale = 1;
    }
    return job->cpu->isa->exponentiate(scores, scale, (int)(own.begin - base),
                                       (int)(own.end - base), (int)(range.begin - base),
                                       (int)(range.end - base));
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
    for (int64_t i = 0; i < block->count; i++)
        *part_of(states + i * job->state_stride) =
            weigh_keys(job, block, i, range, w->scores + i * LEFT_STRIDE);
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
    key_range range = within_tile(visible_keys(job, &block, 0, block.count - 1), tile);
    if (range.begin >= range.end) return;
    workspace w = thread_workspace(job, thread);
    copy_queries(job, &block, w.queries);
    attend_tile(job, &block, range, &w, shared_states(job, unit, tile));
}

static void write_result(const attention_job *job, const query_block *block, int64_t query,
                         float *state) {
    int64_t token = block->batch * job->queries->shape[1] + token_of(job, block, query);
    float *result = job->problem->result +
                    (token * job->queries->shape[2] + head_of(job, block, query)) * job->value_size;
    float sum = part_of(state)->sum, factor = sum == 0 ? 0 : 1 / sum;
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

    key_range all = visible_keys(job, &block, 0, block.count - 1);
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
    for (int64_t i = 0; i < block.count; i++)
        write_result(job, &block, i, w.total_state + i * job->state_stride);
}

/* With too few blocks for the threads, as when decoding one row, tiles become tasks. */
static void consider_splitting(attention_job *job, int64_t units) {
    int64_t threads = pool_threads(job->cpu->pool), tiles = 0;
    if (threads == 1 || units >= TASKS_PER_THREAD * threads) return;
    for (int64_t row = 0; row < job->rows; row++) {
        query_block block = describe_row(job, row);
        tiles = int_max(tiles, ceil_div(block.keys, KEY_TILE));
        job->most_queries =
            int_max(job->most_queries, int_min(block.tokens * job->group, BLOCK_QUERIES));
    }
    if (tiles > 1 &&
        units * tiles * job->most_queries * job->state_stride <= job->cpu->workspace_floats)
        job->tiles = tiles;
}

void attention_run(const cpu_context *cpu, const attention_problem *problem) {
    const strided *q = &problem->operands[ATTENTION_QUERIES],
                  *v = &problem->operands[ATTENTION_VALUES];
    if (q->shape[0] == 0 || q->shape[1] == 0 || q->shape[2] == 0 || v->shape[3] == 0) return;
    attention_job job = {cpu,
                         problem,
                         q,
                         &problem->operands[ATTENTION_KEYS],
                         v,
                         .group = q->shape[2] / v->shape[2],
                         .head_size = q->shape[3],
                         .value_size = v->shape[3],
                         .state_stride = state_floats(v->shape[3])};
    const strided *offsets = operand(&job, ATTENTION_QUERY_OFFSETS);
    job.rows = offsets ? offsets->shape[0] - 1 : q->shape[0];
    job.blocks = first_block(&job, job.rows);
    int64_t units = job.blocks * v->shape[2];
    consider_splitting(&job, units);
    if (job.tiles) pool_run(cpu->pool, units * job.tiles, tile_task, &job);
    pool_run(cpu->pool, units, block_task, &job);
}
