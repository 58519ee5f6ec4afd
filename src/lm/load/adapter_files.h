/* An adapter's folder, as peft lays it out. */
#ifndef PLIANT_LM_LOAD_ADAPTER_FILES_H
#define PLIANT_LM_LOAD_ADAPTER_FILES_H

#include "lm/models/model.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"

/* A classifier's id2label, label2id and problem_type, which peft has no place for. */
#define ADAPTER_LABELS "pliant_labels.json"
enum { ADAPTER_LABELS_VERSION = 1 };

/* Gives a model that has no adapter the one in a folder, and the head that it needs, or changes
 * nothing. */
pli_status adapter_load(pli_model *model, const char *folder);

/* The contents of ADAPTER_CONFIG for the model's adapter, or NULL if memory ran out. */
json_t *adapter_describe(const pli_model *model);

#endif
