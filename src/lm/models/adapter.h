/* Giving a model a LoRA adapter, and taking it away. */
#ifndef PLIANT_LM_MODELS_ADAPTER_H
#define PLIANT_LM_MODELS_ADAPTER_H

#include "lm/models/model.h"

static inline bool adapter_is_present(const pli_model *model) {
    return weight_table_next_adapter_tensor(&model->weights, &(int){0}, &(adapter_tensor){0});
}

/* Refuses a model that is in use, or has an adapter already. */
pli_status adapter_check_absent(const pli_model *model, const char *function);

lora_settings adapter_settings(int rank, double alpha, bool rank_stabilized);

/* Frees the adapter's tensors, and gives the model its own vocabulary again. */
void adapter_remove(pli_model *model);

/* Ends an attempt to add an adapter: keeps it if `status` is PLI_OK, and else removes what there is
 * of it. Returns `status`. */
pli_status adapter_keep_or_remove(pli_model *model, pli_status status);

/* Whether a module's name is `target`, or ends with a dot and `target`. */
bool adapter_names_module(const char *target, size_t length, const char *module);

/* The same for the module or any of its ancestors, as "mlp" is of "mlp.up_proj". */
bool adapter_names_ancestor(const char *target, size_t length, const char *module);

/* The name of the classifier's layer that holds this module, or NULL. Under the task type SEQ_CLS,
 * peft trains a whole copy of each such layer. */
const char *adapter_classifier_layer(const char *module);

/* What ensure_weight_tying does to a tied embedding and head. If one has a trained copy they share
 * it, and else if one has LoRA they share that. */
void adapter_tie(weight_table *table);

/* Gives a weight's copy the values that the base has. */
pli_status adapter_copy_base(pli_model *model, const adapter_tensor *copy);

/* Makes f32 the copies that training changes. */
pli_status adapter_widen(pli_model *model);

/* Merges the adapter into a model that is about to be saved. Each weight in turn takes the format
 * of `wanted`, or else f32, so a smaller format needs less memory too. After a failure the model
 * is only fit to be freed. */
pli_status adapter_merge_as(pli_model *model, const pli_model_options *wanted);

#endif
