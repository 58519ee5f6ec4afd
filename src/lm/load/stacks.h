/* The tensors in which files hold a stack of experts: one for each expert, or as transformers has
 * them in memory, with gate_up_proj for the gates and the ups together. */
#ifndef PLIANT_LM_LOAD_STACKS_H
#define PLIANT_LM_LOAD_STACKS_H

#include "lm/load/weights.h"

/* Checks the stack's tensors, and marks them as used. Gives the values' type, with no data. */
pli_status stack_claim(const weight_loader *loader, model_weight *stack, weight_values *values);

/* After that, copies them together, and fills the weight. */
pli_status stack_fill(const weight_loader *loader, weight_table *table, model_weight *stack);

#endif
