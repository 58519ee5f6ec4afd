/* The token that training appends to a text or a completion. */
#ifndef PLIANT_LM_TRAIN_END_TOKEN_H
#define PLIANT_LM_TRAIN_END_TOKEN_H

#include "lm/model.h"

/* The tokenizer's eos_token, else the first eos_token_id of config.json, else that of
 * generation_config.json, else the family's. The model must have a tokenizer. */
pli_status end_token_find(const pli_model *model, int32_t *id);

#endif
