/* Giving a model a LoRA adapter, and taking it away. */
#ifndef PLIANT_LM_ADAPTER_ADAPTER_H
#define PLIANT_LM_ADAPTER_ADAPTER_H

#include "lm/model.h"

static inline bool adapter_is_present(const pli_model *model) {
    return weight_table_adapter_parameters(&model->weights) > 0;
}

/* Refuses a model that is in use, or has an adapter already. */
pli_status adapter_check_vacant(const pli_model *model, const char *function);

lora_settings adapter_settings(int rank, double alpha, bool rank_stabilized);

/* Ends an attempt to add an adapter: keeps it if `status` is PLI_OK, and else removes what there is
 * of it. Returns `status`. */
pli_status adapter_conclude(pli_model *model, pli_status status);

/* Whether a module's name is `target`, or ends with a dot and `target`. */
bool adapter_names_module(const char *target, size_t length, const char *module);

#endif
