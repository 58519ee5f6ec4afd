/* Records, for the parts of this library that read them. */
#ifndef PLIANT_LM_DATA_H
#define PLIANT_LM_DATA_H

#include "pliant_lm.h"

/* pli_data_next, given what to say if a record is text and `tokenizer` is NULL. */
pli_status data_next(pli_data *data, const pli_tokenizer *tokenizer, const char *why_no_tokenizer,
                     const pli_record **record);

/* Its file, for a message. */
const char *data_name(const pli_data *data);

/* Call it after an attempt to read a record. */
void data_warn_if_empty(const pli_data *data);

/* Puts the place of the latest record before the thread's error, and returns `status`. */
pli_status data_blame(const pli_data *data, pli_status status);

#endif
