/* Functions that are built from the ops of pliant.h, and so are fused and differentiated like them.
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

/* log(1 + x) and exp(x) - 1, which keep their precision near 0. */
PLI_API pli_value *pli_log1p(pli_value *x);
PLI_API pli_value *pli_expm1(pli_value *x);

/* log(exp(a) + exp(b)), which does not overflow. */
PLI_API pli_value *pli_logaddexp(pli_value *a, pli_value *b);

/* These keep the dtype. pli_trunc rounds toward zero, and pli_fmod has the sign of a, as in C. */
PLI_API pli_value *pli_trunc(pli_value *x);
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

#ifdef __cplusplus
}
#endif
#endif
