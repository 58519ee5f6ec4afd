/* Whether a template wrote the messages that the assistant's turns answer. */
#ifndef PLIANT_LM_TEXT_CHAT_CONTEXT_CHECK_H
#define PLIANT_LM_TEXT_CHAT_CONTEXT_CHECK_H

#include "lm/text/chat/turns.h"

/* Each is the index of the first such message, or -1. */
typedef struct {
    int64_t omitted;
    int64_t within_answer; /* The template wrote it in the turn of an earlier answer. */
} context_faults;

/* Checks the first `count` messages, except the assistant's. `whole` is the chat's rendering. */
pli_status context_check(const chat_source *chat, const chat_job *job, const rendering *whole,
                         size_t count, context_faults *faults);

#endif
