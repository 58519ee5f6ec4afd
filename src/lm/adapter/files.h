/* An adapter's folder, as peft lays it out. */
#ifndef PLIANT_LM_ADAPTER_FILES_H
#define PLIANT_LM_ADAPTER_FILES_H

#include "lm/model.h"

#define ADAPTER_CONFIG "adapter_config.json"
#define ADAPTER_WEIGHTS "adapter_model.safetensors"

/* Whether a folder holds an adapter and no model. Warns if it holds both. */
bool adapter_stands_alone(const char *folder);

/* The folder of the model that an adapter names, for pli_text_free. NULL on failure. */
char *adapter_find_base(const char *folder);

/* The contents of ADAPTER_CONFIG for the model's adapter, or NULL if memory ran out. */
json_t *adapter_describe(const pli_model *model);

#endif
