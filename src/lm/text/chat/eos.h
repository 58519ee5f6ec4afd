/* The token that training appends to a text or a completion. */
#ifndef PLIANT_LM_TEXT_CHAT_EOS_H
#define PLIANT_LM_TEXT_CHAT_EOS_H

#include "pliant_lm.h"

/* Gives the tokenizer's eos_token if that is one token, and else `configured`. */
pli_status eos_find(const pli_tokenizer *tokenizer, int32_t configured, int32_t *id);

#endif
