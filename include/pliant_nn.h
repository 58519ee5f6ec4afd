/* Layers. Each is an ordinary graph built on pliant.h, and passes a NULL value on. */
#ifndef PLIANT_NN_H
#define PLIANT_NN_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* x [..., in] times the transpose of weight [out, in], plus bias [out], which may be NULL. */
PLI_API pli_value *pli_linear(pli_value *x, pli_value *weight, pli_value *bias);

PLI_API pli_value *pli_relu(pli_value *x);
PLI_API pli_value *pli_silu(pli_value *x);
PLI_API pli_value *pli_gelu(pli_value *x);      /* the exact form, with erf */
PLI_API pli_value *pli_gelu_tanh(pli_value *x); /* the approximation that GPT-2 uses */

#ifdef __cplusplus
}
#endif
#endif
