/* Random first values, with the distributions that transformers and peft use. */
#ifndef PLIANT_LM_INITIAL_WEIGHTS_H
#define PLIANT_LM_INITIAL_WEIGHTS_H

#include "lm/weight_table.h"

/* Fills every weight of the table. */
pli_status initial_weights_fill(weight_table *table, settings_file *config_file, uint64_t seed);

/* Stores both factors of a weight's adapter, whose rank is set. Their product is zero. */
pli_status initial_weights_adapt(weight_table *table, const model_weight *weight, uint64_t seed);

#endif
