/* What a model rounds its activations to. A model's arithmetic is a pli_compute that no longer
 * depends on the machine: with PLI_COMPUTE_AUTO, only quantised weights round them. */
#ifndef PLIANT_LM_MODELS_ARITHMETIC_H
#define PLIANT_LM_MODELS_ARITHMETIC_H

#include "lm/models/model.h"

enum { COMPUTES = PLI_COMPUTE_BF16 + 1 };

pli_status arithmetic_check(pli_compute compute);

/* The arithmetic that asking for `compute` gives, with the weights as they are now. */
pli_compute arithmetic_for(const pli_model *model, pli_compute compute);

static inline pli_compute arithmetic_of(const pli_model *model) {
    return arithmetic_for(model, model->weights.request.compute);
}

/* The dtype of keys and values that asking for `compute` gives. */
pli_dtype arithmetic_kv_dtype(const pli_model *model, pli_compute compute);

/* "int8", "f32" or "bf16". Exports' labels and runs' notes hold these words. */
const char *arithmetic_name(pli_compute arithmetic);

/* The word for the model's linear layers in that arithmetic. */
const char *arithmetic_of_layers(const pli_model *model, pli_compute arithmetic);

/* The instruction set that the model runs on, or "cuda". */
const char *arithmetic_isa(const pli_model *model);

/* Brings the weights and the cache into line with weights.request.compute. */
pli_status arithmetic_apply(pli_model *model);

#endif
