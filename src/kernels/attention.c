/* Attention's forward pass, tiled as in FlashAttention. A task takes a block of queries that share
 * a kv head, so each key is read once for all of them. A block is computed in slices of a few
 * queries, and each slice visits only the keys that it can see.
 *
 * Keys are split into tiles at fixed positions. Each tile has its own softmax, and tiles are merged
 * in order, so a query's bits depend neither on its block nor on which thread took which tile. */
#include "kernels/attention_job.h"
#include "kernels/work.h"

#include <math.h>
#include <string.h>

enum {
    BLOCK_QUERIES = 16 * SLICE_ROWS,
    SMALLEST_BLOCK = 4 * SLICE_ROWS,
    FEW_QUERIES = 3 * SLICE_ROWS, /* up to here, copying the keys costs more than it saves */
    TASKS_PER_THREAD = 4,
    FEWEST_ROUND_TILES = 8,        /* with fewer, threads would wait for each other too often */
    TASK_MULTIPLY_ADDS = 32 << 10, /* less work is not worth waking a thread */
};

typedef struct {
    partial_results total;
    float *unit_memory; /* the matrix unit's part, which overlaps the fields below */
    float *keys, *values, *query_buffer, *scores;
    const float *queries; /* in that buffer, or in place */
    int64_t query_stride;
    partial_results slice;
} workspace;

static int64_t partial_floats(int64_t queries, int64_t value_stride) {
    return queries * value_stride + round_up(2 * queries, PANEL);
}

static partial_results partial_at(float *memory, int64_t queries, int64_t value_stride) {
    return (partial_results){memory, (softmax_stats *)(void *)(memory + queries * value_stride)};
}

int64_t attention_workspace_floats(int64_t head_size) {
    int64_t stride = round_up(head_size, PANEL);
    return partial_floats(int_max(BLOCK_QUERIES, UNIT_BLOCK_QUERIES), stride) +
           int_max(unit_attention_floats(head_size),
                   SLICE_ROWS * LEFT_STRIDE + partial_floats(SLICE_ROWS, stride) +
                       BLOCK_QUERIES * stride + 2 * tile_buffer_floats(head_size));
}

static workspace thread_workspace(const attention_job *job, int thread) {
    float *memory = workspace_of(job->cpu, thread);
    workspace w = {.total = partial_at(memory, job->block_queries, job->value_stride)};
    w.scores = w.unit_memory = memory + partial_floats(job->block_queries, job->value_stride);
    w.slice = partial_at(w.scores + SLICE_ROWS * LEFT_STRIDE, SLICE_ROWS, job->value_stride);
    w.query_buffer = w.slice.values + partial_floats(SLICE_ROWS, job->value_stride);
    w.keys = w.query_buffer + BLOCK_QUERIES * round_up(job->head_size, PANEL);
    w.values = w.keys + tile_buffer_floats(job->head_size);
    return w;
}

/* ---- Rows and blocks ---- */

/* This numbering needs no table of blocks, at the cost of at most one empty block in each row. */
static int64_t first_block(const attention_job *job, int64_t row) {
    const strided *offsets = optional_operand(job->problem, ATTENTION_QUERY_OFFSETS);
    if (!offsets) return row * ceil_div(job->queries->shape[1] * job->group, job->block_queries);
    return list_entry(offsets, row) * job->group / job->block_queries + row;
}

/* A work item is one block for one kv head. Heads vary fastest, as they do in a page. A row's later
 * blocks see more keys, so they start first. */
static query_block find_block(const attention_job *job, int64_t item) {
    int64_t index = item / job->kv_heads, low = 0, high = job->rows - 1;
    while (low < high) {
        int64_t middle = (low + high + 1) / 2;
        if (first_block(job, middle) <= index)
            low = middle;
        else
            high = middle - 1;
    }
    query_block block = {.row = describe_row(job->problem, low)};
    block.kv_head = item % job->kv_heads;
    block.first = (first_block(job, low + 1) - 1 - index) * job->block_queries;
    block.count = int_min(job->block_queries, block.row.tokens * job->group - block.first);
    return block;
}

static key_range keys_of_block(const attention_job *job, const query_block *block) {
    int64_t last = block->row.first_token + (block->first + block->count - 1) / job->group;
    return visible_keys(job->problem, &block->row, first_query(job, block).token, last);
}

static tile_region region_of(const attention_job *job, const query_block *block, int64_t tile) {
    key_range range = {0};
    if (block->count > 0) range = within_tile(keys_of_block(job, block), tile);
    return (tile_region){job->problem, &block->row, block->kv_head, range};
}

/* ---- One tile of keys ---- */

/* Returns a block's queries as evenly spaced rows. They are copied to `buffer` if they are not. */
static matrix gather_queries(const attention_job *job, const query_block *block, float *buffer) {
    const strided *q = job->queries;
    const int64_t size = job->head_size;
    query_cursor at = first_query(job, block);
    for (int64_t done = 0; done < block->count; at.head = at.first_head) {
        matrix run = rows_of(q, block->row.batch, at.token, block->count - done, at.head);
        if (job->group == 1) return run;
        const int64_t tokens = at.head == at.first_head && q->strides[2] == size * q->strides[3]
                                   ? run.rows / job->group
                                   : 0;
        if (tokens > 1) { /* each token's heads are one row to copy */
            run.rows = tokens;
            run.columns *= job->group;
        } else {
            run.rows = int_min(run.rows, at.first_head + job->group - at.head);
            run.row_stride = q->strides[2];
            if (run.rows == block->count) return run;
        }
        job->cpu->isa->copy(buffer + done * size, run.columns, &run);
        done += tokens > 1 ? tokens * job->group : run.rows;
        at.token += int_max(tokens, 1);
    }
    return (matrix){buffer, PLI_F32, block->count, size, size, 1};
}

static void prepare_queries(const attention_job *job, const query_block *block, workspace *w) {
    const matrix rows = gather_queries(
        job, block, job->unit ? unit_query_buffer(job, w->unit_memory) : w->query_buffer);
    if (job->unit) {
        unit_pack_queries(job, &rows, w->unit_memory);
        return;
    }
    const bool in_place = rows.dtype == PLI_F32 && rows.column_stride == 1;
    if (!in_place) job->cpu->isa->copy(w->query_buffer, job->head_size, &rows);
    w->queries = in_place ? rows.data : w->query_buffer;
    w->query_stride = in_place ? rows.row_stride : job->head_size;
}

typedef struct {
    key_range range;
    tile_panels keys, values;
    const prefetch_list *during_qk, *during_pv;
    prefetch_queue *queue;
} tile_work;

/* A masked key's zero weight is harmless unless its value is not finite. If PV gives a NaN, this
 * repeats it without the masked keys. The other keys are summed in the same order. */
static void pv_unmasked(const isa *set, const slice_product *p, int row) {
    const float *weights = p->left + row * LEFT_STRIDE;
    float *result = p->result + row * round_up(p->size, PANEL);
    memset(result, 0, (size_t)p->size * sizeof *result);
    for (int key = p->begin; key < p->end; key++)
        if (f32_bits(weights[key]) != f32_bits(-0.0F))
            set->add_scaled(result, weights[key], p->right, key, p->size);
}

/* Computes the `count` queries from the block's query `first`, and moves `at` past them. */
static void attend_slice(const attention_job *job, const tile_work *tile, const workspace *w,
                         query_cursor *at, int64_t first, int count, partial_results out) {
    const isa *set = job->cpu->isa;
    const query_cursor queries = *at;
    const key_range seen = pass_queries(job, at, count, tile->range);
    if (seen.begin >= seen.end) {
        clear_stats(out.stats, count);
        return;
    }
    score_row rows[SLICE_ROWS];
    slice_product p = product_over(seen, w->queries + first * w->query_stride, &tile->keys,
                                   job->head_size, w->scores);
    p.left_stride = w->query_stride;
    p.prefetch = tile->during_qk;
    prefetch_step(tile->queue);
    set->qk[CACHE_INDEX(tile->keys.dtype)][count](&p);
    prefetch_step(tile->queue);
    masked_scores(set, job->problem, &queries, count, seen, w->scores, rows);
    set->exponentiate_rows(rows, count, out.stats);
    if (dropout_rate(job->problem) != 0)
        drop_weights(set, job->problem, queries, count, seen, w->scores);
    p.left = w->scores;
    p.right = &tile->values;
    p.size = job->value_size;
    p.result = out.values;
    p.prefetch = tile->during_pv;
    prefetch_step(tile->queue);
    set->pv[CACHE_INDEX(tile->values.dtype)][count](&p);
    if (!set->has_nan(out.values, count * job->value_stride)) return;
    for (int i = 0; i < count; i++)
        if (set->has_nan(out.values + i * job->value_stride, job->value_size))
            pv_unmasked(set, &p, i);
}

/* Writes the tile's results to `out`, or merges them into it if `merges`. Meanwhile it prefetches
 * what comes next. */
static void attend_tile(const attention_job *job, const query_block *block,
                        const tile_region *region, next_work *next, const workspace *w,
                        partial_results out, bool merges) {
    queue_tile(&next->rows, &next->tile, ATTENTION_VALUES);
    queue_tile(&next->rows, &next->tile, ATTENTION_KEYS);
    if (job->unit) {
        unit_attend_tile(job, block, region, next, w->unit_memory, out, merges);
        return;
    }
    pace_prefetches(&next->rows, 3 * ceil_div(block->count, SLICE_ROWS));
    const isa *set = job->cpu->isa;
    bool reused = block->count > FEW_QUERIES;
    tile_work tile = {.range = region->range,
                      .keys = tile_for_qk(set, region, ATTENTION_KEYS, reused, w->keys),
                      .values = tile_for_pv(set, region, ATTENTION_VALUES, reused, w->values),
                      .queue = &next->rows};
    prefetch_list during_qk, during_pv;
    lists_ahead(set, region, &next->tile, block->count <= SLICE_ROWS, &during_qk, &during_pv);
    query_cursor at = first_query(job, block);
    for (int64_t first = 0; first < block->count; first += SLICE_ROWS) {
        const int count = (int)int_min(SLICE_ROWS, block->count - first);
        tile.during_qk = first == 0 && during_qk.count ? &during_qk : NULL;
        tile.during_pv = first + count == block->count && during_pv.count ? &during_pv : NULL;
        attend_slice(job, &tile, w, &at, first, count,
                     merges ? w->slice : from_query(job, out, first));
        if (merges) merge_results(job, from_query(job, out, first), w->slice, count);
    }
}

/* ---- Tasks ---- */

static int64_t item_count(const attention_job *job) { return job->blocks * job->kv_heads; }

/* An item has a slot for each of a round's tiles, and then one for the earlier rounds' total. */
static partial_results shared_results(const attention_job *job, int64_t item, int64_t slot) {
    return partial_at(workspace_of(job->cpu, pool_threads(job->cpu->pool)) +
                          (item * (job->tiles + 1) + slot) *
                              partial_floats(job->max_queries, job->value_stride),
                      job->max_queries, job->value_stride);
}

/* Tiles vary fastest. The last one is short, and so each thread's run of tasks is equal work. */
static void tile_task(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    int64_t item = task / job->tiles, slot = task % job->tiles;
    query_block block = find_block(job, item),
                following = find_block(job, (task + 1) / job->tiles % item_count(job));
    tile_region region = region_of(job, &block, job->first_tile + slot);
    if (region.range.begin >= region.range.end) return;
    next_work next = {.tile =
                          region_of(job, &following, job->first_tile + (task + 1) % job->tiles)};
    workspace w = thread_workspace(job, thread);
    prepare_queries(job, &block, &w);
    attend_tile(job, &block, &region, &next, &w, shared_results(job, item, slot), false);
}

static void write_results(const attention_job *job, const query_block *block,
                          partial_results totals) {
    float *results = job->problem->results[ATTENTION_RESULT],
          *log_sums = job->problem->results[ATTENTION_LOG_SUMS];
    const int64_t *shape = job->queries->shape, step = job->group == 1 ? shape[2] : 1;
    query_cursor at = first_query(job, block);
    for (int64_t done = 0, count; done < block->count;
         done += count, at.token++, at.head = at.first_head) {
        const int64_t index = (block->row.batch * shape[1] + at.token) * shape[2] + at.head;
        const partial_results run = from_query(job, totals, done);
        count = block->count - done;
        if (job->group > 1) count = int_min(count, at.first_head + job->group - at.head);
        for (int64_t i = 0; log_sums && i < count; i++)
            log_sums[index + i * step] = run.stats[i].max + logf(run.stats[i].sum);
        if (results)
            job->cpu->isa->normalize(
                results + index * job->value_size, step * job->value_size,
                &(matrix){run.values, PLI_F32, count, job->value_size, job->value_stride, 1},
                run.stats);
    }
}

/* The rows of x [batch, tokens, heads, size] that hold a block's queries or results. */
static matrix block_rows(const attention_job *job, const query_block *block, const strided *x) {
    const int64_t first = block->first / job->group;
    matrix rows = rows_of(x, block->row.batch, block->row.first_token + first,
                          ceil_div(block->first + block->count, job->group) - first,
                          block->kv_head * job->group);
    if (x->strides[2] == x->shape[3]) rows.columns *= job->group;
    return rows;
}

/* Returns the block that this thread is likely to take after `item`. It may be empty. */
static query_block following_block(const attention_job *job, const query_block *block,
                                   int64_t item) {
    query_block following = *block;
    if (++following.kv_head < job->kv_heads) return following;
    following.count = 0;
    for (int64_t next = item + 1, end = int_min(item_count(job), next + 2 * job->kv_heads);
         next < end && following.count <= 0; next += job->kv_heads)
        following = find_block(job, next);
    return following;
}

static void attend_block(const attention_job *job, const query_block *block, int64_t item,
                         workspace *w) {
    key_range all = keys_of_block(job, block);
    if (all.begin >= all.end) return;
    int64_t first = all.begin / KEY_TILE, last = (all.end - 1) / KEY_TILE;
    if (job->tiles) {
        for (int64_t slot = int_max(first - job->first_tile, 0);
             slot < job->tiles && job->first_tile + slot <= last; slot++)
            merge_results(job, w->total, shared_results(job, item, slot), block->count);
        return;
    }
    const query_block following = following_block(job, block, item);
    prepare_queries(job, block, w);
    for (int64_t tile = first; tile <= last; tile++) {
        tile_region region = region_of(job, block, tile);
        next_work next = {.tile = tile < last ? region_of(job, block, tile + 1)
                                              : region_of(job, &following, first)};
        if (tile == last && job->results.data)
            queue_rows(&next.rows, block_rows(job, block, &job->results));
        if (tile == last && following.count > 0)
            queue_rows(&next.rows, block_rows(job, &following, job->queries));
        attend_tile(job, block, &region, &next, w, w->total, tile > first);
    }
}

static bool is_last_round(const attention_job *job) {
    return !job->tiles || job->first_tile + job->tiles >= job->all_tiles;
}

static void block_task(void *context, int64_t item, int thread) {
    const attention_job *job = context;
    query_block block = find_block(job, item);
    if (block.count <= 0) return;
    workspace w = thread_workspace(job, thread);
    if (job->first_tile > 0 || !is_last_round(job)) w.total = shared_results(job, item, job->tiles);
    if (job->first_tile == 0) clear_stats(w.total.stats, block.count);
    attend_block(job, &block, item, &w);
    if (is_last_round(job)) write_results(job, &block, w.total);
}

/* With too few blocks for the threads, as when decoding one row, each tile of keys becomes a task,
 * as in Flash-Decoding. If their results do not fit in the workspace at once, they take several
 * rounds. Returns the number of tasks in a round, whether it splits the keys or not. */
static int64_t split_keys(attention_job *job, int64_t most_queries) {
    const int64_t items = item_count(job);
    job->max_queries = int_min(most_queries, job->block_queries);
    const int64_t slot_floats = items * partial_floats(job->max_queries, job->value_stride),
                  room = job->cpu->workspace_floats / int_max(slot_floats, 1) - 1;
    if (job->all_tiles > 1 && room >= int_min(job->all_tiles, FEWEST_ROUND_TILES))
        job->tiles = ceil_div(job->all_tiles, ceil_div(job->all_tiles, room));
    return items * int_max(job->tiles, 1);
}

/* Each block reads its keys anew, so blocks are as large as the thread count allows. Returns
 * whether the pass over the blocks is worth running in parallel. */
static bool plan_tasks(attention_job *job) {
    const int64_t threads = pool_threads(job->cpu->pool),
                  wanted = threads == 1 ? 0 : TASKS_PER_THREAD * threads;
    int64_t most_queries = 0;
    double work = 0;
    for (int64_t index = 0; index < job->rows; index++) {
        const attention_row row = describe_row(job->problem, index);
        most_queries = int_max(most_queries, row.tokens * job->group);
        job->all_tiles = int_max(job->all_tiles, ceil_div(row.keys, KEY_TILE));
        work += (double)row.tokens * (double)row.keys;
    }
    work *= (double)(job->queries->shape[2] * (job->head_size + job->value_size));
    /* Such a row has enough blocks once they are small, and those need no pass that merges. */
    const bool has_long_row = most_queries * job->kv_heads >= 2 * threads * SMALLEST_BLOCK;
    for (job->block_queries = job->unit ? UNIT_BLOCK_QUERIES : BLOCK_QUERIES;;
         job->block_queries /= 2) {
        job->blocks = first_block(job, job->rows);
        job->tiles = 0;
        const bool is_smallest = job->block_queries <= SMALLEST_BLOCK;
        if (item_count(job) >= wanted || (is_smallest && has_long_row)) return true;
        if (!has_long_row && (split_keys(job, most_queries) >= wanted || is_smallest)) break;
    }
    if (!job->tiles) return work >= TASK_MULTIPLY_ADDS;
    return item_count(job) * job->tiles * job->max_queries * job->value_size >= TASK_MULTIPLY_ADDS;
}

static void attention_run(const cpu_context *cpu, const kernel_problem *problem) {
    const strided *q = &problem->operands[ATTENTION_QUERIES],
                  *v = &problem->operands[ATTENTION_VALUES];
    if (q->shape[0] == 0 || q->shape[1] == 0 || q->shape[2] == 0) return;
    attention_job job = {cpu,
                         problem,
                         q,
                         .kv_heads = v->shape[2],
                         .group = q->shape[2] / v->shape[2],
                         .head_size = q->shape[3],
                         .value_size = v->shape[3],
                         .value_stride = round_up(v->shape[3], PANEL)};
    const int64_t token = q->shape[2] * job.value_size;
    job.results = (strided){problem->results[ATTENTION_RESULT],
                            PLI_F32,
                            4,
                            {q->shape[0], q->shape[1], q->shape[2], job.value_size},
                            .strides = {q->shape[1] * token, token, job.value_size, 1}};
    job.unit = attention_unit(cpu->isa, problem);
    job.rows = attention_row_count(problem);
    bool parallel_blocks = plan_tasks(&job);
    for (;; job.first_tile += job.tiles) {
        if (job.tiles) pool_run(cpu->pool, item_count(&job) * job.tiles, tile_task, &job);
        pool_run(parallel_blocks ? cpu->pool : NULL, item_count(&job), block_task, &job);
        if (is_last_round(&job)) return;
    }
}

const cpu_kernel attention_on_cpu = {attention_run, attention_describe};
