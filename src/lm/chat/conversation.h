/* A record as the variables of a chat template. */
#ifndef PLIANT_LM_CHAT_CONVERSATION_H
#define PLIANT_LM_CHAT_CONVERSATION_H

#include "lm/rows/columns.h"
#include "pliant_lm.h"

/* Starts as {0}. It has variables once it has been read. */
typedef struct {
    json_t *variables, *system;
} chat_settings;

pli_status chat_settings_read(chat_settings *settings, const pli_chat_options *given);
void chat_settings_free(chat_settings *settings);

/* For json_decref. NULL if memory ran out. */
json_t *conversation_of(const record_row *row, const chat_settings *settings);

#endif
