/* Loading a model whose architecture is the user's own function. */
#ifndef PLIANT_LM_LOAD_DEFINED_H
#define PLIANT_LM_LOAD_DEFINED_H

#include "lm/common/model_files.h"
#include "lm/models/model.h"

/* Reads config.json if there is one. It does not shape such a model, but may name its end tokens
 * and its weight files. */
pli_status defined_read_settings(pli_model *model, const model_files *files);

/* Makes the definition's end token one of the loaded model's. */
pli_status defined_add_eos(pli_model *model);

#endif
