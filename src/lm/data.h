/* Records, for the parts of this library that read them. */
#ifndef PLIANT_LM_DATA_H
#define PLIANT_LM_DATA_H

#include "pliant_lm.h"

/* What the records are for, which changes how a chat is rendered. */
typedef enum { DATA_TO_READ, DATA_TO_CONTINUE, DATA_TO_LEARN } data_purpose;

/* pli_data_next, given what to say if a record is text and `tokenizer` is NULL. */
pli_status data_next(pli_data *data, data_purpose purpose, const pli_tokenizer *tokenizer,
                     const char *why_no_tokenizer, const pli_record **record);

/* Whether a token of the latest record, read to learn, is a target. */
bool data_is_target(const pli_data *data, size_t position);

/* Its file, for a message. */
const char *data_name(const pli_data *data);

/* Call it after an attempt to read a record. */
void data_warn_if_empty(const pli_data *data);

/* Puts the place of the latest record before the thread's error, and returns `status`. */
pli_status data_blame(const pli_data *data, pli_status status);

#endif
