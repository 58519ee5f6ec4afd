/* The format in which each of a model's weights is held, and putting it into the store. */
#ifndef PLIANT_LM_MODELS_WEIGHT_FORMATS_H
#define PLIANT_LM_MODELS_WEIGHT_FORMATS_H

#include "lm/models/weight_table.h"
#include "lm/models/weight_values.h"

/* Refuses a quantization that weights cannot be rounded to. */
pli_status weight_formats_check(pli_quantization quantization);

/* Roughly the bytes that a weight will take. The values need no data. */
double weight_formats_bytes(const weight_table *table, const model_weight *weight,
                            const weight_values *values);

/* Refuses weights that would not fit in memory, before the first is filled. */
pli_status weight_formats_check_fit(const weight_table *table, double bytes);

/* Gives a weight its first values, in the format that table->request asks for. */
pli_status weight_formats_fill(weight_table *table, model_weight *weight,
                               const weight_values *values);

/* The format that a weight has now. */
pli_weight_info weight_formats_of(const weight_table *table, const weight_spec *weight);

/* The quantization of most of the blocks' quantised values, else of an embedding or the head. */
pli_quantization weight_formats_commonest(const weight_table *table);

/* Whether any weight has one of GGUF's types. */
bool weight_formats_have_gguf(const weight_table *table);

/* Makes every quantised weight round activations, or not, as table->request says now. */
pli_status weight_formats_apply_compute(weight_table *table);

#endif
