/* A task takes some rows and a range of columns: it copies as much of the rows as fits, passes
 * panels over them, and hands each block to the epilogue. A few rows instead meet the right operand
 * as it streams from memory. */
#include "base/scalar.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"

#include <string.h>

enum {
    BLOCK_ROWS = 264,
    LEFT_ROWS = 3 * BLOCK_ROWS, /* rows of DEPTH_BLOCK that the copy of the left operand holds */
    LEFT_FLOATS = LEFT_ROWS * LEFT_STRIDE,
    BLOCK_PANELS = 18, /* most columns of a block, when the rows are copied in several stretches */
    NARROW_PANELS = 4, /* and when they are copied once: the block then stays in a nearer cache */
    BLOCK_STRIDE = BLOCK_PANELS * PANEL + 16, /* not a power of two, to spread over cache sets */
    TASK_PANELS = 48, /* so that a thread that falls behind leaves work for the others to take */
    TASKS_PER_THREAD = 4,
    TASK_MULTIPLY_ADDS = 16 << 10, /* less is not worth a thread's attention */
};

typedef struct {
    const cpu_context *cpu;
    const matmul_problem *problem;
    int64_t rows, depth, columns;
    int64_t row_blocks, column_blocks;
    int64_t step, reach; /* depth in one pass over a panel, and in one copy of the rows */
    bool copies_left;
    stream_function *stream; /* or NULL */
} matmul_job;

int64_t matmul_workspace_floats(void) {
    return PANEL_BUFFER_FLOATS + LEFT_FLOATS + BLOCK_ROWS * BLOCK_STRIDE;
}

static int64_t batch_offset(const strided *operand, int64_t batch) {
    int64_t offset = 0;
    for (int axis = operand->rank - 3; axis >= 0; axis--) {
        offset += batch % operand->shape[axis] * operand->strides[axis];
        batch /= operand->shape[axis];
    }
    return offset;
}

static matrix submatrix(const strided *operand, int64_t offset, int64_t rows, int64_t columns) {
    return (matrix){element_at(operand->data, operand->dtype, offset),
                    operand->dtype,
                    rows,
                    columns,
                    operand->strides[operand->rank - 2],
                    operand->strides[operand->rank - 1]};
}

typedef struct {
    int64_t rows, left_offset, right_offset;
    float *buffer, *copied, *block;
} matmul_task;

static void copy_rows(const matmul_job *job, const matmul_task *t, int64_t from, int64_t to) {
    const strided *left = &job->problem->left;
    float *copied = t->copied;
    for (int64_t k = from; job->copies_left && k < to;
         k += job->step, copied += t->rows * LEFT_STRIDE) {
        matrix part = submatrix(left, t->left_offset + k * left->strides[left->rank - 1], t->rows,
                                int_min(job->step, to - k));
        job->cpu->isa->copy(copied, LEFT_STRIDE, &part);
    }
}

static void multiply_panel(const matmul_job *job, const matmul_task *t, int64_t from, int64_t to,
                           int64_t column, float *result) {
    const strided *right = &job->problem->right;
    int64_t start = t->right_offset + column / PANEL * job->problem->panel_stride,
            depth_stride = right->strides[right->rank - 2];
    const strided *left = &job->problem->left;
    panel_product product = {.rows = t->rows,
                             .left_stride =
                                 job->copies_left ? LEFT_STRIDE : left->strides[left->rank - 2],
                             .result = result,
                             .result_stride = BLOCK_STRIDE};
    /* The next columns of a dense transposed matrix are one run, if all their depth is wanted. */
    product.next_is_run = depth_stride == 1 && job->problem->panel_stride == PANEL * job->depth &&
                          to - from == job->depth;
    const float *copied = t->copied;
    for (int64_t k = from; k < to; k += job->step, copied += t->rows * LEFT_STRIDE) {
        product.left = job->copies_left ? copied : (const float *)left->data + t->left_offset + k;
        int64_t next = product.next_is_run  ? job->problem->panel_stride + k * PANEL
                       : k + job->step < to ? (k + job->step) * depth_stride
                                            : from * depth_stride + job->problem->panel_stride;
        product.right = submatrix(right, start + k * depth_stride, int_min(job->step, to - k),
                                  int_min(PANEL, job->columns - column));
        product.next = element_at(right->data, right->dtype, start + next);
        product.accumulate = k > 0;
        panel_multiply(job->cpu->isa, &product, t->buffer);
    }
}

/* Takes the whole panels from `first` up to `end`, and says where they end. */
static int64_t stream_columns(const matmul_job *job, const matmul_task *t, int64_t row,
                              int64_t first, int64_t end) {
    const matmul_problem *problem = job->problem;
    matrix left = submatrix(&problem->left, t->left_offset, t->rows, job->depth),
           right =
               submatrix(&problem->right, t->right_offset + first / PANEL * problem->panel_stride,
                         job->depth, (end - first) / PANEL * PANEL);
    stream_product product = {job->depth,
                              right.columns,
                              left.data,
                              left.row_stride,
                              right.data,
                              right.column_stride == 1 ? right.row_stride : right.column_stride,
                              problem->panel_stride,
                              t->block};
    if (right.columns == 0) return first;
    if (left.dtype != PLI_F32 || left.column_stride != 1) {
        job->cpu->isa->copy(t->copied, job->depth, &left);
        product.left = t->copied;
        product.left_stride = job->depth;
    }
    job->stream(&product);
    problem->epilogue(problem->context, row, row + t->rows, first, first + right.columns, t->block,
                      STREAM_STRIDE);
    return first + right.columns;
}

static void multiply_block(void *context, int64_t task, int thread) {
    const matmul_job *job = context;
    const strided *left = &job->problem->left;
    int64_t column_block = task % job->column_blocks,
            row_block = task / job->column_blocks % job->row_blocks;
    int64_t batch = task / job->column_blocks / job->row_blocks,
            tile_rows = job->cpu->isa->tile_rows;
    int64_t row = part_begin(job->rows, tile_rows, job->row_blocks, row_block);
    matmul_task t = {.rows = part_begin(job->rows, tile_rows, job->row_blocks, row_block + 1) - row,
                     .left_offset = batch_offset(left, batch) + row * left->strides[left->rank - 2],
                     .right_offset = batch_offset(&job->problem->right, batch),
                     .buffer = workspace_of(job->cpu, thread)};
    t.copied = t.buffer + PANEL_BUFFER_FLOATS;
    t.block = t.copied + LEFT_FLOATS;
    row += batch * job->rows;

    int64_t first = part_begin(job->columns, PANEL, job->column_blocks, column_block),
            end = part_begin(job->columns, PANEL, job->column_blocks, column_block + 1);
    if (job->stream) first = stream_columns(job, &t, row, first, end);
    if (first == end) return;

    bool copies_once = job->depth <= job->reach;
    if (copies_once) copy_rows(job, &t, 0, job->depth);
    if (job->depth == 0) memset(t.block, 0, (size_t)t.rows * BLOCK_STRIDE * sizeof(float));
    int64_t width = (copies_once && t.rows > tile_rows ? NARROW_PANELS : BLOCK_PANELS) * PANEL;
    for (; first < end; first += width) {
        int64_t last = int_min(first + width, end);
        for (int64_t from = 0; from < job->depth; from += job->reach) {
            int64_t to = int_min(from + job->reach, job->depth);
            if (!copies_once) copy_rows(job, &t, from, to);
            for (int64_t column = first; column < last; column += PANEL)
                multiply_panel(job, &t, from, to, column, t.block + (column - first));
        }
        job->problem->epilogue(job->problem->context, row, row + t.rows, first, last, t.block,
                               BLOCK_STRIDE);
    }
}

/* Each task copies its rows for itself, if it must. */
static int64_t most_task_panels(const matmul_job *job) {
    if (job->stream) return STREAM_COLUMNS / PANEL;
    if (job->depth > job->reach) return BLOCK_PANELS;
    return job->copies_left ? TASK_PANELS : 2 * NARROW_PANELS;
}

/* Cuts the result into blocks that fit the cache, then finer, until threads get equal shares. */
static void choose_blocks(matmul_job *job, int64_t batches) {
    int64_t threads = job->cpu->pool ? pool_threads(job->cpu->pool) : 1,
            panels = ceil_div(job->columns, PANEL);
    int64_t tiles = ceil_div(job->rows, job->cpu->isa->tile_rows);
    double work = (double)batches * (double)job->rows * (double)job->depth * (double)job->columns;
    job->row_blocks = ceil_div(job->rows, BLOCK_ROWS);
    int64_t steps_held = LEFT_ROWS / (ceil_div(tiles, job->row_blocks) * job->cpu->isa->tile_rows);
    job->step = job->depth ? round_up(ceil_div(job->depth, ceil_div(job->depth, DEPTH_BLOCK)),
                                      job->problem->right.dtype == QUANTIZED ? QUANTIZED_SIDE : 16)
                           : 1;
    job->reach = job->step *
                 (job->depth <= steps_held * job->step ? steps_held : int_max(steps_held / 2, 1));
    job->column_blocks = ceil_div(panels, most_task_panels(job));
    for (;;) {
        int64_t tasks = batches * job->row_blocks * job->column_blocks;
        if (tasks % threads == 0 || tasks >= TASKS_PER_THREAD * threads ||
            work < 2.0 * TASK_MULTIPLY_ADDS * (double)tasks)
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

/* Rows that are a multiple of 2 KiB apart would crowd a few sets of the cache. */
static bool reads_in_place(const strided *left) {
    const int64_t *strides = left->strides + left->rank - 2;
    return left->dtype == PLI_F32 && strides[1] == 1 && strides[0] % 512 != 0;
}

static stream_function *choose_stream(const matmul_job *job) {
    const strided *right = &job->problem->right;
    const int64_t *strides = right->strides + right->rank - 2;
    if (job->rows > STREAM_ROWS || job->rows * job->depth > LEFT_FLOATS) return NULL;
    if (strides[1] == 1)
        return job->cpu->isa->stream_panels[OPERAND_INDEX(right->dtype)][job->rows];
    return strides[0] == 1 && job->problem->panel_stride == PANEL * strides[1]
               ? job->cpu->isa->stream_columns[OPERAND_INDEX(right->dtype)][job->rows]
               : NULL;
}

void matmul_run(const cpu_context *cpu, const matmul_problem *problem) {
    int rank = problem->left.rank;
    matmul_job job = {cpu, problem, .rows = problem->left.shape[rank - 2],
                      .depth = problem->left.shape[rank - 1],
                      .columns = problem->right.shape[rank - 1]};
    int64_t batches = 1;
    for (int axis = 0; axis < rank - 2; axis++) batches *= problem->left.shape[axis];
    if (batches == 0 || job.rows == 0 || job.columns == 0) return;
    job.copies_left = !reads_in_place(&problem->left);
    job.stream = choose_stream(&job);
    choose_blocks(&job, batches);
    int64_t tasks = batches * job.row_blocks * job.column_blocks;
    if (cpu->pool)
        pool_run(cpu->pool, tasks, multiply_block, &job);
    else
        for (int64_t task = 0; task < tasks; task++) multiply_block(&job, task, 0);
}

static strided operand_of(matrix m) {
    return (strided){
        (void *)m.data, m.dtype, 2, {m.rows, m.columns}, {m.row_stride, m.column_stride}};
}

void matmul_matrices(const cpu_context *cpu, matrix left, matrix right, matmul_epilogue *epilogue,
                     void *context) {
    matmul_run(cpu, &(matmul_problem){operand_of(left), operand_of(right),
                                      PANEL * right.column_stride, epilogue, context});
}

typedef struct {
    const isa *set;
    float *result;
    int64_t stride;
    bool add;
} destination;

static void store_block(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                        int64_t column_end, const float *block, int64_t block_stride) {
    const destination *to = context;
    matrix part = {block, PLI_F32, row_end - row_begin, column_end - column_begin, block_stride, 1};
    float *result = to->result + row_begin * to->stride + column_begin;
    if (!to->add) to->set->copy(result, to->stride, &part);
    for (int64_t row = 0; to->add && row < part.rows; row++)
        to->set->add(result + row * to->stride, block + row * block_stride, part.columns);
}

void matmul_into(const cpu_context *cpu, matrix left, matrix right, float *result, int64_t stride,
                 bool add) {
    matmul_matrices(cpu, left, right, store_block, &(destination){cpu->isa, result, stride, add});
}
