/* Language models: Hugging Face folders, GGUF files, tokenizers, generation, embeddings,
 * training and serving. Link pliant_lm. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_LM_H
#define PLIANT_LM_H

#include "pliant_lm_custom.h"
#include "pliant_lm_data.h"
#include "pliant_lm_encode.h"
#include "pliant_lm_generate.h"
#include "pliant_lm_model.h"
#include "pliant_lm_serve.h"
#include "pliant_lm_tokenizer.h"
#include "pliant_lm_train.h"

#endif
