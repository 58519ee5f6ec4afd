/* Splits the text that an assistant generates into reasoning, content and tool calls, as it
 * arrives. The result does not depend on where the text is cut. */
#ifndef PLIANT_LM_TEXT_CHAT_REPLY_PARSER_H
#define PLIANT_LM_TEXT_CHAT_REPLY_PARSER_H

#include "lm/text/chat/tool_calls.h"

#define REASONING_START "<think>"
#define REASONING_END "</think>"

typedef struct {
    bool starts_in_reasoning; /* The prompt ends with the opening tag. */
    call_format calls;        /* CALLS_NONE leaves them in the content */
    const json_t *tools;      /* as for tool_call_parse */
    bool only_first_call;
} reply_format;

/* All but `format` starts as {0}. */
typedef struct {
    reply_format format;

    /* The results so far. The caller may empty these three at any time. */
    text_buffer reasoning, content;
    json_t *calls; /* NULL, or a list of what tool_call_parse gives */

    size_t call_count; /* in all */
    enum { AT_START, IN_REASONING, IN_CONTENT, IN_TAGGED_CALL, IN_BARE_CALL } state;
    text_buffer held; /* white space, and then what may be a tag or a call */
    size_t spaces;    /* the length of that white space */
    bool after_tag;   /* No text has followed the latest tag or call. */
    bool has_content, has_reasoning;
    struct {
        size_t depth;
        bool is_other, in_string, escaped;
    } json; /* the state of a call's text */
} reply_parser;

/* Takes whole UTF-8 characters, and adds whole ones to the results. */
pli_status reply_parser_push(reply_parser *parser, span text);

/* Releases what was held back. A call that is not valid becomes content. */
pli_status reply_parser_finish(reply_parser *parser);

void reply_parser_free(reply_parser *parser);

#endif
