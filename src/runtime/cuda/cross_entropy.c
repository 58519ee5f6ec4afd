/* Records the launches of a cross-entropy and its gradients, a chunk of tokens at a time. */
#include "runtime/cuda/session.h"

enum { CLASSES_PER_THREAD = 16 };

static void record_chunk(cuda_session *s, const kernel_problem *problem,
                         const cross_entropy_arguments *a) {
    float *const *results = problem->results;
    const strided *x = &problem->operands[CROSS_ENTROPY_INPUT],
                  *weight = &problem->operands[CROSS_ENTROPY_WEIGHT];
    int64_t width = x->shape[1];
    strided inputs =
                strided_matrix((matrix){element_at(x->data, x->dtype, a->first * x->strides[0]),
                                        x->dtype, a->count, width, x->strides[0], x->strides[1]}),
            logit_gradients =
                strided_matrix((matrix){a->logits, PLI_F32, a->count, a->classes, a->stride, 1}),
            transposed_weight = strided_transpose(weight),
            transposed_gradients = strided_transpose(&logit_gradients);
    record_matmul_into(s, &inputs, &transposed_weight, a->logits, a->stride, false);

    int threads = (int)int_min(MAX_BLOCK_THREADS,
                               next_power_of_two(int_max(WARP, a->classes / CLASSES_PER_THREAD)));
    launch_shape shape = shape_for(a->count * threads, threads);
    shape.shared_bytes = (uint32_t)threads * sizeof(int64_t);
    RECORD(s, CUDA_score_tokens, shape, *a);

    if (results[CROSS_ENTROPY_INPUT_GRADIENT])
        record_matmul_into(s, &logit_gradients, weight,
                           results[CROSS_ENTROPY_INPUT_GRADIENT] + a->first * width, width, false);
    if (results[CROSS_ENTROPY_WEIGHT_GRADIENT])
        record_matmul_into(s, &transposed_gradients, &inputs,
                           results[CROSS_ENTROPY_WEIGHT_GRADIENT], width, a->first > 0);
    if (a->bias_gradient)
        RECORD(s, CUDA_add_bias_gradient, shape_for(a->classes, BLOCK_THREADS), *a);
}

void record_cross_entropy(cuda_session *s, const kernel_problem *problem) {
    float *const *results = problem->results;
    const strided *operands = problem->operands;
    int64_t tokens = operands[CROSS_ENTROPY_INPUT].shape[0],
            width = operands[CROSS_ENTROPY_INPUT].shape[1],
            classes = operands[CROSS_ENTROPY_WEIGHT].shape[0];
    cross_entropy_arguments a = {.logits = problem->scratch,
                                 .losses = results[CROSS_ENTROPY_LOSSES]
                                               ? results[CROSS_ENTROPY_LOSSES]
                                               : session_workspace(s, tokens, sizeof(float)),
                                 .total = results[CROSS_ENTROPY_TOTAL],
                                 .bias_gradient = results[CROSS_ENTROPY_BIAS_GRADIENT],
                                 .targets = operands[CROSS_ENTROPY_TARGETS].data,
                                 .weights = operands[CROSS_ENTROPY_TOKEN_WEIGHTS].data,
                                 .bias = operands[CROSS_ENTROPY_BIAS].data,
                                 .target_stride = operands[CROSS_ENTROPY_TARGETS].strides[0],
                                 .weight_stride = operands[CROSS_ENTROPY_TOKEN_WEIGHTS].strides[0],
                                 .bias_stride = operands[CROSS_ENTROPY_BIAS].strides[0],
                                 .classes = classes,
                                 .stride = round_up(classes, PACKED),
                                 .wants_gradients = results[CROSS_ENTROPY_INPUT_GRADIENT] ||
                                                    results[CROSS_ENTROPY_WEIGHT_GRADIENT] ||
                                                    results[CROSS_ENTROPY_BIAS_GRADIENT]};
    if (a.bias_gradient) record_fill(s, a.bias_gradient, 0, classes * (int64_t)sizeof(float));
    if (results[CROSS_ENTROPY_WEIGHT_GRADIENT] && tokens == 0)
        record_fill(s, results[CROSS_ENTROPY_WEIGHT_GRADIENT], 0,
                    classes * width * (int64_t)sizeof(float));

    int64_t max_tokens = int_min(CROSS_ENTROPY_MAX_TOKENS, /* as the scratch allows */
                                 int_max(CROSS_ENTROPY_MIN_TOKENS,
                                         CROSS_ENTROPY_LOGITS / (classes + CROSS_ENTROPY_PADDING)));
    for (int64_t chunks = ceil_div(tokens, max_tokens), i = 0; i < chunks; i++) {
        a.first = part_begin(tokens, 1, chunks, i);
        a.count = part_begin(tokens, 1, chunks, i + 1) - a.first;
        record_chunk(s, problem, &a);
    }
    a.count = tokens;
    if (a.total)
        RECORD(s, CUDA_total_loss,
               ((launch_shape){1, 1, BLOCK_THREADS, BLOCK_THREADS * sizeof(double)}), a);
}
