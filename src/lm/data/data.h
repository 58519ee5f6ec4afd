/* Records, for the parts of this library that read them. */
#ifndef PLIANT_LM_DATA_DATA_H
#define PLIANT_LM_DATA_DATA_H

#include "lm/data/layouts/purpose.h"
#include "pliant_lm.h"

/* pli_data_next, given what to say if a record is text and `tokenizer` is NULL. */
pli_status data_next(pli_data *data, data_purpose purpose, const pli_tokenizer *tokenizer,
                     const char *why_no_tokenizer, const pli_record **record);

/* For records to learn: the EOS for a tokenizer that names none, or -1. By default it is the one
 * that the configuration beside the tokenizer names. */
void data_set_configured_eos(pli_data *data, int32_t id);

/* The token that the latest record, read to learn, teaches the model to stop with, or -1. */
int32_t data_end_token(const pli_data *data);

/* Call it before the first record. Version 1 gives the tokens and targets that a run with a note of
 * version 1 was trained on; the default is the latest. */
enum { DATA_RULES_VERSION = 2 };
void data_set_rules(pli_data *data, int version);

/* Its file, for a message. */
const char *data_name(const pli_data *data);

/* Call it after an attempt to read a record. */
void data_warn_if_empty(const pli_data *data);

/* Puts the place of the latest record before the thread's error, and returns `status`. */
pli_status data_blame(const pli_data *data, pli_status status);

#endif
