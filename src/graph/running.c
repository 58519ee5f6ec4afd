/* Running reductions, whose element i combines the elements up to i along an axis. Reals are
 * combined in f64, in order. */
#include "graph/graph.h"

#include "pliant_math.h"

#include <math.h>

static bool infer_running(pli_value *node) { return reduced_axis(node) >= 0; }

static void evaluate_running(const op_call *call) {
    const pli_tensor *x = &call->args[0];
    int64_t axis = call->attrs[0], index[PLI_MAX_RANK] = {0}, count = pli_tensor_count(x);
    for (int64_t i = 0; i < count; i++, next_index(x, index)) {
        if (index[axis] != 0) continue;
        scalar total = reduction_identity(call->node->op, x->dtype);
        for (; index[axis] < x->shape[axis]; index[axis]++) {
            total = map_apply(def_of(call->node)->combine, x->dtype,
                              (scalar[]){total, element_of(x, index)});
            scalar_store(call->result->data, x->dtype, flat_index(x, index), total);
        }
        index[axis] = 0;
    }
}

/* ---- Gradients, of the result y with the cotangent dy ---- */

static pli_value *from_the_end(op_id op, pli_value *x, int axis) {
    return pli_slice(reduce_along(op, pli_slice(x, axis, NULL, NULL, -1), axis), axis, NULL, NULL,
                     -1);
}

/* Dividing by an element removes it from the later products, unless it is zero. The first zero
 * takes the products without it, and any later one has no effect. */
static pli_value *product_gradient(pli_value *y, pli_value *dy, int axis) {
    pli_value *x = y->args[0], *zero = pli_int(x->graph, 0), *one = pli_int(x->graph, 1);
    pli_value *is_zero = pli_eq(x, zero);
    pli_value *is_first_zero = pli_and(is_zero, pli_eq(pli_cumsum(is_zero, axis), one));
    pli_value *without = pli_cumprod(pli_where(is_first_zero, one, x), axis);
    return pli_where(
        is_first_zero, from_the_end(OP_cumsum, pli_mul(dy, without), axis),
        pli_div(from_the_end(OP_cumsum, pli_mul(dy, y), axis), pli_where(is_zero, one, x)));
}

/* Each result's gradient goes to the latest element that equals it. */
static pli_value *extremum_gradient(pli_value *y, pli_value *dy, int axis) {
    pli_value *x = y->args[0], *places = iota_along(x->graph, x->rank, axis, x->shape[axis]);
    pli_value *wins = pli_or(pli_eq(x, y), pli_isnan(x));
    pli_value *winners = pli_cummax(pli_where(wins, places, pli_int(x->graph, 0)), axis);
    return pli_scatter_add(zeros_like(x), axis, winners, dy);
}

/* The sum over j >= i of exp(x[i] - y[j]) * dy[j], for the positive dy. It is taken in logarithms,
 * since either factor of the exponential may overflow alone. */
static pli_value *positive_shares(pli_value *y, pli_value *dy, int axis) {
    pli_graph *g = y->graph;
    pli_value *lowest = pli_float(g, -INFINITY);
    pli_value *is_absent = pli_or(pli_le(dy, pli_int(g, 0)), pli_eq(y, lowest));
    pli_value *terms =
        pli_where(is_absent, lowest, pli_sub(pli_log(pli_where(is_absent, pli_int(g, 1), dy)), y));
    return pli_exp(pli_add(y->args[0], from_the_end(OP_logcumsumexp, terms, axis)));
}

static pli_value *running_gradient(gradient_request *request) {
    pli_value *y = request->node, *dy = request->cotangent;
    int axis = (int)y->attrs[0]->constant;
    switch (y->op) {
    case OP_cumsum: return from_the_end(OP_cumsum, dy, axis);
    case OP_cumprod: return product_gradient(y, dy, axis);
    case OP_logcumsumexp:
        return pli_sub(positive_shares(y, dy, axis), positive_shares(y, pli_neg(dy), axis));
    default: return extremum_gradient(y, dy, axis);
    }
}

/* ---- The ops and their constructors ---- */

#define RUNNING(op, with, start)                          \
    const op_def op_##op = {#op,                          \
                            CLASS_KERNEL,                 \
                            .arity = 1,                   \
                            .attr_count = 1,              \
                            .infer = infer_running,       \
                            .evaluate = evaluate_running, \
                            .gradient = running_gradient, \
                            .combine = OP_##with,         \
                            .identity = (start)};         \
    pli_value *pli_##op(pli_value *x, int axis) { return reduce_along(OP_##op, x, axis); }

RUNNING(cumsum, add, 0)
RUNNING(cumprod, mul, 1)
RUNNING(cummax, max, -INFINITY)
RUNNING(cummin, min, INFINITY)
RUNNING(logcumsumexp, logaddexp, -INFINITY)
