/* The text of a chat that a caller gives. */
#ifndef PLIANT_LM_TEXT_CHAT_RENDER_CHAT_H
#define PLIANT_LM_TEXT_CHAT_RENDER_CHAT_H

#include "lm/text/template/chat_template.h"
#include "pliant_lm.h"

/* `given` has "messages" and any other variables. Its messages are replaced with those that the
 * template got. Free the rendering's arena either way. */
pli_status chat_render_given(const pli_tokenizer *tokenizer, json_t *given, bool generation_prompt,
                             const chat_source **source, rendering *out);

#endif
