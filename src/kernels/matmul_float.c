/* The matmul driver for f32 multiply-adds, blocked as in BLIS.
 *
 * An MC block of rows, small enough to stay in the core's own cache, is multiplied by a range of
 * panels, kc of the depth at a time, and then goes to the epilogue. If the right operand needs
 * packing, a thread packs it during its first MC block and reuses it for the next ones. A product
 * of only a few rows streams the right operand from memory instead. */
#include "kernels/matmul.h"
#include "kernels/panel.h"

#include <string.h>

enum {
    MC = 48,
    GROUP_BLOCKS = 16, /* MC blocks that use a range of columns before any moves to the next */
    NC_PANELS = 8,
    KC_CHUNKS = 6, /* the most chunks of CHUNK_DEPTH in kc */
    PACKED_FLOATS = KC_CHUNKS * NC_PANELS * PANEL_BUFFER_FLOATS,
    LEFT_FLOATS = KC_CHUNKS * MC * LEFT_STRIDE,
    BLOCK_STRIDE = NC_PANELS * PANEL + 16, /* not a power of two, to spread over cache sets */
    SHORT_RUN_BYTES = 256 << 10,
};

typedef struct {
    const cpu_context *cpu;
    const matmul_problem *problem;
    int64_t rows, depth, columns, batches;
    int64_t row_blocks, column_blocks;
    int64_t chunk_depth, kc; /* depth of one microkernel call, and of one packed block */
    bool copies_left, packs_right;
    stream_function *stream; /* or NULL */
    int64_t *last_column;    /* for each thread, the first column of its last task; or NULL */
} matmul_job;

int64_t float_matmul_workspace_floats(void) {
    return LEFT_FLOATS + PACKED_FLOATS + GROUP_BLOCKS * MC * BLOCK_STRIDE;
}

typedef struct {
    int64_t batch, row, end_row, column, end_column;
    int64_t left_offset, right_offset; /* of the batch */
    float *copied, *packed, *block;
} matmul_task;

/* At most MC of a task's rows, over at most kc of the depth. */
typedef struct {
    int64_t row, rows, from, to;
    float *result;
    bool is_first; /* whether the thread is new to these columns, and so must fetch or pack them */
} mc_block;

static matrix left_part(const matmul_job *job, const matmul_task *t, int64_t row, int64_t rows,
                        int64_t from, int64_t to) {
    return left_block(&job->problem->left, t->left_offset, row, rows, from, to);
}

/* Points `product` at the chunk of a panel that starts at depth `k`, and at what to prefetch
 * next. */
static void find_right(const matmul_job *job, const matmul_task *t, const mc_block *b,
                       int64_t column, int64_t k, panel_product *product) {
    const strided *right = &job->problem->right;
    int64_t panel_stride = job->problem->right.panel_stride,
            start = t->right_offset + column / PANEL * panel_stride,
            depth_stride = right->strides[right->rank - 2];
    /* In a dense transposed matrix, the next columns are contiguous if all their depth is used. */
    product->next_is_contiguous =
        depth_stride == 1 && panel_stride == PANEL * job->depth && b->to - b->from == job->depth;
    int64_t next = product->next_is_contiguous    ? panel_stride + k * PANEL
                   : k + job->chunk_depth < b->to ? (k + job->chunk_depth) * depth_stride
                                                  : b->from * depth_stride + panel_stride;
    product->right =
        submatrix(right, start + k * depth_stride, int_min(job->chunk_depth, b->to - k),
                  int_min(PANEL, job->columns - column));
    product->next = element_at(right->data, right->dtype, start + next);
    product->next_row_bytes = PANEL * element_bytes(right->dtype);
}

/* Like find_right, for an operand that the microkernels cannot read in place. */
static void convert_right(const matmul_job *job, int64_t column, int64_t k, int64_t depth,
                          float *packed, panel_product *product) {
    const strided *right = &job->problem->right;
    right_to_f32(job->cpu->isa, right, k, k + depth, column, packed);
    product->right = (matrix){packed, PLI_F32, depth, PANEL, PANEL, 1};
    if (right->panels_cross_rows) return;
    product->next = quantized_panel(right, column) + panel_bytes(right->format, k + depth);
    product->next_row_bytes = panel_bytes(right->format, BLOCK_SIDE) / BLOCK_SIDE;
}

static void multiply_mc_block(const matmul_job *job, const matmul_task *t, const mc_block *b) {
    for (int64_t k = b->from, chunk = 0; job->copies_left && k < b->to;
         k += job->chunk_depth, chunk++) {
        matrix part = left_part(job, t, b->row, b->rows, k, int_min(k + job->chunk_depth, b->to));
        job->cpu->isa->copy(t->copied + chunk * b->rows * LEFT_STRIDE, LEFT_STRIDE, &part);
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
        for (int64_t k = b->from, chunk = 0; k < b->to; k += job->chunk_depth, chunk++) {
            int64_t depth = int_min(job->chunk_depth, b->to - k);
            product.left = job->copies_left ? t->copied + chunk * b->rows * LEFT_STRIDE
                                            : (const float *)left.data + k;
            if (job->packs_right && !b->is_first) {
                product.right = (matrix){packed, PLI_F32, depth, PANEL, PANEL, 1};
            } else if (!is_strided(&job->problem->right)) {
                convert_right(job, t->column + panel * PANEL, k, depth, packed, &product);
            } else {
                find_right(job, t, b, t->column + panel * PANEL, k, &product);
                /* Later blocks find the panel in a cache, where only f32 needs prefetching. */
                if (!b->is_first && product.right.dtype != PLI_F32) product.next = NULL;
            }

            product.result = b->result + panel * PANEL;
            product.accumulate = k > 0;
            panel_multiply(job->cpu->isa, &product, packed);
            if (job->packs_right) packed += depth * PANEL;
        }
}

static void run_epilogue(const matmul_job *job, const matmul_task *t, int64_t row, int64_t rows,
                         int64_t end_column, const float *block, int64_t stride) {
    row += t->batch * job->rows;
    job->problem->epilogue(job->problem->context, row, row + rows, t->column, end_column, block,
                           stride);
}

/* One row has too few sums in a single stream to keep up with a cache. A short run may well come
 * from one, and if not, it ends before reading ahead has paid. */
static bool reads_one_stream(const matmul_job *job, int64_t rows, const matrix *right) {
    return prefers_one_stream(job->cpu->isa) &&
           (rows > 1 ||
            right->rows * right->columns * element_bytes(right->dtype) > SHORT_RUN_BYTES);
}

/* Computes the task's whole panels with a streaming microkernel, and leaves any partial one. */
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
                              t->block,
                              reads_one_stream(job, left.rows, &right)};
    if (right.columns == 0) return;
    if (left.dtype != PLI_F32 || left.column_stride != 1) {
        job->cpu->isa->copy(t->packed, job->depth, &left);
        product.left = t->packed;
        product.left_stride = job->depth;
    }
    job->stream(&product);
    run_epilogue(job, t, t->row, left.rows, t->column + right.columns, t->block, STREAM_STRIDE);
    t->column += right.columns;
}

/* Tasks go down a group of rows and then across, so that consecutive tasks share their columns. */
static matmul_task find_task(const matmul_job *job, int64_t task, int thread) {
    int64_t in_batch = job->row_blocks * job->column_blocks, tile_rows = job->cpu->isa->tile_rows;
    matmul_task t = {.batch = task / in_batch, .copied = workspace_of(job->cpu, thread)};
    t.packed = t.copied + LEFT_FLOATS;
    t.block = t.packed + PACKED_FLOATS;
    task %= in_batch;
    int64_t group = task / (GROUP_BLOCKS * job->column_blocks) * GROUP_BLOCKS,
            height = int_min(GROUP_BLOCKS, job->row_blocks - group);
    task -= group * job->column_blocks;
    t.row = part_begin(job->rows, tile_rows, job->row_blocks, group + task % height);
    t.end_row = part_begin(job->rows, tile_rows, job->row_blocks, group + task % height + 1);
    t.column = part_begin(job->columns, PANEL, job->column_blocks, task / height);
    t.end_column = part_begin(job->columns, PANEL, job->column_blocks, task / height + 1);
    t.left_offset = batch_offset(&job->problem->left, t.batch);
    t.right_offset = batch_offset(&job->problem->right, t.batch);
    return t;
}

static void multiply_task(void *context, int64_t task, int thread) {
    const matmul_job *job = context;
    matmul_task t = find_task(job, task, thread);
    if (job->stream) stream_columns(job, &t);
    if (t.column == t.end_column) return;

    int64_t rows = t.end_row - t.row, blocks = ceil_div(rows, MC),
            tile_rows = job->cpu->isa->tile_rows, first_column = t.batch * job->columns + t.column;
    bool same_columns = job->last_column && job->last_column[thread] == first_column;
    if (job->last_column && !same_columns) job->last_column[thread] = first_column;
    if (job->depth == 0) memset(t.block, 0, (size_t)rows * BLOCK_STRIDE * sizeof(float));
    mc_block b = {0};
    do {
        b.from = b.to;
        b.to = int_min(b.from + job->kc, job->depth);
        for (int64_t i = 0; i < blocks; i++) {
            b.row = t.row + part_begin(rows, tile_rows, blocks, i);
            b.rows = t.row + part_begin(rows, tile_rows, blocks, i + 1) - b.row;
            b.result = t.block + (b.row - t.row) * BLOCK_STRIDE;
            b.is_first = i == 0 && !same_columns;
            multiply_mc_block(job, &t, &b);
            if (b.to == job->depth)
                run_epilogue(job, &t, b.row, b.rows, t.end_column, b.result, BLOCK_STRIDE);
        }
    } while (b.to < job->depth);
}

static void choose_kc(matmul_job *job) {
    int64_t chunks = int_max(ceil_div(job->depth, CHUNK_DEPTH), 1);
    job->chunk_depth = round_up(int_max(ceil_div(job->depth, chunks), 1),
                                is_strided(&job->problem->right) ? 16 : PANEL);
    job->kc = job->chunk_depth * (chunks <= KC_CHUNKS ? chunks : KC_CHUNKS / 2);
}

/* A task is one MC block. If the depth exceeds kc, a packed right operand serves only the task that
 * packed it, so a task is then a group of blocks. Tasks are split further until the threads get
 * equal shares. */
static void choose_blocks(matmul_job *job, int64_t threads) {
    int64_t batches = job->batches, panels = ceil_div(job->columns, PANEL),
            tiles = ceil_div(job->rows, job->cpu->isa->tile_rows);
    double work = (double)batches * (double)ceil_div(job->rows, STREAM_ROWS) * (double)job->depth *
                  (double)job->columns;
    job->row_blocks = ceil_div(job->rows, MC * (job->depth > job->kc ? GROUP_BLOCKS : 1));
    job->column_blocks = ceil_div(panels, job->stream ? STREAM_COLUMNS / PANEL : NC_PANELS);
    /* Threads that shared columns would each have to pack them. */
    if (job->packs_right && !job->copies_left && batches == 1 && panels >= 2 * threads)
        job->column_blocks = round_up(job->column_blocks, threads);
    for (;;) {
        int64_t tasks = batches * job->row_blocks * job->column_blocks;
        if (tasks % threads == 0 || tasks >= TASKS_PER_THREAD * threads ||
            work < TASK_WEIGHTS * (double)(tasks + batches))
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

/* Converting to f32 competes with the multiply-adds, so each MC block should not repeat it. */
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
        job->rows * job->depth > PACKED_FLOATS)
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
    job.packs_right = job.rows > MC && is_worth_packing(&problem->right);
    choose_kc(&job);
    choose_blocks(&job, pool_threads(cpu->pool));
    return job;
}

static void run_alone(matmul_job job) {
    int64_t last_column[POOL_MAX_THREADS];
    if (job.rows > MC && job.depth <= job.kc)
        job.last_column =
            memset(last_column, -1, (size_t)pool_threads(job.cpu->pool) * sizeof *last_column);
    pool_run(job.cpu->pool, job.batches * job.row_blocks * job.column_blocks, multiply_task, &job);
}

static void multiply_joined_task(void *jobs, int64_t task, int thread) {
    for (matmul_job *job = jobs; job->problem; job++) multiply_task(job, task, thread);
}

/* Products of a single MC block are so short that they share one parallel region, and so one
 * barrier. Their columns are split alike, so an epilogue may read an earlier one's result. Larger
 * products gain nothing from that, and run in turn. */
void float_matmul_run(const cpu_context *cpu, const matmul_problem *problems, int count) {
    matmul_job jobs[MATMUL_MAX_JOINED + 1];
    int64_t column_blocks = 0;
    bool together = count > 1;
    for (int i = 0; i < count; i++) {
        jobs[i] = plan_job(cpu, &problems[i]);
        together &= jobs[i].rows <= MC && jobs[i].row_blocks == 1;
        column_blocks = int_max(column_blocks, jobs[i].column_blocks);
    }
    jobs[count].problem = NULL;
    for (int i = 0; i < count; i++)
        if (together)
            jobs[i].column_blocks = column_blocks;
        else
            run_alone(jobs[i]);
    if (together) pool_run(cpu->pool, jobs->batches * column_blocks, multiply_joined_task, jobs);
}
