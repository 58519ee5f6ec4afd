/* Sampling from one row of logits, and normalising one. The kernels and the host's functions in
 * runtime/logits.c share these, so both give the same bits. */
#ifndef PLIANT_KERNELS_LOGITS_H
#define PLIANT_KERNELS_LOGITS_H

#include "kernels/kernels.h"

#include <math.h>

static inline int64_t row_scratch_floats(int64_t classes) {
    return LOGITS_SCRATCH_ROWS * classes + LOGITS_PADDING;
}

/* The class at `draw`, from [0, 1), of the distribution that the settings leave. It is -1 if the
 * logits hold NaN or their greatest is not finite. They may lie at the start of the scratch. */
int sample_row(const float *logits, int classes, const pli_sampling *settings, double draw,
               float *scratch);

typedef struct {
    float max, sum, log_sum; /* of the logits, and of exp(logit - max) */
} softmax_normalizer;

/* Replaces each logit with exp(logit - max). The row needs LOGITS_PADDING floats after it. */
static inline softmax_normalizer exponentiate_logits(const isa *set, float *logits, int classes) {
    softmax_stats stats = set->exponentiate(&(score_row){logits, 1, NULL, 0, classes, 0, classes});
    return (softmax_normalizer){stats.max, stats.sum, logf(stats.sum)};
}

static inline float class_loss(softmax_normalizer normalizer, float logit) {
    return normalizer.max - logit + normalizer.log_sum;
}

/* Subtracting from zero gives a certain class 0, where negating would give -0. */
static inline float class_log_prob(softmax_normalizer normalizer, float logit) {
    return 0 - class_loss(normalizer, logit);
}

/* Calls `run` for each row of the problem's first operand, in parallel. The row is contiguous, and
 * may be a copy at the start of the scratch, which has row_scratch_floats. */
typedef void logits_function(const cpu_context *cpu, const kernel_problem *problem, int64_t row,
                             const float *logits, float *scratch);
void for_each_logits_row(const cpu_context *cpu, const kernel_problem *problem,
                         logits_function *run);

static inline float float_entry(const strided *list, int64_t index) {
    return ((const float *)list->data)[index * list->strides[0]];
}

static inline int64_t integer_entry(const strided *list, int64_t index) {
    return ((const int64_t *)list->data)[index * list->strides[0]];
}

#endif
