/* How an entry becomes tokens and targets, in each layout that data sets are published in. */
#ifndef PLIANT_LM_DATA_LAYOUTS_LAYOUT_H
#define PLIANT_LM_DATA_LAYOUTS_LAYOUT_H

#include "lm/data/layouts/purpose.h"
#include "lm/data/readers/columns.h"
#include "lm/text/chat/turns.h"

/* Starts as {0}. `variables` is non-NULL if the caller asked for chats. */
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
    int64_t date; /* see data_set_date */
    int32_t eos;  /* -1 if there is none, or if the records are not to be learned */
} record_encoder;

/* Starts as {0}, and is reused from one entry to the next. */
typedef struct {
    pli_record_kind kind;
    pli_tokens tokens;
    size_t prompt_count;
    pli_tokens types; /* the token_type_ids of ids for an encoder, if the entry has them */

    /* These are set only for training. */
    token_flags targets;
    token_flags starts; /* marks each sequence's first token, if the entry is packed */
    bool packed;
    int32_t end_token; /* the token that teaches the model to stop, or -1 */
} encoded_entry;

/* Detects the entry's layout and encodes it. The entry's parts may change. */
pli_status layout_encode(const record_encoder *encoder, entry_fields *entry, encoded_entry *out);

/* Converts a number to a string, and refuses any other value that is not a string. */
pli_status layout_expect_text(entry_fields *entry, record_part part);

/* ---- The layouts, a file each ---- */

pli_status token_ids_encode(const record_encoder *encoder, entry_fields *entry, encoded_entry *out);

/* Encodes a text, or a prompt with an optional completion. */
pli_status plain_encode(const record_encoder *encoder, entry_fields *entry, encoded_entry *out);

/* Encodes messages. A text or a prompt becomes the user's turn. */
pli_status conversation_encode(const record_encoder *encoder, entry_fields *entry,
                               encoded_entry *out);
pli_status chat_settings_read(chat_settings *settings, const pli_chat_options *given);
void chat_settings_free(chat_settings *settings);

/* Rewrites Alpaca's fields in another layout: as messages if `as_chat` or if the entry has a
 * history, and else as a prompt and a completion. */
pli_status alpaca_rewrite(entry_fields *entry, bool as_chat, bool with_answer);

#endif
