/* Drawing a class from logits, as graph ops, so that it can happen inside a loop. */
#include "base/options.h"
#include "pliant_nn.h"

static pli_value *for_each_class(pli_value *setting) {
    return pli_rank(setting) ? pli_unsqueeze(setting, -1) : setting;
}

static pli_value *last_of(pli_value *x) {
    pli_value *one = pli_int(pli_graph_of(x), 1);
    return pli_narrow(x, -1, pli_sub(pli_dim(x, -1), one), one);
}

/* In proportion to the probabilities. At temperature 0, only the greatest logits have any. */
static pli_value *weights_of(pli_value *logits, pli_value *temperature) {
    pli_value *below = pli_sub(logits, pli_unsqueeze(pli_amax(logits, -1), -1));
    if (!temperature) return pli_exp(below);
    pli_value *zero = pli_int(pli_graph_of(logits), 0);
    return pli_exp(
        pli_where(pli_eq(below, zero), zero, pli_div(below, pli_max(temperature, zero))));
}

/* Both cut-offs take the classes in order, from the most likely down. */
static pli_value *within_top_k(pli_value *weights, pli_value *sorted, pli_value *k) {
    pli_graph *g = pli_graph_of(sorted);
    pli_value *zero = pli_int(g, 0), *ranks = pli_arange(zero, pli_dim(sorted, -1));
    pli_value *counted = pli_or(pli_lt(ranks, k), pli_le(k, zero));
    pli_value *least =
        pli_amin(pli_where(counted, sorted, pli_narrow(sorted, -1, zero, pli_int(g, 1))), -1);
    return pli_where(pli_lt(sorted, pli_unsqueeze(least, -1)), zero, weights);
}

static pli_value *within_top_p(pli_value *weights, pli_value *p) {
    pli_graph *g = pli_graph_of(weights);
    pli_value *zero = pli_int(g, 0), *sums = pli_cumsum(weights, -1);
    pli_value *needed = pli_lt(pli_sub(sums, weights), pli_mul(p, last_of(sums)));
    pli_value *always =
        pli_or(pli_eq(pli_arange(zero, pli_dim(weights, -1)), zero), pli_ge(p, pli_int(g, 1)));
    return pli_where(pli_or(needed, always), weights, zero);
}

/* In [0, 1), with the axes of the logits. A scalar key gives each row a number of its own. */
static pli_value *draw_for(pli_value *logits, pli_value *key) {
    pli_graph *g = pli_graph_of(logits);
    pli_value *sizes[PLI_MAX_RANK], *zero = pli_int(g, 0);
    int rank = pli_rank(logits);
    for (int axis = 0; axis < rank; axis++)
        sizes[axis] = axis < rank - 1 ? pli_dim(logits, axis) : pli_int(g, 1);
    if (pli_rank(key) == 0) return pli_random_uniform(key, zero, rank, sizes);
    pli_value *rows = pli_dim(pli_flatten(key, 0, -1), 0); /* cancels the row's place */
    return pli_random_uniform(pli_unsqueeze(key, -1),
                              pli_neg(pli_reshape(pli_arange(zero, rows), rank, sizes)), rank,
                              sizes);
}

pli_value *pli_sample(pli_value *logits, pli_value *key, const pli_sample_options *options) {
    pli_graph *g = pli_graph_of(logits);
    pli_sample_options o;
    if (!g) return NULL;
    if (options_read(&o, sizeof o, options, "pli_sample_options") != PLI_OK)
        return pli_graph_fail(g, "%s", pli_last_error());
    if (pli_rank(logits) == 0 || pli_dtype_of(logits) < PLI_F16)
        return pli_graph_fail(g, "sample: the logits must be floats with an axis of classes");
    pli_value *by_row[] = {key, o.temperature, o.top_k, o.top_p};
    for (size_t i = 0; i < sizeof by_row / sizeof(pli_value *); i++)
        if (pli_rank(by_row[i]) && pli_rank(by_row[i]) != pli_rank(logits) - 1)
            return pli_graph_fail(g, "sample: the key and each option must be a scalar, or have "
                                     "one entry for each row of logits");

    pli_scope_push(g, "sample");
    pli_require(pli_ge(pli_dim(logits, -1), pli_int(g, 1)), "sample: the number of classes");
    logits =
        pli_cast(pli_stop_gradient(logits), pli_dtype_of(logits) == PLI_F64 ? PLI_F64 : PLI_F32);
    pli_value *order = o.top_k || o.top_p ? pli_argsort(logits, -1, true) : NULL;
    if (order) logits = pli_gather_along(logits, -1, order);
    pli_value *temperature = for_each_class(o.temperature),
              *weights = weights_of(logits, temperature);
    if (o.top_k) weights = within_top_k(weights, logits, for_each_class(o.top_k));
    if (o.top_p) weights = within_top_p(weights, for_each_class(o.top_p));
    pli_value *draw = draw_for(logits, key), *sums = pli_cumsum(weights, -1), *zero = pli_int(g, 0);
    if (temperature) draw = pli_where(pli_gt(temperature, zero), draw, zero);
    pli_value *choice = pli_argmax(pli_gt(sums, pli_mul(draw, last_of(sums))), -1);
    if (order) choice = pli_squeeze(pli_gather_along(order, -1, pli_unsqueeze(choice, -1)), -1);
    pli_scope_pop(g);
    return choice;
}
