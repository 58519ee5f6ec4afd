/* One loop nest for one, few and many rows. A task is a block of the result: it copies as much of
 * its rows as fits, streams panels past them, and hands the block to the epilogue. */
#include "base/scalar.h"
#include "kernels/kernels.h"
#include "kernels/panel.h"

#include <string.h>

enum {
    BLOCK_ROWS = 192,
    LEFT_ROWS = 2 * BLOCK_ROWS, /* rows of DEPTH_BLOCK that the copy of the left operand holds */
    LEFT_FLOATS = LEFT_ROWS * LEFT_STRIDE,
    BLOCK_PANELS = 12,
    BLOCK_STRIDE = BLOCK_PANELS * PANEL + 16, /* not a power of two, to spread over cache sets */
    TASKS_PER_THREAD = 4,
    TASK_MULTIPLY_ADDS = 16 << 10, /* less is not worth a thread's attention */
};

typedef struct {
    const cpu_context *cpu;
    const matmul_problem *problem;
    int64_t rows, depth, columns;
    int64_t row_blocks, column_blocks;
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

static void multiply_block(void *context, int64_t task, int thread) {
    const matmul_job *job = context;
    const isa *set = job->cpu->isa;
    const strided *left = &job->problem->left, *right = &job->problem->right;
    int64_t column_block = task % job->column_blocks,
            row_block = task / job->column_blocks % job->row_blocks;
    int64_t batch = task / job->column_blocks / job->row_blocks;
    int64_t row = part_begin(job->rows, set->tile_rows, job->row_blocks, row_block);
    int64_t rows = part_begin(job->rows, set->tile_rows, job->row_blocks, row_block + 1) - row;
    int64_t first_column = part_begin(job->columns, PANEL, job->column_blocks, column_block);
    int64_t last_column = part_begin(job->columns, PANEL, job->column_blocks, column_block + 1);
    int64_t left_offset = batch_offset(left, batch) + row * left->strides[left->rank - 2];
    int64_t right_offset = batch_offset(right, batch);

    float *buffer = workspace_of(job->cpu, thread), *copied = buffer + PANEL_BUFFER_FLOATS,
          *block = copied + LEFT_FLOATS;
    if (job->depth == 0) memset(block, 0, (size_t)rows * BLOCK_STRIDE * sizeof *block);
    int64_t reach = LEFT_ROWS / int_max(rows, 1) * DEPTH_BLOCK;
    for (int64_t from = 0; from < job->depth; from += reach) {
        int64_t to = int_min(from + reach, job->depth);
        for (int64_t k = from; k < to; k += DEPTH_BLOCK) {
            matrix part = submatrix(left, left_offset + k * left->strides[left->rank - 1], rows,
                                    int_min(DEPTH_BLOCK, to - k));
            set->copy(copied + (k - from) / DEPTH_BLOCK * rows * LEFT_STRIDE, LEFT_STRIDE, &part);
        }
        for (int64_t column = first_column; column < last_column; column += PANEL)
            for (int64_t k = from; k < to; k += DEPTH_BLOCK) {
                int64_t offset = right_offset + column / PANEL * job->problem->panel_stride +
                                 k * right->strides[right->rank - 2];
                panel_product product = {
                    .rows = rows,
                    .left = copied + (k - from) / DEPTH_BLOCK * rows * LEFT_STRIDE,
                    .right = submatrix(right, offset, int_min(DEPTH_BLOCK, to - k),
                                       int_min(PANEL, last_column - column)),
                    .result = block + (column - first_column),
                    .result_stride = BLOCK_STRIDE,
                    .accumulate = k > 0};
                panel_multiply(set, &product, buffer);
            }
    }
    row += batch * job->rows;
    job->problem->epilogue(job->problem->context, row, row + rows, first_column, last_column, block,
                           BLOCK_STRIDE);
}

/* Cuts the result into blocks that fit the cache, then finer, until the threads get equal shares.
 */
static void choose_blocks(matmul_job *job, int64_t batches) {
    int64_t threads = job->cpu->pool ? pool_threads(job->cpu->pool) : 1,
            panels = ceil_div(job->columns, PANEL);
    int64_t tiles = ceil_div(job->rows, job->cpu->isa->tile_rows);
    double work = (double)batches * (double)job->rows * (double)job->depth * (double)job->columns;
    job->row_blocks = ceil_div(job->rows, BLOCK_ROWS);
    job->column_blocks = ceil_div(panels, BLOCK_PANELS);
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

void matmul_run(const cpu_context *cpu, const matmul_problem *problem) {
    int rank = problem->left.rank;
    matmul_job job = {cpu, problem, .rows = problem->left.shape[rank - 2],
                      .depth = problem->left.shape[rank - 1],
                      .columns = problem->right.shape[rank - 1]};
    int64_t batches = 1;
    for (int axis = 0; axis < rank - 2; axis++) batches *= problem->left.shape[axis];
    if (batches == 0 || job.rows == 0 || job.columns == 0) return;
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
