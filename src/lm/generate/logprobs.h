/* The log-probabilities of a run of tokens, each with its likeliest alternatives. */
#ifndef PLIANT_LM_GENERATE_LOGPROBS_H
#define PLIANT_LM_GENERATE_LOGPROBS_H

#include "pliant_lm.h"

/* Starts as {0}, with top_count set to at most the vocabulary. */
typedef struct {
    int top_count;
    float *values;
    pli_top_logprob *top;
    size_t count, capacity, top_capacity;
} logprob_list;

/* Appends a token, given the log-probabilities of the whole vocabulary. */
pli_status logprob_list_add(logprob_list *list, const float *logprobs, int vocabulary, int32_t id);

/* Those from `start` to `end` that the list has. */
pli_logprobs logprob_list_view(const logprob_list *list, size_t start, size_t end);

void logprob_list_free(logprob_list *list);

#endif
