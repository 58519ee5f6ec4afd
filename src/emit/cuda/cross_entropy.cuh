/* The kernels that run between the matmuls of a fused cross-entropy. */

DEVICE float logit_at(const cross_entropy_arguments *a, const float *logits, int64_t index) {
    return a->bias ? logits[index] + a->bias[index * a->bias_stride] : logits[index];
}

/* A block computes one token's loss, and overwrites its logits with the gradient of its weighted
 * loss. */
KERNEL(score_tokens, cross_entropy_arguments, MAX_BLOCK_THREADS) {
    const int thread = (int)threadIdx.x, threads = (int)blockDim.x, classes = (int)a->classes;
    for (int64_t i = blockIdx.x; i < a->count; i += gridDim.x) {
        const int64_t token = a->first + i, target = a->targets[token * a->target_stride];
        float *logits = a->logits + i * a->stride, max = MINUS_INFINITY, sum = 0;
        if (target < 0) {
            for (int at = thread; at < classes; at += threads) logits[at] = 0;
            if (thread == 0) a->losses[token] = 0;
            continue;
        }
        for (int at = thread; at < classes; at += threads)
            max = fmaxf(max, logit_at(a, logits, at));
        max = team_max(max, threads);
        for (int at = thread; at < classes; at += threads)
            sum += expf(logit_at(a, logits, at) - max);
        sum = team_sum(sum, threads);
        if (thread == target % threads)
            a->losses[token] = max - logit_at(a, logits, target) + logf(sum);
        if (!a->wants_gradients) continue;
        const float weight = a->weights[token * a->weight_stride], factor = weight / sum;
        for (int at = thread; at < classes; at += threads)
            logits[at] = expf(logit_at(a, logits, at) - max) * factor - (at == target ? weight : 0);
    }
}

KERNEL(add_bias_gradient, cross_entropy_arguments, BLOCK_THREADS) {
    FOR_EACH_THREAD (at, a->classes) {
        float sum = 0;
        for (int64_t i = 0; i < a->count; i++) sum += a->logits[i * a->stride + at];
        a->bias_gradient[at] += sum;
    }
}

/* It is launched with a single block, so the order of the sum is fixed. */
KERNEL(total_loss, cross_entropy_arguments, BLOCK_THREADS) {
    double sum = 0;
    FOR_EACH_THREAD (token, a->count)
        sum += (double)a->losses[token] * a->weights[token * a->weight_stride];
    for (int distance = BLOCK_THREADS / 2; distance > 0; distance /= 2)
        sum += shuffle_xor_double(sum, distance);
    if (threadIdx.x == 0) *a->total = (float)sum;
}
