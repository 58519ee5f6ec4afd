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
    FEW_QUERIES = 3 * SLICE_ROWS, /* up to here, copying the keys costs more than it saves */
    TASKS_PER_THREAD = 4,
    TASK_MULTIPLY_ADDS = 32 << 10, /* less work is not worth waking a thread */
};

typedef struct {
    partial_results total;
    float *unit_memory; /* the matrix unit's part, which overlaps the fields below */
    float *keys, *values, *queries, *scores;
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
                       BLOCK_QUERIES / SLICE_ROWS * slice_floats(head_size) +
                       2 * tile_buffer_floats(head_size));
}

static workspace thread_workspace(const attention_job *job, int thread) {
    float *memory = workspace_of(job->cpu, thread);
    workspace w = {.total = partial_at(memory, job->block_queries, job->value_stride)};
    w.scores = w.unit_memory = memory + partial_floats(job->block_queries, job->value_stride);
    w.slice = partial_at(w.scores + SLICE_ROWS * LEFT_STRIDE, SLICE_ROWS, job->value_stride);
    w.queries = w.slice.values + partial_floats(SLICE_ROWS, job->value_stride);
    w.keys = w.queries + BLOCK_QUERIES / SLICE_ROWS * slice_floats(job->head_size);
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

static void copy_queries(const attention_job *job, const query_block *block, const workspace *w) {
    if (job->unit) {
        unit_pack_queries(job, block, w->unit_memory);
        return;
    }
    attention_query at = first_query(job, block);
    for (int64_t i = 0; i < block->count;) {
        matrix run = take_queries(job, block, &at, block->count - i);
        copy_to_slices(job->cpu->isa, w->queries, i, &run);
        i += run.rows;
    }
}

/* A masked key's zero weight is harmless unless its value is not finite. If PV gives a NaN, this
 * repeats it without the masked keys. The other keys are summed in the same order. */
static void pv_unmasked(const attention_job *job, const tile_region *region,
                        const tile_panels *values, const float *weights, float *result) {
    memset(result, 0, (size_t)job->value_size * sizeof *result);
    for (int64_t key = region->range.begin; key < region->range.end; key++) {
        float weight = weights[key % KEY_TILE];
        if (f32_bits(weight) != f32_bits(-0.0F))
            job->cpu->isa->add_scaled(result, weight, values, (int)(key % KEY_TILE),
                                      job->value_size);
    }
}

typedef struct {
    tile_region region;
    tile_panels keys, values;
    const prefetch_list *during_qk, *during_pv;
} tile_work;

/* `query` starts at the slice's first query, and is moved past its last. */
static void attend_slice(const attention_job *job, const query_block *slice, attention_query *query,
                         const tile_work *tile, const float *queries, const workspace *w,
                         partial_results out) {
    const isa *set = job->cpu->isa;
    tile_region region = tile->region;
    attention_query each[SLICE_ROWS];
    for (int64_t i = 0; i < slice->count; i++, next_query(job, slice, query)) each[i] = *query;
    region.range = within_tile(
        visible_keys(job->problem, &slice->row, each[0].token, each[slice->count - 1].token),
        region.range.begin / KEY_TILE);
    if (region.range.begin >= region.range.end) {
        clear_stats(out.stats, slice->count);
        return;
    }
    slice_product product =
        product_over(region.range, queries, &tile->keys, job->head_size, w->scores);
    product.prefetch = tile->during_qk;
    set->qk[OPERAND_INDEX(tile->keys.dtype)][slice->count](&product);
    score_row rows[SLICE_ROWS];
    masked_scores(set, job->problem, each, (int)slice->count, region.range, w->scores, rows);
    set->exponentiate_rows(rows, (int)slice->count, out.stats);
    for (int64_t i = 0; dropout_rate(job->problem) != 0 && i < slice->count; i++)
        drop_weights(set, job->problem, each[i], region.range, rows[i].scores);
    product = product_over(region.range, w->scores, &tile->values, job->value_size, out.values);
    product.prefetch = tile->during_pv;
    set->pv[OPERAND_INDEX(tile->values.dtype)][slice->count](&product);
    if (!set->has_nan(out.values, slice->count * job->value_stride)) return;
    for (int64_t i = 0; i < slice->count; i++)
        if (set->has_nan(out.values + i * job->value_stride, job->value_size))
            pv_unmasked(job, &region, &tile->values, w->scores + i * LEFT_STRIDE,
                        out.values + i * job->value_stride);
}

/* Writes the tile's results to `out`, or merges them into it if `merges`. Meanwhile it prefetches
 * the keys of `next`. */
static void attend_tile(const attention_job *job, const query_block *block,
                        const tile_region *region, const tile_region *next, const workspace *w,
                        partial_results out, bool merges) {
    if (job->unit) {
        unit_attend_tile(job, block, region, next, w->unit_memory, out, merges);
        return;
    }
    const isa *set = job->cpu->isa;
    bool reused = block->count > FEW_QUERIES;
    tile_work tile = {.region = *region,
                      .keys = tile_for_qk(set, region, ATTENTION_KEYS, reused, w->keys),
                      .values = tile_for_pv(set, region, ATTENTION_VALUES, reused, w->values)};
    prefetch_list values = tile_prefetch_list(set, region, ATTENTION_VALUES),
                  next_keys = tile_prefetch_list(set, next, ATTENTION_KEYS);
    attention_query query = first_query(job, block);
    query_block slice = *block;
    for (int64_t first = 0; first < block->count; first += SLICE_ROWS) {
        slice.count = int_min(SLICE_ROWS, block->count - first);
        tile.during_qk = first == 0 ? &values : NULL;
        tile.during_pv = first + slice.count == block->count ? &next_keys : NULL;
        attend_slice(job, &slice, &query, &tile,
                     w->queries + first / SLICE_ROWS * slice_floats(job->head_size), w,
                     merges ? w->slice : from_query(job, out, first));
        if (merges) merge_results(job, from_query(job, out, first), w->slice, slice.count);
    }
}

/* ---- Tasks ---- */

static int64_t item_count(const attention_job *job) { return job->blocks * job->kv_heads; }

static partial_results shared_results(const attention_job *job, int64_t item, int64_t tile) {
    return partial_at(workspace_of(job->cpu, pool_threads(job->cpu->pool)) +
                          (item * job->tiles + tile) *
                              partial_floats(job->max_queries, job->value_stride),
                      job->max_queries, job->value_stride);
}

/* Tiles vary fastest. The last one is short, and so each thread's run of tasks is equal work. */
static void tile_task(void *context, int64_t task, int thread) {
    const attention_job *job = context;
    int64_t item = task / job->tiles, tile = task % job->tiles;
    query_block block = find_block(job, item),
                following = find_block(job, (task + 1) / job->tiles % item_count(job));
    tile_region region = region_of(job, &block, tile),
                next = region_of(job, &following, (task + 1) % job->tiles);
    if (region.range.begin >= region.range.end) return;
    workspace w = thread_workspace(job, thread);
    copy_queries(job, &block, &w);
    attend_tile(job, &block, &region, &next, &w, shared_results(job, item, tile), false);
}

static void write_results(const attention_job *job, const query_block *block,
                          partial_results totals) {
    float *results = job->problem->results[ATTENTION_RESULT],
          *log_sums = job->problem->results[ATTENTION_LOG_SUMS];
    const int64_t *shape = job->queries->shape, step = job->group == 1 ? shape[2] : 1;
    attention_query at = first_query(job, block);
    for (int64_t done = 0, count; done < block->count; done += count) {
        const int64_t index = (block->row.batch * shape[1] + at.token) * shape[2] + at.head;
        const partial_results run = from_query(job, totals, done);
        count = take_queries(job, block, &at, block->count - done).rows;
        for (int64_t i = 0; log_sums && i < count; i++)
            log_sums[index + i * step] = run.stats[i].max + logf(run.stats[i].sum);
        if (results)
            job->cpu->isa->normalize(
                results + index * job->value_size, step * job->value_size,
                &(matrix){run.values, PLI_F32, count, job->value_size, job->value_stride, 1},
                run.stats);
    }
}

static void attend_block(const attention_job *job, const query_block *block, int64_t item,
                         const workspace *w) {
    key_range all = keys_of_block(job, block);
    if (all.begin >= all.end) return;
    int64_t first = all.begin / KEY_TILE, last = (all.end - 1) / KEY_TILE;
    if (job->tiles) {
        for (int64_t tile = first; tile <= last; tile++)
            merge_results(job, w->total, shared_results(job, item, tile), block->count);
        return;
    }
    query_block following = {0};
    if (item + 1 < item_count(job)) following = find_block(job, item + 1);
    copy_queries(job, block, w);
    for (int64_t tile = first; tile <= last; tile++) {
        tile_region region = region_of(job, block, tile),
                    next = tile < last ? region_of(job, block, tile + 1)
                                       : region_of(job, &following, first);
        attend_tile(job, block, &region, &next, w, w->total, tile > first);
    }
}

static void block_task(void *context, int64_t item, int thread) {
    const attention_job *job = context;
    query_block block = find_block(job, item);
    if (block.count <= 0) return;
    workspace w = thread_workspace(job, thread);
    clear_stats(w.total.stats, block.count);
    attend_block(job, &block, item, &w);
    write_results(job, &block, w.total);
}

/* The matrix unit packs each tile once per block, so its blocks are as large as the thread count
 * allows. */
static void choose_blocks(attention_job *job) {
    int64_t threads = pool_threads(job->cpu->pool);
    for (job->block_queries = job->unit ? UNIT_BLOCK_QUERIES : BLOCK_QUERIES;;
         job->block_queries /= 2) {
        job->blocks = first_block(job, job->rows);
        if (job->block_queries <= BLOCK_QUERIES || threads == 1 ||
            item_count(job) >= TASKS_PER_THREAD * threads)
            return;
    }
}

/* With too few blocks for the threads, as when decoding one row, each tile of keys becomes a task,
 * as in Flash-Decoding. Returns whether the pass over the blocks is worth running in parallel. */
static bool plan_tasks(attention_job *job) {
    int64_t threads = pool_threads(job->cpu->pool), items = item_count(job), tiles = 0;
    if (threads == 1 || items >= TASKS_PER_THREAD * threads) return true;
    double pairs = 0;
    for (int64_t index = 0; index < job->rows; index++) {
        attention_row row = describe_row(job->problem, index);
        tiles = int_max(tiles, ceil_div(row.keys, KEY_TILE));
        job->max_queries =
            int_max(job->max_queries, int_min(row.tokens * job->group, job->block_queries));
        pairs += (double)row.tokens * (double)row.keys;
    }
    double work = (double)(job->queries->shape[2] * (job->head_size + job->value_size));
    if (tiles <= 1 || items * tiles * partial_floats(job->max_queries, job->value_stride) >
                          job->cpu->workspace_floats)
        return pairs * work >= TASK_MULTIPLY_ADDS;
    job->tiles = tiles;
    return items * tiles * job->max_queries * job->value_size >= TASK_MULTIPLY_ADDS;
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
    job.unit = attention_unit(cpu->isa, problem);
    job.rows = attention_row_count(problem);
    choose_blocks(&job);

    bool parallel_blocks = plan_tasks(&job);
    if (job.tiles) pool_run(cpu->pool, item_count(&job) * job.tiles, tile_task, &job);
    if (parallel_blocks)
        pool_run(cpu->pool, item_count(&job), block_task, &job);
    else
        for (int64_t item = 0; item < item_count(&job); item++) block_task(&job, item, 0);
}

const cpu_kernel attention_on_cpu = {attention_run, attention_describe};
