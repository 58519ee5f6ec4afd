/* Reading records, for generation, scoring and training. */
#ifndef PLIANT_LM_DATA_DATA_H
#define PLIANT_LM_DATA_DATA_H

#include "lm/data/layouts/purpose.h"
#include "lm/data/layouts/texts.h"
#include "pliant_lm.h"

/* Like pli_data_next. `why_no_tokenizer` explains the error if a record is text and `tokenizer` is
 * NULL. */
pli_status data_next(pli_data *data, data_purpose purpose, const pli_tokenizer *tokenizer,
                     const char *why_no_tokenizer, const pli_record **record);

/* The next record for an encoder, which the caller frees. *found is false at the end. */
pli_status data_next_texts(pli_data *data, text_shape shape, text_record *record, bool *found);

/* All false if there is no record, or none that an encoder takes. */
typedef struct {
    bool has_text; /* or ids */
    bool has_pair, has_label;
    bool has_positive; /* it is an anchor and a positive beyond doubt */
} record_outline;

/* Looks at the next record, and leaves it to be read. `for_decoder` keeps data_next possible, and
 * sets has_positive only for a record that data_next would refuse. */
pli_status data_peek(pli_data *data, bool for_decoder, record_outline *outline);

/* Whether the next record may be long in coming, since a pipe has nothing more for now. */
bool data_would_wait(const pli_data *data);

/* Sets the EOS that training appends if the tokenizer names none; -1 is no EOS. By default it comes
 * from the configuration beside the tokenizer. */
void data_set_configured_eos(pli_data *data, int32_t id);

/* The token that the latest training record teaches the model to stop with, or -1. */
int32_t data_end_token(const pli_data *data);

/* Chooses how records are tokenized; call it before the first one. Version 1 gives the tokens and
 * targets that a run with a note of version 1 was trained on; the default is the latest. */
enum { DATA_RULES_VERSION = 2 };
void data_set_rules(pli_data *data, int version);

/* Fixes the template_date that chat templates see. By default they see the present. */
void data_set_date(pli_data *data, int64_t date);

/* The name of the data's file, for error messages. */
const char *data_name(const pli_data *data);

/* Warns if the files have given no record. Call it after an attempt to read one. */
void data_warn_if_empty(const pli_data *data);

/* Prefixes the thread's error with the latest record's file and line, and returns `status`. */
pli_status data_blame(const pli_data *data, pli_status status);

/* The same for an earlier record. */
pli_status data_blame_record(const pli_data *data, const text_record *record, pli_status status);

#endif
