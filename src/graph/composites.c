/* Norms, softmax, RoPE, random numbers and dropout, in plain ops. Fusion makes one loop nest of
 * each. They work in f32 at least, and round once. */
#include "graph/graph.h"

#include <math.h>

static pli_value *as_real(pli_value *x) {
    return dtype_is_real(x->dtype) ? widened(x) : pli_cast(x, PLI_F32);
}

static pli_value *rounded_like(pli_value *result, const pli_value *x) {
    return pli_cast(result, dtype_is_real(x->dtype) ? x->dtype : PLI_F32);
}

static pli_value *keeping_axis(pli_value *(*reduce)(pli_value *, int), pli_value *x, int axis) {
    return pli_unsqueeze(reduce(x, axis), axis);
}

static pli_value *below_max(pli_value *x, int axis) {
    return pli_sub(x, pli_stop_gradient(keeping_axis(pli_amax, x, axis)));
}

pli_value *pli_softmax(pli_value *x, int axis) {
    OPERATION(g, "softmax", x);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    pli_value *weights = pli_exp(below_max(as_real(x), axis));
    return rounded_like(
        pli_mul(weights, pli_div(pli_int(g, 1), keeping_axis(pli_sum, weights, axis))), x);
}

pli_value *pli_log_softmax(pli_value *x, int axis) {
    OPERATION(g, "log_softmax", x);
    if (!resolve_axis(g, x->rank, &axis)) return NULL;
    pli_value *shifted = below_max(as_real(x), axis);
    return rounded_like(pli_sub(shifted, pli_log(keeping_axis(pli_sum, pli_exp(shifted), axis))),
                        x);
}

static pli_value *over_root_mean_square(pli_value *x, pli_value *weight, double epsilon) {
    pli_value *mean_square = keeping_axis(pli_mean, pli_mul(x, x), -1);
    pli_value *unit =
        pli_mul(x, pli_rsqrt(pli_add(mean_square, pli_float(pli_graph_of(x), epsilon))));
    return weight ? pli_mul(unit, weight) : unit;
}

pli_value *pli_rms_norm(pli_value *x, pli_value *weight, double epsilon) {
    OPERATION(g, "rms_norm", x, weight ? weight : x);
    return rounded_like(over_root_mean_square(as_real(x), weight, epsilon), x);
}

pli_value *pli_layer_norm(pli_value *x, pli_value *weight, pli_value *bias, double epsilon) {
    OPERATION(g, "layer_norm", x, weight ? weight : x, bias ? bias : x);
    pli_value *wide = as_real(x);
    pli_value *scaled =
        over_root_mean_square(pli_sub(wide, keeping_axis(pli_mean, wide, -1)), weight, epsilon);
    return rounded_like(bias ? pli_add(scaled, bias) : scaled, x);
}

/* A head is seen as two halves, so that swapping them is a reversed view and not a copy. */
pli_value *pli_rope(pli_value *x, pli_value *positions, pli_value *frequencies) {
    OPERATION(g, "rope", x, positions, frequencies);
    if (x->rank < 2 || frequencies->rank != 1 || positions->rank > x->rank - 2)
        return pli_graph_fail(g,
                              "expected x [..., heads, d], positions [...] and frequencies [d/2]");
    if (!graph_unify(g, x->shape[x->rank - 1], sym_times(&g->syms, frequencies->shape[0], 2),
                     "the head size and twice the frequencies"))
        return NULL;
    pli_value *halves =
        pli_unflatten(as_real(x), -1, PLI_VALUES(pli_int(g, 2), pli_dim(frequencies, 0)));
    pli_value *rates = as_real(frequencies), *places = pli_cast(positions, pli_dtype_of(rates));
    for (int i = 0; i < 3; i++) places = pli_unsqueeze(places, -1);
    pli_value *angles = pli_mul(places, rates); /* [..., 1, 1, d/2] */
    pli_value *signs = pli_unsqueeze(
        pli_sub(pli_mul(iota_of(g, sym_constant(&g->syms, 2)), pli_int(g, 2)), pli_int(g, 1)), -1);
    pli_value *straight = pli_mul(halves, pli_cos(angles));
    pli_value *crossed =
        pli_mul(pli_slice(halves, -2, NULL, NULL, -1), pli_mul(pli_sin(angles), signs));
    return rounded_like(pli_flatten(pli_add(straight, crossed), -2, -1), x);
}

/* ---- Random numbers ---- */

static pli_value *bits_for(pli_graph *g, pli_value *key, pli_value *counter, int rank,
                           pli_value *const *sizes) {
    const sym *shape[PLI_MAX_RANK];
    if (!dtype_is_integer(key->dtype) || !dtype_is_integer(counter->dtype))
        return pli_graph_fail(g, "the key and the counter must be integers");
    if (!sizes_of(g, rank, sizes, shape)) return NULL;
    pli_value *places = reshape_to(iota_of(g, sym_product(&g->syms, rank, shape)), rank, shape);
    pli_value *counters = pli_add(places, broadcast_to(pli_cast(counter, PLI_I64), rank, shape));
    return pli_random_bits(broadcast_to(pli_cast(key, PLI_I64), rank, shape), counters);
}

/* 24 of the bits, from bit `lowest` up, as a number in [0, 1). */
static pli_value *random_fraction(pli_graph *g, pli_value *bits, int lowest) {
    pli_value *field = pli_and(bits, pli_int(g, (int64_t)0xffffff << lowest));
    return pli_mul(pli_cast(field, PLI_F32), pli_float(g, ldexp(1, -24 - lowest)));
}

pli_value *pli_random_uniform(pli_value *key, pli_value *counter, int rank,
                              pli_value *const *sizes) {
    OPERATION(g, "random_uniform", key, counter);
    return random_fraction(g, bits_for(g, key, counter, rank, sizes), 0);
}

/* The Box-Muller transform. */
pli_value *pli_random_normal(pli_value *key, pli_value *counter, int rank,
                             pli_value *const *sizes) {
    OPERATION(g, "random_normal", key, counter);
    pli_value *bits = bits_for(g, key, counter, rank, sizes);
    pli_value *radius = pli_sqrt(
        pli_mul(pli_log(pli_sub(pli_int(g, 1), random_fraction(g, bits, 0))), pli_int(g, -2)));
    return pli_mul(radius, pli_cos(pli_mul(random_fraction(g, bits, 24), pli_float(g, 2 * M_PI))));
}

bool check_dropout_rate(const pli_value *rate) {
    double value;
    if (!rate || !literal_of(rate, &value) || (value >= 0 && value <= 1)) return true;
    return graph_reject(rate->graph, "the dropout rate must be from 0 to 1, not %g", value);
}

pli_value *dropout_by(pli_value *x, pli_value *rate, pli_value *bits) {
    OPERATION(g, "dropout", x, rate, bits);
    pli_value *one = pli_int(g, 1), *zero = pli_int(g, 0);
    pli_value *boost = pli_where(pli_lt(rate, one), pli_div(one, pli_sub(one, rate)), zero);
    return pli_where(pli_ge(random_fraction(g, bits, 0), pli_cast(rate, PLI_F32)),
                     pli_mul(x, boost), zero);
}

pli_value *pli_dropout(pli_value *x, pli_value *rate, pli_value *key) {
    OPERATION(g, "dropout", x, rate, key);
    if (rate->rank != 0 || key->rank > x->rank || !dtype_is_integer(key->dtype) ||
        !dtype_is_real(x->dtype))
        return pli_graph_fail(g, "expected floats, a scalar rate, and an integer key that is a "
                                 "scalar or has the leading axes of x");
    if (!check_dropout_rate(rate)) return NULL;
    int rest = x->rank - key->rank;
    pli_value *places = reshape_to(iota_of(g, sym_product(&g->syms, rest, x->shape + key->rank)),
                                   rest, x->shape + key->rank);
    for (int axis = 0; axis < rest; axis++) key = pli_unsqueeze(key, -1);
    return dropout_by(
        x, rate, broadcast_to(pli_random_bits(pli_cast(key, PLI_I64), places), x->rank, x->shape));
}
