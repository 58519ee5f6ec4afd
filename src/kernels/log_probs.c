/* Each row's log-probability of its target, with the bits that the fused loss would give. */
#include "kernels/logits.h"

#include <string.h>

static void score_target(const cpu_context *cpu, const kernel_problem *problem, int64_t row,
                         const float *logits, float *scratch) {
    const int classes = (int)problem->operands[LOG_PROBS_LOGITS].shape[1];
    const int64_t target = integer_entry(&problem->operands[LOG_PROBS_TARGETS], row);
    problem->results[0][row] = 0;
    if (target < 0) return;
    const float chosen = logits[target];
    memmove(scratch, logits, (size_t)classes * sizeof *logits);
    problem->results[0][row] =
        class_log_prob(exponentiate_logits(cpu->isa, scratch, classes), chosen);
}

static void log_probs_run(const cpu_context *cpu, const kernel_problem *problem) {
    for_each_logits_row(cpu, problem, score_target);
}

const cpu_kernel log_probs_on_cpu = {.run = log_probs_run};
