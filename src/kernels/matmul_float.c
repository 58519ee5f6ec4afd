/* Products in f32 multiply-adds.
 *
 * A band of rows, small enough to stay near the core, passes over a range of panels and goes to the
 * epilogue. A right operand that is not in panels is packed while the first band passes, and the
 * thread keeps it for the next bands. A few rows instead meet it as it streams from memory. */
#include "kernels/matmul.h"
#include "kernels/panel.h"

#include <string.h>

enum {
    BAND_ROWS = 48,
    GROUP_BANDS = 16, /* that pass over some columns before any passes over the next */
    TASK_PANELS = 8,
    REACH_STEPS = 6, /* of the depth that a band takes at once */
    KEPT_FLOATS = REACH_STEPS * TASK_PANELS * PANEL_BUFFER_FLOATS,
    LEFT_FLOATS = REACH_STEPS * BAND_ROWS * LEFT_STRIDE,
    BLOCK_STRIDE = TASK_PANELS * PANEL + 16, /* not a power of two, to spread over cache sets */
};

typedef struct {
    const cpu_context *cpu;
    const matmul_problem *problem;
    int64_t rows, depth, columns, batches;
    int64_t row_blocks, column_blocks;
    int64_t step, reach; /* depth in one pass over a panel, and in one pass of a band */
    bool copies_left, packs_right;
    stream_function *stream; /* or NULL */
    int64_t *met;            /* for each thread, where its latest columns start; or NULL */
} matmul_job;

int64_t float_matmul_workspace_floats(void) {
    return LEFT_FLOATS + KEPT_FLOATS + GROUP_BANDS * BAND_ROWS * BLOCK_STRIDE;
}

typedef struct {
    int64_t batch, row, end_row, column, end_column;
    int64_t left_offset, right_offset; /* of the batch */
    float *copied, *packed, *block;
} matmul_task;

/* Some of a task's rows, over a reach of the depth. */
typedef struct {
    int64_t row, rows, from, to;
    float *result;
    bool is_first; /* of its thread to meet these columns, which it fetches and perhaps packs */
} band;

static matrix left_part(const matmul_job *job, const matmul_task *t, int64_t row, int64_t rows,
                        int64_t from, int64_t to) {
    return left_block(&job->problem->left, t->left_offset, row, rows, from, to);
}

/* Says where a panel's step of the depth from `k` is, and what comes after it. */
static void find_right(const matmul_job *job, const matmul_task *t, const band *b, int64_t column,
                       int64_t k, panel_product *product) {
    const strided *right = &job->problem->right;
    int64_t panel_stride = job->problem->right.panel_stride,
            start = t->right_offset + column / PANEL * panel_stride,
            depth_stride = right->strides[right->rank - 2];
    /* The next columns of a dense transposed matrix are one run, if all their depth is wanted. */
    product->next_is_run =
        depth_stride == 1 && panel_stride == PANEL * job->depth && b->to - b->from == job->depth;
    int64_t next = product->next_is_run    ? panel_stride + k * PANEL
                   : k + job->step < b->to ? (k + job->step) * depth_stride
                                           : b->from * depth_stride + panel_stride;
    product->right = submatrix(right, start + k * depth_stride, int_min(job->step, b->to - k),
                               int_min(PANEL, job->columns - column));
    product->next = element_at(right->data, right->dtype, start + next);
    product->next_row_bytes = PANEL * element_bytes(right->dtype);
}

/* The same for an operand that the microkernels cannot read as it lies. */
static void widen_right(const matmul_job *job, int64_t column, int64_t k, int64_t depth,
                        float *packed, panel_product *product) {
    const strided *right = &job->problem->right;
    right_widen(job->cpu->isa, right, k, k + depth, column, packed);
    product->right = (matrix){packed, PLI_F32, depth, PANEL, PANEL, 1};
    if (right->panels_cross_rows) return;
    product->next = quantized_panel(right, column) + panel_bytes(right->format, k + depth);
    product->next_row_bytes = panel_bytes(right->format, BLOCK_SIDE) / BLOCK_SIDE;
}

static void multiply_band(const matmul_job *job, const matmul_task *t, const band *b) {
    for (int64_t k = b->from, step = 0; job->copies_left && k < b->to; k += job->step, step++) {
        matrix part = left_part(job, t, b->row, b->rows, k, int_min(k + job->step, b->to));
        job->cpu->isa->copy(t->copied + step * b->rows * LEFT_STRIDE, LEFT_STRIDE, &part);
    }
    matrix left = left_part(job, t, b->row, b->rows, 0, job->depth);
    panel_product product = {.rows = b->rows,
                             .left_stride = job->copies_left ? LEFT_STRIDE : left.row_stride,
                             .result_stride = BLOCK_STRIDE,
                             .fills_buffer = job->packs_right && b->is_first &&
                                             is_strided(&job->problem->right)};
    int64_t panels = ceil_div(t->end_column - t->column, PANEL);
    float *packed = t->packed;
    for (int64_t panel = 0; panel < panels; panel++)
        for (int64_t k = b->from, step = 0; k < b->to; k += job->step, step++) {
            int64_t depth = int_min(job->step, b->to - k);
            product.left = job->copies_left ? t->copied + step * b->rows * LEFT_STRIDE
                                            : (const float *)left.data + k;
            if (job->packs_right && !b->is_first) {
                product.right = (matrix){packed, PLI_F32, depth, PANEL, PANEL, 1};
            } else if (!is_strided(&job->problem->right)) {
                widen_right(job, t->column + panel * PANEL, k, depth, packed, &product);
            } else {
                find_right(job, t, b, t->column + panel * PANEL, k, &product);
                /* Later bands find it in a cache, from which only f32 is slow to come. */
                if (!b->is_first && product.right.dtype != PLI_F32) product.next = NULL;
            }

            product.result = b->result + panel * PANEL;
            product.accumulate = k > 0;
            panel_multiply(job->cpu->isa, &product, packed);
            if (job->packs_right) packed += depth * PANEL;
        }
}

static void finish(const matmul_job *job, const matmul_task *t, int64_t row, int64_t rows,
                   int64_t end_column, const float *block, int64_t stride) {
    row += t->batch * job->rows;
    job->problem->epilogue(job->problem->context, row, row + rows, t->column, end_column, block,
                           stride);
}

/* Takes the task's whole panels. */
static void stream_columns(const matmul_job *job, matmul_task *t) {
    const matmul_problem *problem = job->problem;
    matrix left = left_part(job, t, t->row, t->end_row - t->row, 0, job->depth),
           right = submatrix(&problem->right,
                             t->right_offset + t->column / PANEL * problem->right.panel_stride,
                             job->depth, (t->end_column - t->column) / PANEL * PANEL);
    stream_product product = {job->depth,
                              right.columns,
                              left.data,
                              left.row_stride,
                              right.data,
                              right.column_stride == 1 ? right.row_stride : right.column_stride,
                              problem->right.panel_stride,
                              t->block};
    if (right.columns == 0) return;
    if (left.dtype != PLI_F32 || left.column_stride != 1) {
        job->cpu->isa->copy(t->packed, job->depth, &left);
        product.left = t->packed;
        product.left_stride = job->depth;
    }
    job->stream(&product);
    finish(job, t, t->row, left.rows, t->column + right.columns, t->block, STREAM_STRIDE);
    t->column += right.columns;
}

/* Tasks go down a group of rows, then across, so that neighbours share their columns. */
static matmul_task find_task(const matmul_job *job, int64_t task, int thread) {
    int64_t in_batch = job->row_blocks * job->column_blocks, tile_rows = job->cpu->isa->tile_rows;
    matmul_task t = {.batch = task / in_batch, .copied = workspace_of(job->cpu, thread)};
    t.packed = t.copied + LEFT_FLOATS;
    t.block = t.packed + KEPT_FLOATS;
    task %= in_batch;
    int64_t group = task / (GROUP_BANDS * job->column_blocks) * GROUP_BANDS,
            height = int_min(GROUP_BANDS, job->row_blocks - group);
    task -= group * job->column_blocks;
    t.row = part_begin(job->rows, tile_rows, job->row_blocks, group + task % height);
    t.end_row = part_begin(job->rows, tile_rows, job->row_blocks, group + task % height + 1);
    t.column = part_begin(job->columns, PANEL, job->column_blocks, task / height);
    t.end_column = part_begin(job->columns, PANEL, job->column_blocks, task / height + 1);
    t.left_offset = batch_offset(&job->problem->left, t.batch);
    t.right_offset = batch_offset(&job->problem->right, t.batch);
    return t;
}

static void multiply_block(void *context, int64_t task, int thread) {
    const matmul_job *job = context;
    matmul_task t = find_task(job, task, thread);
    if (job->stream) stream_columns(job, &t);
    if (t.column == t.end_column) return;

    int64_t rows = t.end_row - t.row, bands = ceil_div(rows, BAND_ROWS),
            tile_rows = job->cpu->isa->tile_rows, place = t.batch * job->columns + t.column;
    bool has_met = job->met && job->met[thread] == place;
    if (job->met && !has_met) job->met[thread] = place;
    if (job->depth == 0) memset(t.block, 0, (size_t)rows * BLOCK_STRIDE * sizeof(float));
    band b = {0};
    do {
        b.from = b.to;
        b.to = int_min(b.from + job->reach, job->depth);
        for (int64_t i = 0; i < bands; i++) {
            b.row = t.row + part_begin(rows, tile_rows, bands, i);
            b.rows = t.row + part_begin(rows, tile_rows, bands, i + 1) - b.row;
            b.result = t.block + (b.row - t.row) * BLOCK_STRIDE;
            b.is_first = i == 0 && !has_met;
            multiply_band(job, &t, &b);
            if (b.to == job->depth)
                finish(job, &t, b.row, b.rows, t.end_column, b.result, BLOCK_STRIDE);
        }
    } while (b.to < job->depth);
}

static void choose_steps(matmul_job *job) {
    int64_t steps = int_max(ceil_div(job->depth, DEPTH_BLOCK), 1);
    job->step = round_up(int_max(ceil_div(job->depth, steps), 1),
                         is_strided(&job->problem->right) ? 16 : PANEL);
    job->reach = job->step * (steps <= REACH_STEPS ? steps : REACH_STEPS / 2);
}

/* A task is one band, unless the depth takes several passes: what is packed then serves only the
 * task that packed it. Tasks are cut finer until threads get equal shares. */
static void choose_blocks(matmul_job *job, int64_t threads) {
    int64_t batches = job->batches, panels = ceil_div(job->columns, PANEL),
            tiles = ceil_div(job->rows, job->cpu->isa->tile_rows);
    double work = (double)batches * (double)ceil_div(job->rows, STREAM_ROWS) * (double)job->depth *
                  (double)job->columns;
    job->row_blocks = ceil_div(job->rows, BAND_ROWS * (job->depth > job->reach ? GROUP_BANDS : 1));
    job->column_blocks = ceil_div(panels, job->stream ? STREAM_COLUMNS / PANEL : TASK_PANELS);
    /* Threads that shared columns would each pack them. */
    if (job->packs_right && !job->copies_left && batches == 1 && panels >= 2 * threads)
        job->column_blocks = round_up(job->column_blocks, threads);
    for (;;) {
        int64_t tasks = batches * job->row_blocks * job->column_blocks;
        if (tasks % threads == 0 || tasks >= TASKS_PER_THREAD * threads ||
            work < 2.0 * TASK_WEIGHTS * (double)tasks)
            return;
        bool tall = job->rows / job->row_blocks > job->columns / job->column_blocks;
        if (job->row_blocks < tiles && (tall || job->column_blocks == panels))
            job->row_blocks++;
        else if (job->column_blocks < panels)
            job->column_blocks++;
        else
            return;
    }
}

/* Widening takes turns from the multiply-adds, so several bands should not each repeat it. */
static bool is_worth_packing(const strided *right) {
    return !has_dense_panels(right) || right->dtype != PLI_F32;
}

/* Rows that are a multiple of 4 KiB apart would crowd a few sets of the cache. */
static bool reads_in_place(const strided *left) {
    const int64_t *strides = left->strides + left->rank - 2;
    return left->dtype == PLI_F32 && strides[1] == 1 && strides[0] % 1024 != 0;
}

static stream_function *choose_stream(const matmul_job *job) {
    const strided *right = &job->problem->right;
    const int64_t *strides = right->strides + right->rank - 2;
    if (!is_strided(right) || job->rows > STREAM_ROWS || job->depth == 0 ||
        job->rows * job->depth > KEPT_FLOATS)
        return NULL;
    if (strides[1] == 1)
        return job->cpu->isa->stream_panels[OPERAND_INDEX(right->dtype)][job->rows];
    return strides[0] == 1 && job->problem->right.panel_stride == PANEL * strides[1]
               ? job->cpu->isa->stream_columns[OPERAND_INDEX(right->dtype)][job->rows]
               : NULL;
}

static matmul_job plan_job(const cpu_context *cpu, const matmul_problem *problem) {
    const matmul_sizes size = sizes_of(problem);
    matmul_job job = {cpu, problem, size.rows, size.depth, size.columns, .batches = size.batches};
    job.copies_left = !reads_in_place(&problem->left);
    job.stream = choose_stream(&job);
    job.packs_right = job.rows > BAND_ROWS && is_worth_packing(&problem->right);
    choose_steps(&job);
    choose_blocks(&job, pool_threads(cpu->pool));
    return job;
}

static void run_alone(matmul_job job) {
    int64_t met[POOL_MAX_THREADS];
    if (job.rows > BAND_ROWS && job.depth <= job.reach)
        job.met = memset(met, -1, (size_t)pool_threads(job.cpu->pool) * sizeof *met);
    pool_run(job.cpu->pool, job.batches * job.row_blocks * job.column_blocks, multiply_block, &job);
}

static void multiply_blocks(void *jobs, int64_t task, int thread) {
    for (matmul_job *job = jobs; job->problem; job++) multiply_block(job, task, thread);
}

/* Products of one band are so short that threads should wait for each other once for all. They are
 * cut alike, so an epilogue may read an earlier one's result. Others have nothing to share. */
void float_matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count) {
    matmul_job jobs[MATMUL_MOST_JOINED + 1];
    int64_t column_blocks = 0;
    bool together = count > 1;
    for (int i = 0; i < count; i++) {
        jobs[i] = plan_job(cpu, &problems[i]);
        together &= jobs[i].rows <= BAND_ROWS && jobs[i].row_blocks == 1;
        column_blocks = int_max(column_blocks, jobs[i].column_blocks);
    }
    jobs[count].problem = NULL;
    for (int i = 0; i < count; i++)
        if (together)
            jobs[i].column_blocks = column_blocks;
        else
            run_alone(jobs[i]);
    if (together) pool_run(cpu->pool, jobs->batches * column_blocks, multiply_blocks, jobs);
}
