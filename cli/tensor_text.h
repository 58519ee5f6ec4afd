/* Tensors as JSON: a number, or lists of lists of them. */
#ifndef PLIANT_CLI_TENSOR_TEXT_H
#define PLIANT_CLI_TENSOR_TEXT_H

#include "pliant.h"

/* Puts the tensor that `text` spells in the store, refusing a number that `dtype` cannot hold. */
pli_status tensor_text_read(pli_store *store, const char *name, const char *text, pli_dtype dtype);

/* To standard output. With `brief`, long axes are cut short, and NaN and inf are not null. */
pli_status tensor_text_print(const pli_tensor *tensor, bool brief);

#endif
