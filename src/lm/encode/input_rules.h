/* How a record becomes an encoder's row: its prompt, its special tokens, and its greatest length.
 */
#ifndef PLIANT_LM_ENCODE_INPUT_RULES_H
#define PLIANT_LM_ENCODE_INPUT_RULES_H

#include "lm/data/layouts/texts.h"
#include "lm/models/encoder_step.h"
#include "lm/network/sentence.h"

/* Once it is started, any number of threads may use it at once. */
typedef struct {
    const pli_model *model;
    size_t max_length;
    bool truncate;
    span prompt;
    bool prompt_was_given;
    size_t prompt_length; /* in tokens, with any special ones before it */
    chat_use chat;
    pli_tokens chat_ending; /* what the template writes after the text, which truncation keeps */
    const span *query;      /* may be NULL */
    bool query_is_encoded;
    pli_tokens query_ids; /* with the prompt */
} input_rules;

/* Reads max_length, truncate and the prompts from the options, whose strings must outlive the
 * rules. Free them even after a failure. */
pli_status input_rules_start(input_rules *rules, const pli_model *model, pli_encoder_task task,
                             const pli_encode_options *options);

/* Makes the query, which must outlive the rules, the first text of every pair. */
pli_status input_rules_set_query(input_rules *rules, const span *query);
void input_rules_free(input_rules *rules);

/* These replace the row's contents. `second` is NULL unless the texts are a pair, which
 * those for an embedder are not. */
pli_status input_from_texts(const input_rules *rules, span first, const span *second,
                            encoder_row *row, bool *truncated);

/* Takes a record's ids, or its first text or two. A query goes before its one text, as a pair. */
pli_status input_from_record(const input_rules *rules, const text_record *record, encoder_row *row,
                             bool *truncated);

void encoder_row_free(encoder_row *row);

#endif
