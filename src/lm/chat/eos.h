/* The token that training appends to a text or a completion. */
#ifndef PLIANT_LM_CHAT_EOS_H
#define PLIANT_LM_CHAT_EOS_H

#include "pliant_lm.h"

#include <jansson.h>

/* The first eos_token_id of config.json, else of generation_config.json, else the family's, else
 * -1. Either root may be NULL. */
int32_t eos_configured(const json_t *config, const json_t *generation);

/* The tokenizer's eos_token if that is one token, and else `configured`. */
pli_status eos_find(const pli_tokenizer *tokenizer, int32_t configured, int32_t *id);

#endif
