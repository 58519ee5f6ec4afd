/* The functions of pliant_math.h, in plain ops. Every front calls these, so each has one formula.
 */
#include "graph/graph.h"

#include "base/memory.h"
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

pli_value *pli_round_away(pli_value *x) {
    OPERATION(g, "round_away", x);
    if (!dtype_is_real(x->dtype)) return x;
    pli_value *whole = pli_trunc(x), *moves = pli_ge(pli_abs(pli_sub(x, whole)), number(x, 0.5));
    return pli_where(moves, pli_add(whole, pli_sign(x)), whole);
}

static pli_value *magnitude(pli_value *x, pli_dtype dtype) {
    return pli_abs(dtype_is_real(x->dtype) || x->weak ? x : pli_cast(x, dtype));
}

/* The lowest integer has no absolute value, so an integer's remainder is moved instead. */
pli_value *pli_fmod(pli_value *a, pli_value *b) {
    OPERATION(g, "fmod", a, b);
    const pli_dtype dtype = promote_values(PLI_VALUES(a, b));
    if (dtype_is_real(dtype)) {
        pli_value *remainder = pli_mod(magnitude(a, dtype), magnitude(b, dtype));
        return pli_where(is_negative(a), pli_neg(remainder), remainder);
    }
    pli_value *remainder = pli_mod(a, b);
    pli_value *moves =
        pli_and(pli_ne(remainder, pli_int(g, 0)), pli_ne(is_negative(a), is_negative(b)));
    return pli_where(moves, pli_sub(remainder, b), remainder);
}

/* Floats of one sign are in the order of their bits. */
pli_value *pli_nextafter(pli_value *a, pli_value *b) {
    OPERATION(g, "nextafter", a, b);
    const pli_dtype dtype = real_dtype(promote_values(PLI_VALUES(a, b)));
    const pli_dtype word = dtype_is_half(dtype) ? PLI_I16 : dtype == PLI_F32 ? PLI_I32 : PLI_I64;
    a = pli_stop_gradient(pli_cast(a, dtype));
    b = pli_stop_gradient(pli_cast(b, dtype));
    pli_value *one = pli_int(g, 1), *is_zero = pli_eq(a, pli_int(g, 0));
    pli_value *bits = pli_bitcast(pli_where(is_zero, pli_mul(pli_sign(b), number(a, 0)), a), word);
    pli_value *grows = pli_or(is_zero, pli_eq(pli_lt(b, a), is_negative(a)));
    pli_value *next = pli_bitcast(pli_where(grows, pli_add(bits, one), pli_sub(bits, one)), dtype);
    return pli_where(pli_or(pli_lt(a, b), pli_gt(a, b)), next, pli_where(pli_isnan(a), a, b));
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

/* ---- Inverse functions ---- */

/* Above this, x^2 + 1 rounds to x^2 even in f64. */
#define LARGE 0x1p28

static pli_value *cosine_for_sine(pli_value *x) {
    return pli_sqrt(pli_mul(pli_sub(number(x, 1), x), pli_add(number(x, 1), x)));
}

static pli_value *asin_of(pli_value *x) { return pli_atan2(x, cosine_for_sine(x)); }
static pli_value *acos_of(pli_value *x) { return pli_atan2(cosine_for_sine(x), x); }
static pli_value *atan_of(pli_value *x) { return pli_atan2(x, number(x, 1)); }

/* log(2x) if x is large, and otherwise log(1 + excess). */
static pli_value *log_of_twice_or(pli_value *x, pli_value *excess) {
    pli_value *is_large = pli_gt(x, number(x, LARGE));
    return pli_add(log1p_of(pli_where(is_large, x, excess)),
                   pli_mul(pli_cast(is_large, pli_dtype_of(x)), number(x, M_LN2)));
}

static pli_value *asinh_of(pli_value *x) {
    pli_value *one = number(x, 1), *a = pli_where(is_negative(x), pli_neg(x), x);
    pli_value *small = pli_min(a, number(x, 2 * LARGE)), *square = pli_mul(small, small);
    pli_value *y = log_of_twice_or(
        a, pli_add(small, pli_div(square, pli_add(one, pli_sqrt(pli_add(square, one))))));
    return pli_where(is_negative(x), pli_neg(y), y);
}

static pli_value *acosh_of(pli_value *x) {
    pli_value *t = pli_sub(x, number(x, 1));
    return log_of_twice_or(x, pli_add(t, pli_mul(pli_sqrt(t), pli_sqrt(pli_add(x, number(x, 1))))));
}

static pli_value *atanh_of(pli_value *x) {
    return pli_mul(pli_sub(log1p_of(x), log1p_of(pli_neg(x))), number(x, 0.5));
}

pli_value *pli_asin(pli_value *x) { return apply("asin", x, asin_of); }
pli_value *pli_acos(pli_value *x) { return apply("acos", x, acos_of); }
pli_value *pli_atan(pli_value *x) { return apply("atan", x, atan_of); }
pli_value *pli_asinh(pli_value *x) { return apply("asinh", x, asinh_of); }
pli_value *pli_acosh(pli_value *x) { return apply("acosh", x, acosh_of); }
pli_value *pli_atanh(pli_value *x) { return apply("atanh", x, atanh_of); }

/* ---- Special functions ---- */

/* erfinv(x) / x as a polynomial of w = -log(1 - x^2), with one for the centre and one for the tails
 * (Giles, "Approximating the erfinv function", 2010). XLA has the same, so a normal number agrees
 * with JAX's. It is as precise as f32, up to w = 16. */
static pli_value *erfinv_ratio(pli_value *w) {
    static const double coefficients[][2] = {
        {2.81022636e-08, -0.000200214257}, {3.43273939e-07, 0.000100950558},
        {-3.5233877e-06, 0.00134934322},   {-4.39150654e-06, -0.00367342844},
        {0.00021858087, 0.00573950773},    {-0.00125372503, -0.0076224613},
        {-0.00417768164, 0.00943887047},   {0.246640727, 1.00167406},
        {1.50140941, 2.83297682}};
    pli_value *is_central = pli_lt(w, number(w, 5)), *sum = NULL;
    pli_value *root = pli_sqrt(pli_where(is_central, number(w, 5), w));
    pli_value *t = pli_where(is_central, pli_sub(w, number(w, 2.5)), pli_sub(root, number(w, 3)));
    for (int i = 0; i < COUNT_OF(coefficients); i++) {
        pli_value *term =
            pli_where(is_central, number(w, coefficients[i][0]), number(w, coefficients[i][1]));
        sum = i ? pli_add(term, pli_mul(sum, t)) : term;
    }
    return sum;
}

/* Newton's method takes an estimate to the precision of f64. Past w = 16 it starts from sqrt(w). */
static pli_value *refined_erfinv(pli_value *x, pli_value *w, pli_value *estimate) {
    enum { STEPS = 4 };
    pli_value *sign = pli_sign(x), *is_small = pli_lt(pli_abs(x), number(x, 0.5));
    pli_value *far = pli_mul(sign, pli_sub(pli_sqrt(w), number(x, 0.15)));
    pli_value *y = pli_stop_gradient(pli_where(pli_gt(w, number(x, 16)), far, estimate));
    for (int i = 0; i < STEPS; i++) {
        pli_value *error =
            pli_where(is_small, pli_sub(pli_erf(y), x),
                      pli_sub(pli_sub(sign, x), pli_mul(sign, pli_erfc(pli_mul(sign, y)))));
        y = pli_sub(y, pli_div(pli_mul(error, pli_exp(pli_mul(y, y))), number(x, M_2_SQRTPI)));
    }
    return y;
}

static pli_value *erfinv_of(pli_value *x) {
    pli_value *w = pli_neg(log1p_of(pli_neg(pli_mul(x, x)))), *y = pli_mul(erfinv_ratio(w), x);
    if (pli_dtype_of(x) == PLI_F64) y = refined_erfinv(x, w, y);
    return pli_where(pli_eq(pli_abs(x), number(x, 1)), pli_mul(pli_sign(x), number(x, INFINITY)),
                     y);
}

/* A negative x is reflected, and the recurrence then moves it to where the asymptotic series is
 * exact. The terms cancel near a root, so all is done in f64. */
static pli_value *digamma_of(pli_value *x) {
    enum { SHIFT = 10 };
    /* The Bernoulli numbers B(2k) / 2k, from the last. */
    static const double series[] = {1.0 / 12,  -691.0 / 32760, 1.0 / 132, -1.0 / 240,
                                    1.0 / 252, -1.0 / 120,     1.0 / 12};
    x = as_dtype(x, PLI_F64);
    pli_value *one = number(x, 1), *reflects = is_negative(x);
    pli_value *start = pli_where(reflects, pli_sub(one, x), x);
    pli_value *z = pli_add(start, number(x, SHIFT)), *step = pli_div(one, pli_mul(z, z));
    pli_value *sum = number(x, 0);
    for (int i = 0; i < COUNT_OF(series); i++)
        sum = pli_mul(pli_add(sum, number(x, series[i])), step);
    for (int i = SHIFT - 1; i > 0; i--)
        sum = pli_add(sum, pli_div(one, pli_add(start, number(x, i))));
    sum = pli_add(pli_add(sum, pli_div(one, start)), pli_div(number(x, 0.5), z));
    pli_value *y = pli_sub(pli_log(z), sum);

    pli_value *fraction = pli_where(reflects, pli_sub(x, pli_round(x)), number(x, 0.25));
    pli_value *angle = pli_mul(fraction, number(x, M_PI));
    pli_value *turn = pli_div(pli_mul(pli_cos(angle), number(x, M_PI)), pli_sin(angle));
    return pli_where(pli_eq(fraction, number(x, 0)), number(x, NAN),
                     pli_where(reflects, pli_sub(y, turn), y));
}

pli_value *pli_erfinv(pli_value *x) { return apply("erfinv", x, erfinv_of); }
pli_value *pli_digamma(pli_value *x) { return apply("digamma", x, digamma_of); }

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
