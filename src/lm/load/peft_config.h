/* peft's adapter_config.json. */
#ifndef PLIANT_LM_LOAD_PEFT_CONFIG_H
#define PLIANT_LM_LOAD_PEFT_CONFIG_H

#include "lm/models/weight_table.h"

/* Marks each weight that the file targets or trains whole, or refuses a setting by name. */
pli_status peft_config_read(weight_table *table, settings_file *file);

bool peft_config_has_task(const settings_file *file, const char *task_type);

#endif
