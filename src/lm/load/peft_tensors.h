/* peft's adapter_model.safetensors. */
#ifndef PLIANT_LM_LOAD_PEFT_TENSORS_H
#define PLIANT_LM_LOAD_PEFT_TENSORS_H

#include "lm/models/model.h"

/* After peft_config_read. The file may add frozen copies of weights, and with them resize the
 * vocabulary. After a failure, remove what there is of the adapter. */
pli_status peft_tensors_read(pli_model *model, const char *path);

/* The outputs of the classifier's last layer, as the file has it for a model of this width. */
pli_status peft_tensors_count_labels(const char *path, int width, int *labels);

#endif
