/* Runs a routine's thunks on the CPU, and divides each loop nest among threads. */
#include "runtime/cpu.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/tensor.h"
#include "runtime/device.h"
#include "runtime/profile.h"

#include <string.h>

enum { TASK_WORK = 64 << 10, TASKS_PER_THREAD = 4, COLUMN_UNIT = 64, COPY_TASK_BYTES = 256 << 10 };

/* Joined nests take turns on this many elements. Shorter strips restart the streams from memory too
 * often, and longer ones would leave the caches. */
enum { STRIP_ELEMENTS = 32 << 10 };

typedef struct {
    const cpu_context *cpu;
    const plan_thunk *thunk;
    const frame *own;
    int64_t row_parts, column_parts;
    bool splits_columns;
} thunk_run;

void cpu_resolve(const frame *own, const plan_view *view, strided *operand) {
    operand->data = NULL;
    if (view->buffer == NO_BUFFER) return;
    operand->dtype = view->dtype;
    operand->rank = view->rank;
    bool empty = false;
    for (int axis = 0; axis < view->rank; axis++) {
        operand->shape[axis] = own->slots[view->shape[axis]];
        operand->strides[axis] = own->slots[view->strides[axis]];
        empty |= operand->shape[axis] == 0;
    }
    operand->data =
        element_at(own->addresses[view->buffer], view->dtype, empty ? 0 : own->slots[view->offset]);
    operand->panel_stride = view->panel_stride != NO_SLOT ? own->slots[view->panel_stride]
                            : view->rank                  ? PANEL * operand->strides[view->rank - 1]
                                                          : 0;
    operand->skipped_rows = operand->skipped_columns = 0;
    operand->format = view->format == NO_SLOT ? 0 : own->slots[view->format];
    operand->panels_cross_rows =
        view->panels_cross_rows != NO_SLOT && own->slots[view->panels_cross_rows];
    if (operand->panels_cross_rows) *operand = prefer_column_panels(*operand);
}

static void call_nest(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                      int64_t column_end, const float *block, int64_t block_stride) {
    const thunk_run *run = context;
    const plan_nest *nest = &run->thunk->nest;
    nest->function(&(kernel_call){run->own->addresses, run->own->slots, nest->buffers, nest->sizes,
                                  row_begin, row_end, column_begin, column_end, block, block_stride,
                                  nest->context});
}

static void call_joined_nests(thunk_run run, int64_t row, int64_t row_end, int64_t column_begin,
                              int64_t column_end) {
    const plan_thunk *first = run.thunk;
    const int64_t columns = column_end - column_begin,
                  width = first->joined && run.splits_columns ? STRIP_ELEMENTS : columns;
    if (columns == 0) return;
    const int64_t height = first->joined ? ceil_div(STRIP_ELEMENTS, columns) : row_end - row;
    for (; row < row_end; row += height)
        for (int64_t column = column_begin; column < column_end; column += width)
            for (run.thunk = first; run.thunk <= first + first->joined; run.thunk++)
                call_nest(&run, row, int_min(row + height, row_end), column,
                          int_min(column + width, column_end), NULL, 0);
}

static void nest_task(void *context, int64_t task, int thread) {
    (void)thread;
    const thunk_run *run = context;
    const plan_nest *nest = &run->thunk->nest;
    int64_t rows = run->own->slots[nest->rows], group = run->own->slots[nest->row_group],
            columns = run->own->slots[nest->columns];
    int64_t row = task / run->column_parts, column = task % run->column_parts;
    call_joined_nests(*run, part_begin(rows, group, run->row_parts, row),
                      part_begin(rows, group, run->row_parts, row + 1),
                      part_begin(columns, COLUMN_UNIT, run->column_parts, column),
                      part_begin(columns, COLUMN_UNIT, run->column_parts, column + 1));
}

static void run_nests(thunk_run *run) {
    const plan_nest *nest = &run->thunk->nest;
    int64_t rows = run->own->slots[nest->rows], columns = run->own->slots[nest->columns],
            threads = pool_threads(run->cpu->pool), work = 0;
    if (rows == 0 || columns == 0) return;
    run->splits_columns = true;
    for (int i = 0; i <= run->thunk->joined; i++) {
        work += int_min(run->own->slots[run->thunk[i].nest.work], INT64_MAX / MAX_JOINED_NESTS);
        run->splits_columns &= run->thunk[i].nest.splits_columns;
    }
    int64_t tasks = int_min(work / TASK_WORK, TASKS_PER_THREAD * threads);
    if (tasks <= 1 || threads == 1) {
        call_joined_nests(*run, 0, rows, 0, columns);
        return;
    }
    run->row_parts = int_min(tasks, rows / run->own->slots[nest->row_group]);
    run->column_parts =
        run->splits_columns ? int_min(tasks / run->row_parts, ceil_div(columns, COLUMN_UNIT)) : 1;
    pool_run(run->cpu->pool, run->row_parts * run->column_parts, nest_task, run);
}

static void run_matmuls(const thunk_run *first) {
    thunk_run runs[MATMUL_MAX_JOINED];
    matmul_problem problems[MATMUL_MAX_JOINED];
    for (int i = 0; i <= first->thunk->joined; i++) {
        runs[i] = *first;
        runs[i].thunk += i;
        cpu_resolve(first->own, &runs[i].thunk->views[0], &problems[i].left);
        cpu_resolve(first->own, &runs[i].thunk->views[1], &problems[i].right);
        problems[i].allows_bf16 = false;
        problems[i].epilogue = call_nest;
        problems[i].context = &runs[i];
    }
    matmul_run(first->cpu, problems, 1 + first->thunk->joined);
}

static float *floats_in(const frame *own, int buffer) {
    return buffer == NO_BUFFER ? NULL : own->addresses[buffer];
}

void cpu_resolve_kernel(const frame *own, const plan_thunk *thunk, kernel_problem *problem) {
    const kernel_signature *op = &kernel_signatures[thunk->kernel.id];
    for (int i = 0; i < thunk->view_count; i++)
        cpu_resolve(own, &thunk->views[i], &problem->operands[i]);
    for (int i = 0; i < op->attrs; i++) problem->attrs[i] = own->slots[thunk->kernel.attrs[i]];
    for (int i = 0; i < KERNEL_MAX_RESULTS; i++)
        problem->results[i] = i < op->results ? floats_in(own, thunk->kernel.results[i]) : NULL;
    problem->scratch = floats_in(own, thunk->kernel.scratch);
}

static void run_kernel(const thunk_run *run) {
    kernel_problem problem;
    cpu_resolve_kernel(run->own, run->thunk, &problem);
    cpu_kernels[run->thunk->kernel.id]->run(run->cpu, &problem);
}

static void copy_task(void *context, int64_t task, int thread) {
    (void)thread;
    const thunk_run *run = context;
    int64_t begin = task * COPY_TASK_BYTES,
            bytes = int_min(COPY_TASK_BYTES, run->own->slots[run->thunk->copy.bytes] - begin);
    memcpy((char *)run->own->addresses[run->thunk->copy.to] + begin,
           (const char *)run->own->addresses[run->thunk->copy.from] + begin, (size_t)bytes);
}

static pli_status run_check(const thunk_run *run, bool writes_state) {
    strided values = {0};
    cpu_resolve(run->own, &run->thunk->views[0], &values);
    int64_t min = run->own->slots[run->thunk->check.min],
            limit = run->own->slots[run->thunk->check.limit];
    for (int64_t i = 0; values.data && i < values.shape[0]; i++) {
        int64_t value = values.dtype == PLI_I32 ? ((const int32_t *)values.data)[i]
                                                : ((const int64_t *)values.data)[i];
        if (value < min || value >= limit)
            return plan_refuse_value(run->thunk->check.what, value, i, min, limit, writes_state);
    }
    return PLI_OK;
}

pli_status cpu_run(call_stack *stack, frame *own, const routine *code) {
    const cpu_context *cpu = &stack->cpu;
    const bool profiles = profile_is_on();
    for (int i = 0; i < code->thunks.count; i++) {
        const plan_thunk *thunk = &code->thunks.items[i];
        thunk_run run = {.cpu = cpu, .thunk = thunk, .own = own};
        double start = profiles ? clock_seconds() : 0;
        switch (thunk->kind) {
        case THUNK_NEST: run_nests(&run); break;
        case THUNK_MATMUL: run_matmuls(&run); break;
        case THUNK_KERNEL: run_kernel(&run); break;
        case THUNK_COPY:
            pool_run(cpu->pool, ceil_div(own->slots[thunk->copy.bytes], COPY_TASK_BYTES), copy_task,
                     &run);
            break;
        case THUNK_CHECK: TRY(run_check(&run, stack->writes_state)); break;
        case THUNK_LOOP: TRY(run_loop(&cpu_device, stack, own, thunk->loop)); break;
        case THUNK_EXCHANGE: TRY(cpu_exchange(&stack->exchange, own, thunk)); break;
        case THUNK_CALL:
            TRY(thunk->call.function(thunk->call.context, own->addresses, own->slots));
            break;
        }
        int joined = thunk->kind == THUNK_MATMUL || thunk->kind == THUNK_NEST ? thunk->joined : 0;
        if (profiles) profile_thunk(stack, own, code, i, 1 + joined, start);
        i += joined;
    }
    return PLI_OK;
}
