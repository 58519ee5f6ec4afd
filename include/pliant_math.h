/* Further mathematical functions, which are fused and differentiated like the ops of pliant.h.
 * Broadcasting and errors work as there. Integers give f32, and f16 and bf16 are rounded once. */
#ifndef PLIANT_MATH_H
#define PLIANT_MATH_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

PLI_API pli_value *pli_tan(pli_value *x);
PLI_API pli_value *pli_sinh(pli_value *x);
PLI_API pli_value *pli_cosh(pli_value *x);
PLI_API pli_value *pli_exp2(pli_value *x);
PLI_API pli_value *pli_log2(pli_value *x);
PLI_API pli_value *pli_log10(pli_value *x);

PLI_API pli_value *pli_asin(pli_value *x);
PLI_API pli_value *pli_acos(pli_value *x);
PLI_API pli_value *pli_atan(pli_value *x);
PLI_API pli_value *pli_asinh(pli_value *x);
PLI_API pli_value *pli_acosh(pli_value *x);
PLI_API pli_value *pli_atanh(pli_value *x);
PLI_API pli_value *pli_atan2(pli_value *a, pli_value *b); /* the angle of the point (b, a) */
PLI_API pli_value *pli_cbrt(pli_value *a);

PLI_API pli_value *pli_erfc(pli_value *a); /* 1 - erf(a), precise where that is small */
PLI_API pli_value *pli_erfinv(pli_value *x);
PLI_API pli_value *pli_lgamma(pli_value *a);  /* log |gamma(a)| */
PLI_API pli_value *pli_digamma(pli_value *x); /* its derivative */

/* The float after a in the direction of b. It has no gradient. */
PLI_API pli_value *pli_nextafter(pli_value *a, pli_value *b);

/* log(1 + x) and exp(x) - 1, which keep their precision near 0. */
PLI_API pli_value *pli_log1p(pli_value *x);
PLI_API pli_value *pli_expm1(pli_value *x);

/* log(exp(a) + exp(b)), which does not overflow. */
PLI_API pli_value *pli_logaddexp(pli_value *a, pli_value *b);

/* These keep the dtype. pli_trunc rounds toward zero, and pli_fmod has the sign of a, as in C. */
PLI_API pli_value *pli_trunc(pli_value *x);
PLI_API pli_value *pli_round_away(pli_value *x); /* halves go away from zero */
PLI_API pli_value *pli_fmod(pli_value *a, pli_value *b);

/* These give bool. */
PLI_API pli_value *pli_isnan(pli_value *x);
PLI_API pli_value *pli_isinf(pli_value *x);
PLI_API pli_value *pli_isfinite(pli_value *x);

/* ---- Reductions: each drops `axis`, or with PLI_ALL_AXES gives a scalar ---- */

/* log(sum(exp(x))), which does not overflow. */
PLI_API pli_value *pli_logsumexp(pli_value *x, int axis);

/* The sum of squared distances from the mean, over the count less `correction`, a scalar. */
PLI_API pli_value *pli_variance(pli_value *x, int axis, pli_value *correction);

/* Logical on bool, bitwise on integers. */
PLI_API pli_value *pli_reduce_and(pli_value *x, int axis);
PLI_API pli_value *pli_reduce_or(pli_value *x, int axis);
PLI_API pli_value *pli_reduce_xor(pli_value *x, int axis);

/* ---- Running reductions: each keeps the axis, as pli_cumsum does ---- */

PLI_API pli_value *pli_cumprod(pli_value *x, int axis); /* has the dtype of pli_prod */
PLI_API pli_value *pli_logcumsumexp(pli_value *x, int axis);

/* These keep the dtype, and NaN wins. On a tie, the latest element gets the gradient. */
PLI_API pli_value *pli_cummax(pli_value *x, int axis);
PLI_API pli_value *pli_cummin(pli_value *x, int axis);

/* ---- Scatters, as pli_scatter_add_nd. Ties for an extreme share its gradient. ---- */

PLI_API pli_value *pli_scatter_mul_nd(pli_value *x, int count, pli_value *const *indices,
                                      pli_value *updates);
PLI_API pli_value *pli_scatter_min_nd(pli_value *x, int count, pli_value *const *indices,
                                      pli_value *updates);
PLI_API pli_value *pli_scatter_max_nd(pli_value *x, int count, pli_value *const *indices,
                                      pli_value *updates);

/* ---- Sizes that depend on data ----
 *
 * The first axis of each result has room for every element of the mask. *count, an i64 scalar but
 * not a size, says how many entries are real, and the rest are zeros. Output both, and use the
 * first `count` entries. */

/* NumPy's x[mask]. The mask is bool, with the leading axes of x, which become one. */
PLI_API pli_value *pli_compress(pli_value *x, pli_value *mask, pli_value **count);

/* The indices of the elements that are not zero, in row-major order, as i64[elements, rank]. */
PLI_API pli_value *pli_nonzero(pli_value *x, pli_value **count);

#ifdef __cplusplus
}
#endif
#endif
