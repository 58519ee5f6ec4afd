/* How a row becomes tokens and targets, in each layout that data sets are published in. */
#ifndef PLIANT_LM_DATA_LAYOUTS_LAYOUT_H
#define PLIANT_LM_DATA_LAYOUTS_LAYOUT_H

#include "lm/data/layouts/purpose.h"
#include "lm/data/readers/columns.h"
#include "lm/text/chat/turns.h"

/* Starts as {0}. It has variables once it has been read. */
typedef struct {
    json_t *variables, *system;
} chat_settings;

typedef struct {
    const pli_tokenizer *tokenizer;
    const char *why_no_tokenizer;
    data_purpose purpose;
    const column_names *columns;
    const chat_settings *chat;
    bool template_as_is;
    int32_t eos; /* -1 if there is none, or if the records are not to be learned */
} record_encoder;

/* Starts as {0}, and is reused from row to row. */
typedef struct {
    pli_record_kind kind;
    pli_tokens tokens;
    size_t prompt_count;

    /* These are set only to learn. */
    token_flags targets;
    token_flags starts; /* of the sequences, if the row is packed */
    bool packed;
    int32_t end_token; /* that the row teaches the model to stop with, or -1 */
} encoded_row;

/* Finds the row's layout, and encodes it. The row's parts may change. */
pli_status layout_encode(const record_encoder *encoder, record_row *row, encoded_row *out);

/* Makes a number a string, and refuses what is neither. */
pli_status layout_expect_text(record_row *row, record_part part);

/* ---- The layouts, a file each ---- */

pli_status token_ids_encode(const record_encoder *encoder, record_row *row, encoded_row *out);

/* A text, or a prompt with any completion. */
pli_status plain_encode(const record_encoder *encoder, record_row *row, encoded_row *out);

/* Messages, or any of the above as turns. */
pli_status conversation_encode(const record_encoder *encoder, record_row *row, encoded_row *out);
pli_status chat_settings_read(chat_settings *settings, const pli_chat_options *given);
void chat_settings_free(chat_settings *settings);

/* Rewrites an instruction and its kin in another layout: as messages if `as_chat` or if the row has
 * a history, and else as a prompt and a completion. */
pli_status alpaca_rewrite(record_row *row, bool as_chat, bool with_answer);

#endif
