/* The functions of pliant_math.h, in plain ops. Every front calls these, so each has one formula.
 */
#include "graph/graph.h"
#include "pliant_math.h"

#include <math.h>

static pli_value *number(const pli_value *like, double value) {
    return pli_float(pli_graph_of(like), value);
}

static pli_dtype real_dtype(pli_dtype dtype) { return dtype_is_real(dtype) ? dtype : PLI_F32; }

/* A literal that is already of the dtype stays a literal, and so still yields to tensors. */
static pli_value *as_dtype(pli_value *x, pli_dtype dtype) {
    return pli_dtype_of(x) == dtype ? x : pli_cast(x, dtype);
}

/* The operand of a formula for a result of `dtype`: no step of it may round to 16 bits. */
static pli_value *working_copy(pli_value *x, pli_dtype dtype) {
    return as_dtype(x, dtype == PLI_F64 ? PLI_F64 : PLI_F32);
}

static pli_value *apply(const char *name, pli_value *x, pli_value *(*formula)(pli_value *)) {
    OPERATION(g, name, x);
    pli_dtype dtype = real_dtype(x->dtype);
    return as_dtype(formula(working_copy(x, dtype)), dtype);
}

/* ---- Tests and rounding ---- */

pli_value *pli_isnan(pli_value *x) { return pli_ne(x, x); }

pli_value *pli_isinf(pli_value *x) { return pli_eq(pli_abs(x), number(x, INFINITY)); }

pli_value *pli_isfinite(pli_value *x) { return pli_lt(pli_abs(x), number(x, INFINITY)); }

static pli_value *is_negative(pli_value *x) { return pli_lt(x, pli_int(pli_graph_of(x), 0)); }

pli_value *pli_trunc(pli_value *x) { return pli_where(is_negative(x), pli_ceil(x), pli_floor(x)); }

pli_value *pli_fmod(pli_value *a, pli_value *b) {
    pli_value *remainder = pli_mod(pli_abs(a), pli_abs(b));
    return pli_where(is_negative(a), pli_neg(remainder), remainder);
}

/* ---- Exponentials and logarithms ---- */

static pli_value *within_one(pli_value *x) {
    return pli_min(pli_max(x, number(x, -1)), number(x, 1));
}

static pli_value *is_within_one(pli_value *x) { return pli_lt(pli_abs(x), number(x, 1)); }

/* exp(x) - 1 for |x| <= 1, by way of tanh(x / 2), in which nothing cancels. */
static pli_value *expm1_near_zero(pli_value *x) {
    pli_value *t = pli_tanh(pli_mul(x, number(x, 0.5)));
    return pli_div(pli_add(t, t), pli_sub(number(x, 1), t));
}

static pli_value *expm1_of(pli_value *x) {
    return pli_where(is_within_one(x), expm1_near_zero(within_one(x)),
                     pli_sub(pli_exp(x), number(x, 1)));
}

/* The second term puts back what rounding 1 + x lost. */
static pli_value *log1p_of(pli_value *x) {
    pli_value *one = number(x, 1), *zero = number(x, 0), *sum = pli_add(x, one);
    pli_value *is_positive = pli_gt(sum, zero);
    pli_value *lost =
        pli_where(pli_and(pli_isfinite(sum), is_positive), pli_sub(x, pli_sub(sum, one)), zero);
    return pli_add(pli_log(sum), pli_div(lost, pli_where(is_positive, sum, one)));
}

/* exp(x) / 2, which is finite for slightly larger x than exp(x) is. */
static pli_value *half_exp(pli_value *x) {
    pli_value *root = pli_exp(pli_mul(x, number(x, 0.5)));
    return pli_mul(pli_mul(root, number(x, 0.5)), root);
}

static pli_value *sinh_of(pli_value *x) {
    pli_value *small = within_one(x);
    pli_value *near_zero = pli_sub(expm1_near_zero(small), expm1_near_zero(pli_neg(small)));
    return pli_where(is_within_one(x), pli_mul(near_zero, number(x, 0.5)),
                     pli_sub(half_exp(x), half_exp(pli_neg(x))));
}

static pli_value *cosh_of(pli_value *x) { return pli_add(half_exp(x), half_exp(pli_neg(x))); }

static pli_value *tan_of(pli_value *x) { return pli_div(pli_sin(x), pli_cos(x)); }

static pli_value *exp2_of(pli_value *x) { return pli_pow(number(x, 2), x); }

/* Working in f64 makes the logarithm of a power of the base a whole number in f32. */
static pli_value *log2_of(pli_value *x) {
    return pli_div(pli_log(as_dtype(x, PLI_F64)), number(x, M_LN2));
}

static pli_value *log10_of(pli_value *x) {
    return pli_div(pli_log(as_dtype(x, PLI_F64)), number(x, M_LN10));
}

pli_value *pli_tan(pli_value *x) { return apply("tan", x, tan_of); }
pli_value *pli_sinh(pli_value *x) { return apply("sinh", x, sinh_of); }
pli_value *pli_cosh(pli_value *x) { return apply("cosh", x, cosh_of); }
pli_value *pli_exp2(pli_value *x) { return apply("exp2", x, exp2_of); }
pli_value *pli_log2(pli_value *x) { return apply("log2", x, log2_of); }
pli_value *pli_log10(pli_value *x) { return apply("log10", x, log10_of); }
pli_value *pli_log1p(pli_value *x) { return apply("log1p", x, log1p_of); }
pli_value *pli_expm1(pli_value *x) { return apply("expm1", x, expm1_of); }

pli_value *pli_logaddexp(pli_value *a, pli_value *b) {
    OPERATION(g, "logaddexp", a, b);
    pli_dtype dtype = real_dtype(promote_values(PLI_VALUES(a, b)));
    a = working_copy(a, dtype);
    b = working_copy(b, dtype);
    /* Equal infinities have no difference. */
    pli_value *gap = pli_where(pli_eq(a, b), number(a, 0), pli_abs(pli_sub(a, b)));
    return as_dtype(pli_add(pli_max(a, b), log1p_of(pli_exp(pli_neg(gap)))), dtype);
}

/* ---- Reductions ---- */

/* A reduction's result, in a shape that broadcasts against its operand. */
static pli_value *with_axis(pli_value *reduced, int axis) {
    return axis == PLI_ALL_AXES ? reduced : pli_unsqueeze(reduced, axis);
}

pli_value *pli_logsumexp(pli_value *x, int axis) {
    OPERATION(g, "logsumexp", x);
    pli_dtype dtype = real_dtype(x->dtype);
    x = working_copy(x, dtype);
    pli_value *peak = pli_amax(x, axis);
    pli_value *shift = pli_stop_gradient(pli_where(pli_isfinite(peak), peak, number(x, 0)));
    pli_value *total = pli_sum(pli_exp(pli_sub(x, with_axis(shift, axis))), axis);
    return as_dtype(pli_add(pli_log(total), shift), dtype);
}

pli_value *pli_variance(pli_value *x, int axis, pli_value *correction) {
    OPERATION(g, "variance", x, correction);
    if (correction->rank != 0) return pli_graph_fail(g, "the correction must be a scalar");
    pli_dtype dtype = real_dtype(x->dtype);
    /* Large integers would lose their differences in f32. */
    x = working_copy(x, dtype_is_real(x->dtype) ? dtype : PLI_F64);
    if (!x) return NULL;
    pli_value *count = axis == PLI_ALL_AXES ? size_value(g, count_of(x)) : pli_dim(x, axis);
    pli_value *centred = pli_sub(x, with_axis(pli_mean(x, axis), axis));
    pli_value *freedom =
        pli_max(pli_sub(pli_cast(count, x->dtype), pli_cast(correction, x->dtype)), number(x, 0));
    return as_dtype(pli_div(pli_sum(pli_mul(centred, centred), axis), freedom), dtype);
}
