/* Sharing rows of logits among threads. */
#include "kernels/logits.h"

enum { TASK_LOGITS = 8192 };

typedef struct {
    const cpu_context *cpu;
    const kernel_problem *problem;
    logits_function *run;
    int64_t tasks;
} logits_job;

static void logits_task(void *context, int64_t task, int thread) {
    (void)thread;
    const logits_job *job = context;
    const strided *x = &job->problem->operands[0];
    const int64_t rows = x->shape[0], classes = x->shape[1], stride = x->strides[1];
    float *scratch = job->problem->scratch + task * row_scratch_floats(classes);
    for (int64_t row = part_begin(rows, 1, job->tasks, task);
         row < part_begin(rows, 1, job->tasks, task + 1); row++) {
        const float *logits = (const float *)x->data + row * x->strides[0];
        for (int64_t i = 0; stride != 1 && i < classes; i++) scratch[i] = logits[i * stride];
        job->run(job->cpu, job->problem, row, stride == 1 ? logits : scratch, scratch);
    }
}

void for_each_logits_row(const cpu_context *cpu, const kernel_problem *problem,
                         logits_function *run) {
    const int64_t *shape = problem->operands[0].shape;
    int64_t tasks =
        int_min(int_min(shape[0], LOGITS_MAX_TASKS), ceil_div(shape[0] * shape[1], TASK_LOGITS));
    pool_run(cpu->pool, tasks, logits_task, &(logits_job){cpu, problem, run, tasks});
}
