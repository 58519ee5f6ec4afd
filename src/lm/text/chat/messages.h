/* Messages as other tools save them, and as templates take them. */
#ifndef PLIANT_LM_TEXT_CHAT_MESSAGES_H
#define PLIANT_LM_TEXT_CHAT_MESSAGES_H

#include "lm/text/template/chat_template.h"

/* Appends the list `given` in transformers' form: with that library's keys and roles, and no nulls.
 */
pli_status messages_read(json_t *messages, const json_t *given);
pli_status messages_add(json_t *messages, const char *role, json_t *content);

bool message_is(const json_t *message, const char *role);

/* False if the message has a weight of 0, or another tool's mark to that effect. `number` is for an
 * error. */
pli_status message_is_learned(const json_t *message, size_t number, bool *learned);

/* Counts the text parts of a message's content. Any other list, such as a tool's results, gives 0.
 */
size_t content_count_parts(const json_t *content);

/* The key of a part's text, "text" or "thinking". NULL for any other part. */
const char *part_text_key(const json_t *part);

/* The object that holds a tool call's "name" and "arguments". */
json_t *tool_call_function(json_t *call);

/* Converts the variables' "messages" to forms that this template can write. */
pli_status messages_fit_template(const chat_source *chat, json_t *variables,
                                 bool generation_prompt);

/* A new reference to an object, which may be given as a string of JSON. NULL if it is neither. */
pli_status object_or_its_json(json_t *value, json_t **object);

/* This includes the numbers that jansson cannot hold; see json_text_exact_number. */
bool is_any_number(const json_t *value);

/* A new string, as Python writes the number. NULL if memory ran out. */
json_t *number_as_text(const json_t *number);

#endif
