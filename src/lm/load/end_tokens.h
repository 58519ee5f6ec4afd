/* The tokens that training has taught a model to end with, where its files did not name them. */
#ifndef PLIANT_LM_LOAD_END_TOKENS_H
#define PLIANT_LM_LOAD_END_TOKENS_H

#include "lm/models/model.h"

/* Makes generation stop at these too. The end tokens that the model had stay, and stay first. */
pli_status end_tokens_add(pli_model *model, const int32_t *ids, int count);

/* Puts the model's end tokens in the generation_config.json of its files, if any were added. */
pli_status end_tokens_write(const pli_model *model, aux_files *files);

#endif
