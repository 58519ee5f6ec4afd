/* What a tokenizer takes from its model's configuration. */
#ifndef PLIANT_LM_LOAD_TOKENIZER_LOAD_H
#define PLIANT_LM_LOAD_TOKENIZER_LOAD_H

#include "lm/common/model_files.h"

/* Tells the tokenizer the EOS that the configuration among the files names. Returns it, or frees it
 * and returns NULL if memory runs out. A NULL tokenizer is passed on. */
pli_tokenizer *tokenizer_with_configured_eos(pli_tokenizer *tokenizer, const model_files *files);

#endif
