/* Running steps on the CPU, and sharing loops among threads. */
#include "runtime/cpu.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/tensor.h"
#include "runtime/device.h"
#include "runtime/profile.h"

#include <string.h>

enum { TASK_WORK = 64 << 10, TASKS_PER_THREAD = 4, COLUMN_UNIT = 64, COPY_TASK_BYTES = 256 << 10 };

typedef struct {
    const cpu_context *cpu;
    const plan_step *step;
    const frame *own;
    int64_t row_parts, column_parts;
} step_run;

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
    operand->format = view->format == NO_SLOT ? 0 : own->slots[view->format];
    operand->panels_cross_rows =
        view->panels_cross_rows != NO_SLOT && own->slots[view->panels_cross_rows];
    if (operand->panels_cross_rows) *operand = prefer_column_panels(*operand);
}

static void call_nest(void *context, int64_t row_begin, int64_t row_end, int64_t column_begin,
                      int64_t column_end, const float *block, int64_t block_stride) {
    const step_run *run = context;
    const plan_nest *nest = &run->step->nest;
    nest->function(&(kernel_call){run->own->addresses, run->own->slots, nest->buffers, nest->sizes,
                                  row_begin, row_end, column_begin, column_end, block, block_stride,
                                  nest->context});
}

static void loops_task(void *context, int64_t task, int thread) {
    (void)thread;
    const step_run *run = context;
    const plan_nest *nest = &run->step->nest;
    int64_t rows = run->own->slots[nest->rows], group = run->own->slots[nest->row_group],
            columns = run->own->slots[nest->columns];
    int64_t row = task / run->column_parts, column = task % run->column_parts;
    call_nest(context, part_begin(rows, group, run->row_parts, row),
              part_begin(rows, group, run->row_parts, row + 1),
              part_begin(columns, COLUMN_UNIT, run->column_parts, column),
              part_begin(columns, COLUMN_UNIT, run->column_parts, column + 1), NULL, 0);
}

static void run_loops(step_run *run) {
    const plan_nest *nest = &run->step->nest;
    int64_t rows = run->own->slots[nest->rows], columns = run->own->slots[nest->columns],
            threads = pool_threads(run->cpu->pool);
    if (rows == 0 || columns == 0) return;
    int64_t tasks = int_min(run->own->slots[nest->work] / TASK_WORK, TASKS_PER_THREAD * threads);
    if (tasks <= 1 || threads == 1) {
        call_nest(run, 0, rows, 0, columns, NULL, 0);
        return;
    }
    run->row_parts = int_min(tasks, rows / run->own->slots[nest->row_group]);
    run->column_parts =
        nest->splits_columns ? int_min(tasks / run->row_parts, ceil_div(columns, COLUMN_UNIT)) : 1;
    pool_run(run->cpu->pool, run->row_parts * run->column_parts, loops_task, run);
}

static void run_matmuls(const step_run *first) {
    step_run runs[MATMUL_MOST_JOINED];
    matmul_problem problems[MATMUL_MOST_JOINED];
    for (int i = 0; i <= first->step->joined; i++) {
        runs[i] = *first;
        runs[i].step += i;
        cpu_resolve(first->own, &runs[i].step->views[0], &problems[i].left);
        cpu_resolve(first->own, &runs[i].step->views[1], &problems[i].right);
        problems[i].allows_bf16 = false;
        problems[i].epilogue = call_nest;
        problems[i].context = &runs[i];
    }
    matmul_run(first->cpu, problems, 1 + first->step->joined);
}

static float *floats_in(const frame *own, int buffer) {
    return buffer == NO_BUFFER ? NULL : own->addresses[buffer];
}

void cpu_resolve_kernel(const frame *own, const plan_step *step, kernel_problem *problem) {
    const kernel_signature *op = &kernel_signatures[step->kernel.id];
    for (int i = 0; i < step->view_count; i++)
        cpu_resolve(own, &step->views[i], &problem->operands[i]);
    for (int i = 0; i < op->attrs; i++) problem->attrs[i] = own->slots[step->kernel.attrs[i]];
    for (int i = 0; i < KERNEL_MAX_RESULTS; i++)
        problem->results[i] = i < op->results ? floats_in(own, step->kernel.results[i]) : NULL;
    problem->scratch = floats_in(own, step->kernel.scratch);
}

static void run_kernel(const step_run *run) {
    kernel_problem problem;
    cpu_resolve_kernel(run->own, run->step, &problem);
    cpu_kernels[run->step->kernel.id]->run(run->cpu, &problem);
}

static void copy_task(void *context, int64_t task, int thread) {
    (void)thread;
    const step_run *run = context;
    int64_t begin = task * COPY_TASK_BYTES,
            bytes = int_min(COPY_TASK_BYTES, run->own->slots[run->step->copy.bytes] - begin);
    memcpy((char *)run->own->addresses[run->step->copy.to] + begin,
           (const char *)run->own->addresses[run->step->copy.from] + begin, (size_t)bytes);
}

static pli_status run_check(const step_run *run, bool writes_state) {
    strided values = {0};
    cpu_resolve(run->own, &run->step->views[0], &values);
    int64_t min = run->own->slots[run->step->check.min],
            limit = run->own->slots[run->step->check.limit];
    for (int64_t i = 0; values.data && i < values.shape[0]; i++) {
        int64_t value = values.dtype == PLI_I32 ? ((const int32_t *)values.data)[i]
                                                : ((const int64_t *)values.data)[i];
        if (value < min || value >= limit)
            return plan_refuse_value(run->step->check.what, value, i, min, limit, writes_state);
    }
    return PLI_OK;
}

pli_status cpu_run(call_stack *stack, frame *own, const routine *code) {
    const cpu_context *cpu = &stack->cpu;
    const bool profiles = profile_is_on();
    for (int i = 0; i < code->steps.count; i++) {
        const plan_step *step = &code->steps.items[i];
        step_run run = {.cpu = cpu, .step = step, .own = own};
        double start = profiles ? clock_seconds() : 0;
        switch (step->kind) {
        case STEP_LOOPS: run_loops(&run); break;
        case STEP_MATMUL: run_matmuls(&run); break;
        case STEP_KERNEL: run_kernel(&run); break;
        case STEP_COPY:
            pool_run(cpu->pool, ceil_div(own->slots[step->copy.bytes], COPY_TASK_BYTES), copy_task,
                     &run);
            break;
        case STEP_CHECK: TRY(run_check(&run, stack->writes_state)); break;
        case STEP_REPEAT: TRY(run_loop(&cpu_device, stack, own, step->repeat)); break;
        case STEP_EXCHANGE: TRY(cpu_exchange(&stack->exchange, own, step)); break;
        case STEP_CALL:
            TRY(step->call.function(step->call.context, own->addresses, own->slots));
            break;
        }
        int joined = step->kind == STEP_MATMUL ? step->joined : 0;
        if (profiles) profile_step(stack, own, code, i, 1 + joined, start);
        i += joined;
    }
    return PLI_OK;
}
