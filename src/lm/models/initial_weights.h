/* Random first values, with the distributions that transformers and peft use. */
#ifndef PLIANT_LM_MODELS_INITIAL_WEIGHTS_H
#define PLIANT_LM_MODELS_INITIAL_WEIGHTS_H

#include "lm/models/weight_table.h"

pli_status initial_weights_draw(weight_table *table, model_weight *weight, uint64_t seed,
                                double deviation);

/* Fills every weight of the table. */
pli_status initial_weights_fill(weight_table *table, settings_file *config_file, uint64_t seed);

/* Stores a factor of a new adapter, drawn as peft draws it. */
pli_status initial_weights_factor(weight_table *table, const adapter_tensor *factor, uint64_t seed);

#endif
