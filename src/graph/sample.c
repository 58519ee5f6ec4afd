/* The op that draws a class from each row of logits. Its operands are listed in
 * kernels/kernel_ops.h. */
#include "base/options.h"
#include "graph/logits.h"

#include <math.h>

static const char *const operand_names[SAMPLE_OPERANDS] = {
    [SAMPLE_DRAWS] = "the draws", [SAMPLE_TEMPERATURE] = "temperature",
    [SAMPLE_TOP_K] = "top_k",     [SAMPLE_TOP_P] = "top_p",
    [SAMPLE_MIN_P] = "min_p",     [SAMPLE_TYPICAL_P] = "typical_p"};

static pli_dtype operand_dtype(int operand, pli_dtype of_logits) {
    return operand == SAMPLE_TOP_K ? PLI_I64 : of_logits;
}

static bool infer_sample(pli_value *node) {
    pli_graph *g = node->graph;
    const pli_value *logits = node->args[SAMPLE_LOGITS];
    node->dtype = logits->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    if (!expect_operand(g, logits, "the logits", node->dtype, 2) ||
        !require_classes(g, logits->shape[1]))
        return false;
    for (int i = SAMPLE_DRAWS; i < SAMPLE_OPERANDS; i++) {
        const pli_value *x = node->args[i];
        if (!expect_operand(g, x, operand_names[i], operand_dtype(i, node->dtype), 1) ||
            (x && !graph_unify(g, logits->shape[0], x->shape[0], "the numbers of rows")))
            return false;
    }
    return true;
}

static bool sample_result_type(const pli_value *tuple, int which, pli_value *result) {
    (void)which;
    node_copy_type(result, tuple->args[SAMPLE_DRAWS]);
    result->dtype = PLI_I64;
    return true;
}

/* ---- The definition. Weights are [rows, classes], and settings are [rows, 1]. ---- */

static pli_value *zero_for(pli_value *x) { return pli_int(pli_graph_of(x), 0); }

static pli_value *last_of(pli_value *x) {
    pli_value *one = pli_int(pli_graph_of(x), 1);
    return pli_narrow(x, 1, pli_sub(pli_dim(x, 1), one), one);
}

/* The weights are proportional to the probabilities, and the likeliest class weighs 1. */
static pli_value *weights_of(pli_value *logits, pli_value *temperature) {
    pli_value *below = pli_sub(logits, pli_unsqueeze(pli_amax(logits, 1), 1));
    return pli_exp(temperature ? pli_div(below, temperature) : below);
}

/* Marks the shortest start of each row that has the share p of the weight, and is not empty. */
static pli_value *within_share(pli_value *weights, pli_value *p) {
    pli_value *sums = pli_cumsum(weights, 1), *before = pli_sub(sums, weights);
    return pli_or(pli_or(pli_lt(before, pli_mul(p, last_of(sums))), pli_eq(before, zero_for(p))),
                  pli_ge(p, pli_int(pli_graph_of(p), 1)));
}

static pli_value *keep_top_k(pli_value *weights, pli_value *logits, pli_value *k) {
    pli_value *zero = zero_for(k),
              *sorted = pli_gather_along(logits, 1, pli_argsort(logits, 1, true));
    pli_value *counted = pli_or(pli_lt(pli_arange(zero, pli_dim(logits, 1)), k), pli_le(k, zero));
    pli_value *least =
        pli_amin(pli_where(counted, sorted, pli_float(pli_graph_of(k), INFINITY)), 1);
    return pli_where(pli_lt(logits, pli_unsqueeze(least, 1)), zero, weights);
}

static pli_value *keep_top_p(pli_value *weights, pli_value *logits, pli_value *p) {
    pli_value *order = pli_argsort(logits, 1, true), *sorted = pli_gather_along(weights, 1, order);
    return pli_scatter(weights, 1, order, pli_where(within_share(sorted, p), sorted, zero_for(p)));
}

/* A class's surprisal is as far from the entropy as its logit is from the mean logit, up to the
 * temperature. */
static pli_value *keep_typical(pli_value *weights, pli_value *logits, pli_value *p) {
    pli_value *zero = zero_for(p);
    pli_value *terms = pli_where(pli_gt(weights, zero), pli_mul(weights, logits), zero);
    pli_value *mean = pli_div(pli_sum(terms, 1), pli_sum(weights, 1));
    pli_value *distances = pli_abs(pli_sub(logits, pli_unsqueeze(mean, 1)));
    pli_value *order = pli_argsort(distances, 1, false);
    pli_value *needed = within_share(pli_gather_along(weights, 1, order), p);
    pli_value *limit = pli_amax(pli_where(needed, pli_gather_along(distances, 1, order), zero), 1);
    return pli_where(pli_gt(distances, pli_unsqueeze(limit, 1)), zero, weights);
}

static pli_value *define_sample(pli_value *tuple, int which) {
    (void)which;
    pli_value *logits = tuple->args[SAMPLE_LOGITS], *zero = zero_for(logits);
    pli_value *given[SAMPLE_OPERANDS] = {NULL};
    for (int i = SAMPLE_DRAWS; i < SAMPLE_OPERANDS; i++)
        given[i] = pli_unsqueeze(tuple->args[i], 1);

    pli_value *weights = weights_of(logits, given[SAMPLE_TEMPERATURE]);
    if (given[SAMPLE_TOP_K]) weights = keep_top_k(weights, logits, given[SAMPLE_TOP_K]);
    if (given[SAMPLE_TOP_P]) weights = keep_top_p(weights, logits, given[SAMPLE_TOP_P]);
    if (given[SAMPLE_MIN_P])
        weights = pli_where(pli_lt(weights, given[SAMPLE_MIN_P]), zero, weights);
    if (given[SAMPLE_TYPICAL_P]) weights = keep_typical(weights, logits, given[SAMPLE_TYPICAL_P]);

    /* No class passes the draw if the weights are NaN or all zero. Such a row is greedy. */
    pli_value *sums = pli_cumsum(weights, 1);
    pli_value *passed = pli_gt(sums, pli_mul(given[SAMPLE_DRAWS], last_of(sums)));
    pli_value *is_drawn = pli_squeeze(last_of(passed), 1);
    if (given[SAMPLE_TEMPERATURE])
        is_drawn = pli_and(is_drawn, pli_gt(tuple->args[SAMPLE_TEMPERATURE], zero));
    return pli_where(is_drawn, pli_argmax(passed, 1), pli_argmax(logits, 1));
}

const op_def op_sample = {
    KERNEL_OP_DEF(sample),   .optional_args = (1U << SAMPLE_OPERANDS) - (1U << SAMPLE_TEMPERATURE),
    .infer = infer_sample,   .result_type = sample_result_type,
    .define = define_sample, .scratch = logits_scratch};

/* ---- The constructor ---- */

/* A number in [0, 1) for each row. A scalar key counts through the rows, and a row's own key is
 * used at counter 0, wherever the row is. */
static pli_value *draws_for(pli_value *key, pli_value *rows) {
    pli_value *zero = zero_for(key);
    return pli_random_uniform(key, pli_rank(key) ? pli_neg(pli_arange(zero, rows)) : zero, 1,
                              &rows);
}

static pli_value *for_each_row(pli_value *x, const pli_value *logits, const sym *rows) {
    return x ? reshape_to(broadcast_to(x, logits->rank - 1, logits->shape), ATTRS(rows)) : NULL;
}

pli_value *pli_sample(pli_value *logits, pli_value *key, const pli_sample_options *options) {
    OPERATION(g, "sample", logits, key);
    pli_sample_options o;
    if (options_read(&o, sizeof o, options, "pli_sample_options") != PLI_OK)
        return pli_graph_fail(g, "%s", pli_last_error());
    if (logits->rank == 0 || !dtype_is_real(logits->dtype))
        return pli_graph_fail(g, "the logits must be floats with an axis of classes");
    pli_value *args[SAMPLE_OPERANDS] = {
        [SAMPLE_DRAWS] = key,     [SAMPLE_TEMPERATURE] = o.temperature,
        [SAMPLE_TOP_K] = o.top_k, [SAMPLE_TOP_P] = o.top_p,
        [SAMPLE_MIN_P] = o.min_p, [SAMPLE_TYPICAL_P] = o.typical_p};
    for (int i = SAMPLE_DRAWS; i < SAMPLE_OPERANDS; i++)
        if (pli_rank(args[i]) && pli_rank(args[i]) != logits->rank - 1)
            return pli_graph_fail(g, "the key and each option must be a scalar, or have one entry "
                                     "for each row of logits");

    const int last = logits->rank - 1;
    const sym *rows = sym_product(&g->syms, last, logits->shape);
    pli_dtype dtype = logits->dtype == PLI_F64 ? PLI_F64 : PLI_F32;
    args[SAMPLE_LOGITS] = reshape_to(pli_cast(logits, dtype), ATTRS(rows, logits->shape[last]));
    args[SAMPLE_DRAWS] = pli_cast(
        draws_for(key->rank ? for_each_row(key, logits, rows) : key, size_value(g, rows)), dtype);
    for (int i = SAMPLE_TEMPERATURE; i < SAMPLE_OPERANDS; i++)
        args[i] = for_each_row(pli_cast(args[i], operand_dtype(i, dtype)), logits, rows);
    if (graph_failed(g)) return NULL;
    return reshape_to(result_of(node_of(OP_sample, SAMPLE_OPERANDS, args, 0, NULL), 0), last,
                      logits->shape);
}
