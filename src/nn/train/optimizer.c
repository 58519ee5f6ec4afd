/* AdamW and SGD, as PyTorch defines them. Scalars are computed in f64 and depend only on the group,
 * so the graph holds each once. A weight's update reads the moments as assigned, which lets it all
 * fuse into one in-place loop. */
#include "nn/train/optimizer.h"

#include "base/memory.h"

static pli_value *one_minus(pli_value *x) { return pli_sub(pli_float(pli_graph_of(x), 1), x); }

static pli_value *scaled(pli_value *x, pli_value *factor) {
    return pli_mul(x, pli_cast(factor, pli_dtype_of(x)));
}

static pli_value *apply_adamw(const tensor_update *u) {
    pli_value *rate = u->hyperparameters[PLI_LEARNING_RATE];
    pli_value *beta1 = u->hyperparameters[PLI_BETA1], *beta2 = u->hyperparameters[PLI_BETA2];
    pli_value *epsilon = pli_cast(u->hyperparameters[PLI_EPSILON], pli_dtype_of(u->weight));
    pli_value *kept = one_minus(pli_mul(rate, u->hyperparameters[PLI_WEIGHT_DECAY]));
    pli_value *step_size = pli_div(rate, one_minus(pli_pow(beta1, u->number)));
    pli_value *correction = pli_rsqrt(one_minus(pli_pow(beta2, u->number)));

    /* Each moment scales the gradient sum itself, so the scaled gradient is never materialised. */
    pli_value *term = scaled(u->gradient_sum, pli_mul(u->scale, one_minus(beta1)));
    pli_value *root = scaled(u->gradient_sum, pli_mul(u->scale, pli_sqrt(one_minus(beta2))));
    pli_value *m = u->moments[0], *v = u->moments[1];
    m = assign_if(u->applies, m, pli_add(scaled(m, beta1), term));
    v = assign_if(u->applies, v, pli_add(scaled(v, beta2), pli_mul(root, root)));
    pli_value *direction = pli_div(m, pli_add(scaled(pli_sqrt(v), correction), epsilon));
    return pli_sub(scaled(u->weight, kept), scaled(direction, step_size));
}

static pli_value *apply_sgd(const tensor_update *u) {
    pli_value *direction = pli_add(scaled(u->gradient_sum, u->scale),
                                   scaled(u->weight, u->hyperparameters[PLI_WEIGHT_DECAY]));
    pli_value *velocity = u->moments[0];
    if (velocity)
        direction =
            assign_if(u->applies, velocity,
                      pli_add(scaled(velocity, u->hyperparameters[PLI_MOMENTUM]), direction));
    return pli_sub(u->weight, scaled(direction, u->hyperparameters[PLI_LEARNING_RATE]));
}

#define RATE_AND_DECAY [PLI_LEARNING_RATE] = true, [PLI_WEIGHT_DECAY] = true

static const optimizer_def optimizers[] = {
    [PLI_ADAMW] = {"AdamW",
                   2,
                   {RATE_AND_DECAY, [PLI_BETA1] = true, [PLI_BETA2] = true, [PLI_EPSILON] = true},
                   apply_adamw},
    [PLI_SGD] = {"plain SGD", 0, {RATE_AND_DECAY}, apply_sgd},
    [PLI_SGD_MOMENTUM] = {"SGD with momentum",
                          1,
                          {RATE_AND_DECAY, [PLI_MOMENTUM] = true},
                          apply_sgd},
};

const optimizer_def *optimizer_of(pli_optimizer optimizer) {
    return (unsigned)optimizer < (unsigned)COUNT_OF(optimizers) ? &optimizers[optimizer] : NULL;
}
