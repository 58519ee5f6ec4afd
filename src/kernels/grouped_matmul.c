/* The grouped matmul and the grouped outer product. Each group is one matmul, which is cut into
 * tasks in proportion to its cost. All groups' tasks share one parallel region, and each runs
 * matmul's own drivers on one thread, so it has their arithmetic and reads packed weights in place.
 */
#include "kernels/matmul.h"
#include "kernels/work.h"

#include <string.h>

enum {
    MEMORY_ROWS =
        8, /* reading a group's weights costs about as much as multiplying this many rows */
    TALL_ROWS = 256, /* a task with this many rows hides the cost of unpacking its weights */
    ROW_UNIT = 16,
    SPARE_TASKS = 8, /* groups are uneven, so a few threads need more than their usual tasks */
};

typedef enum { FORWARD, BACKWARD, OUTER } grouped_form;

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    grouped_form form;
    int64_t groups, out, in;
    double tasks_per_cost;
    int64_t *first_task; /* [groups + 1] */
} grouped_job;

/* result = left * right[first_row : first_row + depth, first_column : first_column + columns] */
typedef struct {
    matrix left;
    strided right;
    int64_t first_row, first_column, columns;
    float *result; /* row-major */
} group_product;

static int64_t offset_of(const kernel_problem *problem, int64_t group) {
    const strided *offsets = &problem->operands[GROUPED_OFFSETS];
    return ((const int64_t *)offsets->data)[group * offsets->strides[0]];
}

static int64_t rows_in(const kernel_problem *problem, int64_t group) {
    return offset_of(problem, group + 1) - offset_of(problem, group);
}

static group_product product_of(const grouped_job *job, int64_t group) {
    const strided *left = &job->problem->operands[GROUPED_LEFT],
                  *right = &job->problem->operands[GROUPED_RIGHT];
    const int64_t row = offset_of(job->problem, group), weight_row = group * job->out;
    const matrix rows = left_block(left, 0, row, rows_in(job->problem, group), 0, left->shape[1]);
    float *result = job->problem->results[0];
    if (job->form == FORWARD)
        return (group_product){rows,     strided_transpose(right), 0, weight_row,
                               job->out, result + row * job->out};
    if (job->form == BACKWARD)
        return (group_product){rows, *right, weight_row, 0, job->in, result + row * job->in};
    return (group_product){
        transposed(rows), *right, row, 0, job->in, result + weight_row * job->in};
}

/* ---- Cutting a group into tasks ---- */

/* An outer product writes zeros for a group that has no rows. */
static int64_t cost_of(const grouped_job *job, int64_t group) {
    const int64_t rows = rows_in(job->problem, group);
    return rows || job->form == OUTER ? rows + MEMORY_ROWS : 0;
}

/* A group may begin or end within a panel. Its tasks then take that whole panel, and drop the
 * neighbour's columns, on which their own do not depend. */
typedef struct {
    int64_t origin, width, unit; /* of the columns that are computed */
    int64_t row_parts, column_parts;
} group_parts;

static group_parts parts_of(const grouped_job *job, int64_t group, const group_product *p) {
    group_parts parts = {.origin = p->first_column / PANEL * PANEL,
                         .unit = right_window_unit(&p->right)};
    parts.width =
        int_min(round_up(p->first_column + p->columns, PANEL), p->right.shape[1]) - parts.origin;
    const int64_t wanted = 1 + (int64_t)((double)(cost_of(job, group) - 1) * job->tasks_per_cost),
                  tall = int_max(p->left.rows / TALL_ROWS, 1);
    parts.column_parts = int_min(ceil_div(wanted, tall), ceil_div(parts.width, parts.unit));
    parts.row_parts =
        int_min(ceil_div(wanted, parts.column_parts), ceil_div(p->left.rows, ROW_UNIT));
    return parts;
}

/* Numbers the tasks, and returns whether they are worth waking threads for. */
static bool plan_tasks(grouped_job *job) {
    const int64_t threads = pool_threads(job->cpu->pool);
    double cost = 0;
    for (int64_t group = 0; group < job->groups; group++) cost += (double)cost_of(job, group);
    const double worthwhile =
                     cost / MEMORY_ROWS * (double)job->out * (double)job->in / TASK_WEIGHTS,
                 most = (double)(TASKS_PER_THREAD * threads + SPARE_TASKS);
    const bool is_parallel = threads > 1 && worthwhile >= 2;
    job->tasks_per_cost = is_parallel ? (worthwhile < most ? worthwhile : most) / cost : 0;
    job->first_task[0] = 0;
    for (int64_t group = 0; group < job->groups; group++) {
        job->first_task[group + 1] = job->first_task[group];
        if (cost_of(job, group) == 0) continue;
        const group_product product = product_of(job, group);
        const group_parts parts = parts_of(job, group, &product);
        job->first_task[group + 1] += parts.row_parts * parts.column_parts;
    }
    return is_parallel;
}

/* ---- One task ---- */

typedef struct {
    const isa *set;
    const group_product *product;
    int64_t row, column; /* of the task's first result, within the group's; it may be negative */
} task_origin;

static void store_own_columns(void *context, int64_t row_begin, int64_t row_end,
                              int64_t column_begin, int64_t column_end, const float *block,
                              int64_t block_stride) {
    const task_origin *at = context;
    const int64_t columns = at->product->columns, shifted = at->column + column_begin,
                  begin = int_max(shifted, 0), end = int_min(at->column + column_end, columns);
    if (begin >= end) return;
    at->set->copy(at->product->result + (at->row + row_begin) * columns + begin, columns,
                  &(matrix){block + (begin - shifted), PLI_F32, row_end - row_begin, end - begin,
                            block_stride, 1});
}

static int64_t group_of_task(const grouped_job *job, int64_t task) {
    int64_t low = 0, high = job->groups - 1;
    while (low < high) {
        const int64_t middle = (low + high + 1) / 2;
        if (job->first_task[middle] <= task)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

static void multiply_task(void *context, int64_t task, int thread) {
    const grouped_job *job = context;
    const int64_t group = group_of_task(job, task), index = task - job->first_task[group];
    const group_product p = product_of(job, group);
    const group_parts parts = parts_of(job, group, &p);
    const int64_t row_part = index % parts.row_parts, column_part = index / parts.row_parts,
                  row = part_begin(p.left.rows, ROW_UNIT, parts.row_parts, row_part),
                  begin = part_begin(parts.width, parts.unit, parts.column_parts, column_part),
                  end = part_begin(parts.width, parts.unit, parts.column_parts, column_part + 1);
    matrix left = p.left;
    left.data = element_at(left.data, left.dtype, row * left.row_stride);
    left.rows = part_begin(p.left.rows, ROW_UNIT, parts.row_parts, row_part + 1) - row;
    task_origin origin = {job->cpu->isa, &p, row, parts.origin + begin - p.first_column};
    const matmul_problem part = {
        strided_matrix(left),
        right_window(&p.right, p.first_row, left.columns, parts.origin + begin, end - begin),
        .epilogue = store_own_columns, .context = &origin};
    const cpu_context alone = cpu_of_thread(job->cpu, thread);
    matmul_run(&alone, &part, 1);
}

/* ---- The kernels ---- */

static grouped_job job_for(const cpu_context *cpu, const kernel_problem *problem,
                           grouped_form form) {
    const strided *right = &problem->operands[GROUPED_RIGHT];
    const int64_t groups = problem->operands[GROUPED_OFFSETS].shape[0] - 1;
    return (grouped_job){cpu,
                         problem,
                         form,
                         groups,
                         form == OUTER ? problem->operands[GROUPED_LEFT].shape[1]
                                       : right->shape[0] / groups,
                         right->shape[1],
                         .first_task = (int64_t *)(void *)problem->scratch};
}

static void run_groups(grouped_job job) {
    if ((job.form != BACKWARD && job.out == 0) || (job.form != FORWARD && job.in == 0)) return;
    const bool is_parallel = plan_tasks(&job);
    pool_run(is_parallel ? job.cpu->pool : NULL, job.first_task[job.groups], multiply_task, &job);
}

static void grouped_matmul_run(const cpu_context *cpu, const kernel_problem *problem) {
    const grouped_job job =
        job_for(cpu, problem, problem->attrs[GROUPED_BACKWARD] ? BACKWARD : FORWARD);
    const int64_t columns = job.form == FORWARD ? job.out : job.in,
                  used = offset_of(problem, job.groups),
                  spare = (problem->operands[GROUPED_LEFT].shape[0] - used) * columns;
    if (spare) memset(problem->results[0] + used * columns, 0, (size_t)spare * sizeof(float));
    run_groups(job);
}

static void grouped_outer_run(const cpu_context *cpu, const kernel_problem *problem) {
    run_groups(job_for(cpu, problem, OUTER));
}

static void grouped_matmul_describe(kernel_work *work, const kernel_problem *problem) {
    const grouped_job job = job_for(NULL, problem, FORWARD);
    const strided *left = &problem->operands[GROUPED_LEFT];
    strided one = problem->operands[GROUPED_RIGHT];
    one.shape[0] = job.out;
    if (!problem->attrs[GROUPED_BACKWARD]) one = strided_transpose(&one);
    int64_t used = 0;
    for (int64_t group = 0; group < job.groups; group++)
        used += !work->on_host || rows_in(problem, group) > 0;
    matmul_describe(work, left, &one, 1);
    work->kind = "grouped matmul";
    work->bytes += (double)(used - 1) * work_bytes(&one);
}

static void grouped_outer_describe(kernel_work *work, const kernel_problem *problem) {
    const grouped_job job = job_for(NULL, problem, OUTER);
    const strided left = strided_transpose(&problem->operands[GROUPED_LEFT]);
    matmul_describe(work, &left, &problem->operands[GROUPED_RIGHT], 1);
    work->kind = "grouped matmul";
    work->bytes += (double)((job.groups - 1) * job.out * job.in) * sizeof(float);
}

const cpu_kernel grouped_matmul_on_cpu = {grouped_matmul_run, grouped_matmul_describe};
const cpu_kernel grouped_outer_on_cpu = {grouped_outer_run, grouped_outer_describe};
