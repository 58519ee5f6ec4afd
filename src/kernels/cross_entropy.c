/* An output projection, its cross-entropy and their gradients, a chunk of tokens at a time. The
 * loss is a sum, so its gradients need nothing from the backward pass but a factor: they are
 * computed here, while a chunk's logits exist, and no product is done twice. */
#include "kernels/logits.h"
#include "kernels/work.h"

#include <string.h>

enum { TASK_LOGITS = 32 << 10, BIAS_TASK_CLASSES = 1024 };

typedef struct {
    const isa *set;
    const kernel_problem *problem;
    int64_t first, count; /* the chunk's tokens */
    int64_t classes, stride, tasks;
    bool wants_gradients;
    float losses[CROSS_ENTROPY_MAX_TOKENS];
} chunk;

/* Returns a token's loss, and leaves the gradient of its weighted loss in place of its logits. */
static float score_token(const chunk *c, int64_t token, float *logits) {
    const strided *targets = &c->problem->operands[CROSS_ENTROPY_TARGETS],
                  *bias = optional_operand(c->problem, CROSS_ENTROPY_BIAS);
    int64_t target = integer_entry(targets, token);
    if (target < 0) {
        memset(logits, 0, (size_t)c->classes * sizeof *logits);
        return 0;
    }
    for (int64_t i = 0; bias && i < c->classes; i++) logits[i] += float_entry(bias, i);
    float chosen = logits[target];
    softmax_normalizer normalizer = exponentiate_logits(c->set, logits, (int)c->classes);
    if (c->wants_gradients) {
        float weight = float_entry(&c->problem->operands[CROSS_ENTROPY_TOKEN_WEIGHTS], token),
              factor = weight / normalizer.sum;
        c->set->scale(logits, logits, factor, c->classes);
        logits[target] -= weight;
    }
    return class_loss(normalizer, chosen);
}

static void score_task(void *context, int64_t task, int thread) {
    (void)thread;
    chunk *c = context;
    for (int64_t i = part_begin(c->count, 1, c->tasks, task);
         i < part_begin(c->count, 1, c->tasks, task + 1); i++)
        c->losses[i] = score_token(c, c->first + i, c->problem->scratch + i * c->stride);
}

static void bias_task(void *context, int64_t task, int thread) {
    (void)thread;
    const chunk *c = context;
    int64_t first = task * BIAS_TASK_CLASSES,
            count = int_min(BIAS_TASK_CLASSES, c->classes - first);
    for (int64_t i = 0; i < c->count; i++)
        c->set->add(c->problem->results[CROSS_ENTROPY_BIAS_GRADIENT] + first,
                    c->problem->scratch + i * c->stride + first, count);
}

static void run_chunk(const cpu_context *cpu, chunk *c) {
    float *const *results = c->problem->results;
    const strided *x = &c->problem->operands[CROSS_ENTROPY_INPUT],
                  *w = &c->problem->operands[CROSS_ENTROPY_WEIGHT];
    int64_t width = x->shape[1];
    matrix inputs = {element_at(x->data, x->dtype, c->first * x->strides[0]),
                     x->dtype,
                     c->count,
                     width,
                     x->strides[0],
                     x->strides[1]};
    matrix logit_gradients = {c->problem->scratch, PLI_F32, c->count, c->classes, c->stride, 1};
    const bool is_bf16 = x->dtype == PLI_BF16 && w->dtype == PLI_BF16;
    matmul_into(cpu, (matmul_problem){strided_matrix(inputs), .right = strided_transpose(w)},
                c->problem->scratch, c->stride, false);
    c->tasks = int_min(c->count, 1 + c->count * c->classes / TASK_LOGITS);
    pool_run(cpu->pool, c->tasks, score_task, c);
    if (results[CROSS_ENTROPY_INPUT_GRADIENT])
        matmul_into(cpu,
                    (matmul_problem){strided_matrix(logit_gradients), *w, .allows_bf16 = is_bf16},
                    results[CROSS_ENTROPY_INPUT_GRADIENT] + c->first * width, width, false);
    if (results[CROSS_ENTROPY_WEIGHT_GRADIENT])
        matmul_into(cpu,
                    (matmul_problem){strided_matrix(transposed(logit_gradients)),
                                     strided_matrix(inputs), .allows_bf16 = is_bf16},
                    results[CROSS_ENTROPY_WEIGHT_GRADIENT], width, c->first > 0);
    if (results[CROSS_ENTROPY_BIAS_GRADIENT])
        pool_run(cpu->pool, ceil_div(c->classes, BIAS_TASK_CLASSES), bias_task, c);
}

static void cross_entropy_run(const cpu_context *cpu, const kernel_problem *problem) {
    float *const *results = problem->results;
    const strided *weight = &problem->operands[CROSS_ENTROPY_WEIGHT];
    int64_t tokens = problem->operands[CROSS_ENTROPY_INPUT].shape[0];
    chunk c = {cpu->isa, problem, .classes = weight->shape[0],
               .stride = weight->shape[0] + CROSS_ENTROPY_PADDING,
               .wants_gradients = results[CROSS_ENTROPY_INPUT_GRADIENT] ||
                                  results[CROSS_ENTROPY_WEIGHT_GRADIENT] ||
                                  results[CROSS_ENTROPY_BIAS_GRADIENT]};
    if (results[CROSS_ENTROPY_BIAS_GRADIENT])
        memset(results[CROSS_ENTROPY_BIAS_GRADIENT], 0, (size_t)c.classes * sizeof(float));
    if (results[CROSS_ENTROPY_WEIGHT_GRADIENT] && tokens == 0)
        memset(results[CROSS_ENTROPY_WEIGHT_GRADIENT], 0,
               (size_t)(c.classes * weight->shape[1]) * sizeof(float));

    int64_t max_tokens =
        int_min(CROSS_ENTROPY_MAX_TOKENS,
                int_max(CROSS_ENTROPY_MIN_TOKENS, CROSS_ENTROPY_LOGITS / c.stride));
    double total = 0;
    for (int64_t chunks = ceil_div(tokens, max_tokens), index = 0; index < chunks; index++) {
        c.first = part_begin(tokens, 1, chunks, index);
        c.count = part_begin(tokens, 1, chunks, index + 1) - c.first;
        run_chunk(cpu, &c);
        for (int64_t i = 0; i < c.count; i++)
            total += (double)c.losses[i] *
                     float_entry(&problem->operands[CROSS_ENTROPY_TOKEN_WEIGHTS], c.first + i);
        if (results[CROSS_ENTROPY_LOSSES])
            memcpy(results[CROSS_ENTROPY_LOSSES] + c.first, c.losses,
                   (size_t)c.count * sizeof(float));
    }
    if (results[CROSS_ENTROPY_TOTAL]) *results[CROSS_ENTROPY_TOTAL] = (float)total;
}

static void cross_entropy_describe(kernel_work *work, const kernel_problem *problem) {
    const strided right = strided_transpose(&problem->operands[CROSS_ENTROPY_WEIGHT]);
    matmul_describe(work, &problem->operands[CROSS_ENTROPY_INPUT], &right, 1);
    work->kind = "cross-entropy";
    work->flops *= 1 + (problem->results[CROSS_ENTROPY_INPUT_GRADIENT] != NULL) +
                   (problem->results[CROSS_ENTROPY_WEIGHT_GRADIENT] != NULL);
}

const cpu_kernel cross_entropy_on_cpu = {cross_entropy_run, cross_entropy_describe};
