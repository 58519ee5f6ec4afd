/* Messages as other tools save them, and as templates take them. */
#ifndef PLIANT_LM_TEXT_CHAT_MESSAGES_H
#define PLIANT_LM_TEXT_CHAT_MESSAGES_H

#include "lm/text/template/chat_template.h"

/* Appends the list `given` in transformers' form: with its keys and roles, and with no null. */
pli_status messages_read(json_t *messages, const json_t *given);
pli_status messages_add(json_t *messages, const char *role, json_t *content);

bool message_is(const json_t *message, const char *role);

/* False if the message has a weight of 0, or another tool's mark to that effect. `number` is for an
 * error. */
pli_status message_is_learned(const json_t *message, size_t number, bool *learned);

/* Of a list that is a message's content, or 0 if it is something else, such as a tool's results. */
size_t content_count_parts(const json_t *content);

/* The key of a part's text, "text" or "thinking". NULL for any other part. */
const char *part_text_key(const json_t *part);

/* What holds a tool call's "name" and "arguments". */
json_t *tool_call_function(json_t *call);

/* Gives the variables' "messages" the forms that this template can write. */
pli_status messages_fit_template(const chat_source *chat, json_t *variables,
                                 bool generation_prompt);

/* A new reference to an object, which may be given as a string of JSON. NULL if it is neither. */
pli_status object_or_its_json(json_t *value, json_t **object);

/* It may be one that jansson cannot hold. */
bool is_any_number(const json_t *value);

/* A new string, as Python writes the number. NULL if memory ran out. */
json_t *number_as_text(const json_t *number);

#endif
