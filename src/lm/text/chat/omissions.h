/* Whether a template wrote all of a message. */
#ifndef PLIANT_LM_TEXT_CHAT_OMISSIONS_H
#define PLIANT_LM_TEXT_CHAT_OMISSIONS_H

#include "lm/common/span.h"

#include <jansson.h>

/* `turn` is what was written for the message. *omitted is NULL, or a few words for what is missing.
 * *end is the offset in the turn just after the last of the message's own text. */
pli_status omission_find(span turn, const json_t *message, const char **omitted, size_t *end);

#endif
