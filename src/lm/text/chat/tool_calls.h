/* Tool calls as the models of Qwen and Llama 3 write them. */
#ifndef PLIANT_LM_TEXT_CHAT_TOOL_CALLS_H
#define PLIANT_LM_TEXT_CHAT_TOOL_CALLS_H

#include "lm/common/span.h"
#include "pliant_lm.h"

#include <jansson.h>

#define TOOL_CALL_START "<tool_call>"
#define TOOL_CALL_END "</tool_call>"

typedef enum {
    CALLS_NONE,    /* The template takes no tools. */
    CALLS_UNKNOWN, /* It writes calls in another format. */
    CALLS_TAGGED,  /* Qwen's: JSON or <function=NAME>, between the two tags */
    CALLS_BARE,    /* Llama 3's: a JSON object that starts the answer */
} call_format;

typedef struct {
    call_format format;
    bool writes_calls; /* Some templates list tools, but leave out the calls of earlier turns. */
} tool_support;

/* Finds what a tokenizer's chat template does with tools, by trying it. */
pli_status tool_support_find(const pli_tokenizer *tokenizer, tool_support *support);

/* Reads one call, without its tags, as {"name": ..., "arguments": ...}. The arguments are the text
 * of a JSON object. *call is NULL if the text is no call. `tools` is OpenAI's list of them, of
 * which a bare call must name one. */
pli_status tool_call_parse(span text, call_format format, const json_t *tools, json_t **call);

#endif
