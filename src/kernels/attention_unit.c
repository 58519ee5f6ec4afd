/* One tile of attention on the matrix unit. The heads that share a kv head are rows of one product.
 *
 * A block of several slices packs the tile once, for all of them. A block of one slice, as in
 * decoding, reads each panel in place if the unit can, or else packs it into the L1 cache just
 * before its product, while prefetching what comes next. All ways multiply the same operands in the
 * same order. */
#include "kernels/attention_job.h"

#include "base/memory.h"

#include <math.h>

typedef struct {
    uint16_t *queries, *weights, *keys, *values;
    uint16_t *spare_values; /* for pv_unmasked: one panel of columns, like spare_sums */
    float *scores, *outputs, *spare_sums;
    float *query_rows, *key_rows, *value_rows; /* for what must be gathered before it is packed */
} unit_workspace;

static unit_workspace lay_out(workspace_cursor *at, int64_t head_size) {
    const int64_t width = round_up(head_size, PANEL);
    unit_workspace w;
    w.queries = take_bf16(at, UNIT_BLOCK_QUERIES * width);
    w.weights = take_bf16(at, UNIT_SLICE_ROWS * KEY_TILE);
    w.keys = take_bf16(at, KEY_TILE * width);
    w.values = take_bf16(at, KEY_TILE * width);
    w.spare_values = take_bf16(at, KEY_TILE * PANEL);
    w.scores = take_floats(at, UNIT_SLICE_ROWS * LEFT_STRIDE);
    w.outputs = take_floats(at, UNIT_SLICE_ROWS * width);
    w.spare_sums = take_floats(at, UNIT_ROWS * PANEL);
    w.query_rows = w.key_rows = take_floats(at, int_max(UNIT_BLOCK_QUERIES, KEY_TILE) * width);
    w.value_rows = take_floats(at, KEY_TILE * width);
    return w;
}

int64_t unit_attention_floats(int64_t head_size) {
    workspace_cursor at = {0};
    lay_out(&at, head_size);
    return at.floats;
}

static unit_workspace workspace_at(const attention_job *job, float *memory) {
    return lay_out(&(workspace_cursor){memory, 0}, int_max(job->head_size, job->value_size));
}

float *unit_query_buffer(const attention_job *job, float *memory) {
    return workspace_at(job, memory).query_rows;
}

void unit_pack_queries(const attention_job *job, const matrix *queries, float *memory) {
    job->unit->pack_left(workspace_at(job, memory).queries, queries);
}

/* ---- Prefetching, spread over the calls that pack and multiply ---- */

typedef struct {
    prefetch_list all, part;
    int64_t share, done; /* bytes of each panel or, in order, of all together */
} prefetch_plan;

/* Splits plan->all into equal shares. */
static void plan_prefetch(prefetch_plan *plan, int64_t shares) {
    const int64_t bytes = plan->all.bytes * (plan->all.in_order ? plan->all.count : 1);
    plan->share = round_up(ceil_div(bytes, int_max(shares, 1)), CACHE_LINE);
    plan->done = 0;
}

static const prefetch_list *take_shares(prefetch_plan *plan, int64_t shares) {
    const prefetch_list *all = &plan->all;
    if (plan->done >= all->bytes * (all->in_order ? all->count : 1)) return NULL;
    const int64_t first = plan->done / all->bytes, start = plan->done % all->bytes;
    plan->part.count = all->in_order ? 1 : all->count;
    for (int i = 0; i < plan->part.count; i++)
        plan->part.panels[i] = all->panels[first + i] + start;
    plan->part.bytes = int_min(shares * plan->share, all->bytes - start);
    plan->done += plan->part.bytes;
    return &plan->part;
}

/* ---- One slice ---- */

typedef struct {
    const attention_job *job;
    unit_workspace w;
    tile_matrices keys, values;
    bool is_packed;
    prefetch_plan during_qk, during_pv;
    prefetch_queue *queue; /* takes a step with each product */
} unit_tile;

typedef struct {
    query_cursor queries;
    softmax_stats stats[UNIT_SLICE_ROWS];
    int64_t first; /* in the block */
    int count;
    key_range keys; /* from a panel's start */
} unit_slice;

static int64_t depth_of(key_range keys) { return round_up(keys.end - keys.begin, UNIT_DEPTH); }

/* Whether the unit can take `right` as it is, in whole panels and blocks. */
static bool reads_in_place(const unit_tile *t, const matrix *right) {
    return !t->is_packed && t->job->unit->multiply_in_place && right->dtype == PLI_BF16 &&
           right->column_stride == 1 && right->row_stride != 0 && right->rows % UNIT_DEPTH == 0 &&
           right->columns % PANEL == 0;
}

static void qk(unit_tile *t, const unit_slice *s) {
    const matrix_unit *unit = t->job->unit;
    const int64_t depth = round_up(t->job->head_size, UNIT_DEPTH);
    unit_product product = {s->count, depth, t->w.queries + s->first * depth,
                            unit_left_stride(depth), .result_stride = LEFT_STRIDE};
    for (int64_t key = s->keys.begin; key < s->keys.end; key += PANEL) {
        const matrix keys = transposed(*panel_at(&t->keys, key));
        product.result = t->w.scores + key % KEY_TILE;
        prefetch_step(t->queue);
        if (reads_in_place(t, &keys)) {
            product.right = keys.data;
            product.prefetch = take_shares(&t->during_qk, 2);
            unit->multiply_in_place(&product, keys.row_stride);
            continue;
        }
        if (!t->is_packed)
            pack_for_qk(unit, t->w.keys, &t->keys, key, take_shares(&t->during_qk, 1));
        product.right = t->w.keys + (t->is_packed ? qk_offset(key, depth) : 0);
        product.prefetch = take_shares(&t->during_qk, 1);
        unit->multiply(&product);
    }
}

static void softmax(const unit_tile *t, unit_slice *s) {
    const isa *set = t->job->cpu->isa;
    const kernel_problem *problem = t->job->problem;
    score_row rows[UNIT_SLICE_ROWS];
    masked_scores(set, problem, &s->queries, s->count, s->keys, t->w.scores, rows);
    if (dropout_rate(problem) == 0) {
        t->job->unit->softmax(rows, s->count, t->w.weights, s->stats);
        return;
    }
    set->exponentiate_rows(rows, s->count, s->stats);
    drop_weights(set, problem, s->queries, s->count, s->keys, t->w.scores);
    t->job->unit->pack_left(t->w.weights,
                            &(matrix){t->w.scores + s->keys.begin % KEY_TILE, PLI_F32, s->count,
                                      s->keys.end - s->keys.begin, LEFT_STRIDE, 1});
}

/* Packs one panel of columns of the values, from the first of `keys`. */
static void pack_values(unit_tile *t, uint16_t *to, key_range keys, int64_t column,
                        bool prefetches) {
    for (int64_t key = keys.begin; key < keys.end; key += PANEL)
        pack_for_pv(t->job->unit, to + (key - keys.begin) * PANEL, &t->values, key, column,
                    prefetches ? take_shares(&t->during_pv, 1) : NULL);
}

static void pv(unit_tile *t, const unit_slice *s) {
    unit_product product = {s->count, UNIT_DEPTH, t->w.weights, unit_left_stride(depth_of(s->keys)),
                            .result_stride = t->job->value_stride};
    key_range rest = s->keys;
    for (; rest.begin < rest.end && reads_in_place(t, panel_at(&t->values, rest.begin));
         rest.begin += PANEL) {
        const matrix *values = panel_at(&t->values, rest.begin);
        for (int64_t column = 0; column < t->job->value_size; column += PANEL) {
            product.right = (const uint16_t *)values->data + column;
            product.result = t->w.outputs + column;
            product.prefetch = take_shares(&t->during_pv, 2);
            t->job->unit->multiply_in_place(&product, values->row_stride);
        }
        product.left += UNIT_ROWS * UNIT_DEPTH;
        product.accumulate = true;
    }
    if (rest.begin >= rest.end) return;
    product.depth = depth_of(rest);
    for (int64_t column = 0; column < t->job->value_size; column += PANEL) {
        prefetch_step(t->queue);
        if (!t->is_packed) pack_values(t, t->w.values, rest, column, true);
        product.right = t->w.values + (t->is_packed ? pv_offset(rest.begin, column) : 0);
        product.result = t->w.outputs + column;
        product.prefetch = take_shares(&t->during_pv, product.depth / PANEL);
        t->job->unit->multiply(&product);
    }
}

/* A zero weight times a value that is not finite gives NaN. This repeats PV for such a row with
 * those values zeroed, which keeps the order of its sums. */
static void pv_unmasked(unit_tile *t, const unit_slice *s, int row) {
    const int64_t depth = depth_of(s->keys);
    const uint16_t *group = t->w.weights + row / UNIT_ROWS * unit_left_stride(depth),
                   *own = group + row % UNIT_ROWS * UNIT_DEPTH;
    for (int64_t column = 0; column < t->job->value_size; column += PANEL) {
        pack_values(t, t->w.spare_values, s->keys, column, false);
        for (int64_t k = 0; k < depth; k++) {
            if (bf16_to_f32(own[(k - k % UNIT_DEPTH) * UNIT_ROWS + k % UNIT_DEPTH]) != 0) continue;
            for (int i = 0; i < PANEL; i++)
                t->w.spare_values[(k - k % 2) * PANEL + 2 * i + k % 2] = 0;
        }
        t->job->unit->multiply(&(unit_product){UNIT_ROWS, depth, group, .right = t->w.spare_values,
                                               t->w.spare_sums, PANEL});
        memcpy(t->w.outputs + row * t->job->value_stride + column,
               t->w.spare_sums + row % UNIT_ROWS * PANEL, PANEL * sizeof(float));
    }
}

static void attend_slice(unit_tile *t, unit_slice *s, partial_results out, bool merges) {
    const isa *set = t->job->cpu->isa;
    const int64_t stride = t->job->value_stride;
    qk(t, s);
    prefetch_step(t->queue);
    softmax(t, s);
    pv(t, s);
    if (set->has_nan(t->w.outputs, s->count * stride))
        for (int i = 0; i < s->count; i++)
            if (!isnan(s->stats[i].sum) && set->has_nan(t->w.outputs + i * stride, stride))
                pv_unmasked(t, s, i);
    if (merges) {
        merge_results(t->job, out, (partial_results){t->w.outputs, s->stats}, s->count);
        return;
    }
    memcpy(out.stats, s->stats, (size_t)s->count * sizeof *s->stats);
    memcpy(out.values, t->w.outputs, (size_t)(s->count * stride) * sizeof *out.values);
}

/* ---- The tile ---- */

static void prepare_tile(unit_tile *t, const tile_region *region, const tile_region *next,
                         int64_t slices) {
    const attention_job *job = t->job;
    const key_range keys = from_panel_start(region->range);
    const int64_t panels = depth_of(keys) / PANEL, squares = panels * (job->value_stride / PANEL);
    find_matrices(job->cpu->isa, region, ATTENTION_KEYS, t->w.key_rows, &t->keys);
    find_matrices(job->cpu->isa, region, ATTENTION_VALUES, t->w.value_rows, &t->values);
    pace_prefetches(t->queue, slices * (panels + job->value_stride / PANEL + 1));
    t->is_packed = slices > 1;
    if (!t->is_packed) {
        lists_ahead(job->cpu->isa, region, next, true, &t->during_qk.all, &t->during_pv.all);
        plan_prefetch(&t->during_qk, 2 * t->during_qk.all.count);
        plan_prefetch(&t->during_pv, 2 * squares);
        return;
    }
    t->during_qk.all = tile_prefetch_list(job->cpu->isa, next, ATTENTION_KEYS);
    t->during_pv.all = tile_prefetch_list(job->cpu->isa, next, ATTENTION_VALUES);
    plan_prefetch(&t->during_qk, slices * panels);
    plan_prefetch(&t->during_pv, slices * squares);
    pack_tile_for_qk(job->unit, t->w.keys, &t->keys, keys);
    pack_tile_for_pv(job->unit, t->w.values, &t->values, keys);
}

void unit_attend_tile(const attention_job *job, const query_block *block, const tile_region *region,
                      next_work *next, float *memory, partial_results out, bool merges) {
    unit_tile t;
    t.job = job;
    t.w = workspace_at(job, memory);
    t.queue = &next->rows;
    prepare_tile(&t, region, &next->tile, ceil_div(block->count, UNIT_SLICE_ROWS));
    query_cursor query = first_query(job, block);
    unit_slice s;
    job->unit->begin();
    for (s.first = 0; s.first < block->count; s.first += UNIT_SLICE_ROWS) {
        s.count = (int)int_min(UNIT_SLICE_ROWS, block->count - s.first);
        s.queries = query;
        const key_range seen = pass_queries(job, &query, s.count, region->range);
        s.keys = from_panel_start(seen);
        if (seen.begin < seen.end)
            attend_slice(&t, &s, from_query(job, out, s.first), merges);
        else if (!merges)
            clear_stats(out.stats + s.first, s.count);
    }
    job->unit->end();
}
