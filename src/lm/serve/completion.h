/* What the two endpoints that generate, for chats and for plain prompts, keep about a call. */
#ifndef PLIANT_LM_SERVE_COMPLETION_H
#define PLIANT_LM_SERVE_COMPLETION_H

#include "lm/serve/api_call.h"
#include "lm/serve/logprobs.h"
#include "lm/text/chat/reply_parser.h"

typedef struct {
    bool has_begun; /* Something has been written. */
    reply_parser parser;
    text_offsets offsets;
} choice_writer;

typedef struct {
    bool is_chat, echoes, gives_ids, includes_usage;
    reply_format format;
    int64_t created;
    choice_writer *choices;
    int64_t new_tokens, cached_tokens;
} completion;

void completion_write(api_call *call, bool is_done, text_buffer *out);
void completion_release(api_call *call);

/* Makes the job's one input from the body's messages and tools, and says how to read the reply. */
void chat_request_read(api_call *call, reply_format *format);

#endif
