/* Linear layers, activations and the cross-entropy of given logits. */
#include "pliant_nn.h"

#include <math.h>

static pli_value *times(pli_value *x, double factor) {
    return pli_mul(x, pli_float(pli_graph_of(x), factor));
}

static pli_value *plus(pli_value *x, double term) {
    return pli_add(x, pli_float(pli_graph_of(x), term));
}

/* Applies an activation in f32 at least, so that a 16-bit result is rounded once. Its gradient
 * starts again from x, since the values on the way cost more to keep than to compute. */
static pli_value *activate(pli_value *x, pli_value *(*activation)(pli_value *)) {
    pli_dtype dtype = pli_dtype_of(x);
    bool is_narrow = dtype == PLI_F16 || dtype == PLI_BF16;
    pli_value *y = is_narrow ? pli_cast(activation(pli_cast(x, PLI_F32)), dtype) : activation(x);
    return pli_recompute(y, 1, &x);
}

static pli_value *silu(pli_value *x) { return pli_mul(x, pli_sigmoid(x)); }

static pli_value *gelu(pli_value *x) {
    return pli_mul(times(x, 0.5), plus(pli_erf(times(x, M_SQRT1_2)), 1));
}

/* (1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and keeps the negative tail's digits. */
static pli_value *gelu_tanh(pli_value *x) {
    pli_value *cubic = pli_mul(x, plus(times(pli_mul(x, x), 0.044715), 1));
    return pli_mul(x, pli_sigmoid(times(cubic, 2 * sqrt(2 / M_PI))));
}

/* Unlike max, this has a gradient of 0 at 0. */
pli_value *pli_relu(pli_value *x) {
    pli_value *zero = pli_int(pli_graph_of(x), 0);
    return pli_where(pli_le(x, zero), zero, x);
}

pli_value *pli_silu(pli_value *x) { return activate(x, silu); }

pli_value *pli_gelu(pli_value *x) { return activate(x, gelu); }

pli_value *pli_gelu_tanh(pli_value *x) { return activate(x, gelu_tanh); }

pli_value *pli_linear(pli_value *x, pli_value *weight, pli_value *bias) {
    if (weight && pli_rank(weight) != 2)
        return pli_graph_fail(pli_graph_of(weight), "linear: the weight has rank %d, not 2",
                              pli_rank(weight));
    pli_dtype dtype = pli_dtype_of(x);
    pli_value *columns = pli_transpose(weight, 0, 1);
    if (bias && (dtype == PLI_F16 || dtype == PLI_BF16) && pli_dtype_of(weight) == dtype &&
        pli_dtype_of(bias) == dtype) { /* round once, after the bias */
        pli_value *wide = dtype == PLI_BF16 ? pli_matmul_bf16(x, columns)
                                            : pli_matmul(pli_cast(x, PLI_F32), columns);
        return pli_cast(pli_add(wide, bias), dtype);
    }
    pli_value *product = pli_matmul(x, columns);
    return bias ? pli_add(product, bias) : product;
}

pli_value *pli_one_hot(pli_value *ids, pli_value *classes, pli_dtype dtype) {
    pli_value *all = pli_arange(pli_int(pli_graph_of(ids), 0), classes);
    return pli_cast(pli_eq(pli_unsqueeze(ids, -1), all), dtype);
}

pli_value *pli_cross_entropy(pli_value *logits, pli_value *targets) {
    pli_value *losses = pli_sub(pli_int(pli_graph_of(logits), 0), pli_log_probs(logits, targets));
    pli_dtype dtype = pli_dtype_of(logits);
    return dtype == PLI_F16 || dtype == PLI_BF16 ? pli_cast(losses, dtype) : losses;
}
