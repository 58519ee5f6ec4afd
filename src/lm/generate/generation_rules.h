/* The rules of one request. The caller's options override generation_config.json, which overrides
 * the defaults. */
#ifndef PLIANT_LM_GENERATE_GENERATION_RULES_H
#define PLIANT_LM_GENERATE_GENERATION_RULES_H

#include "lm/generate/bans.h"
#include "lm/generate/page_index.h"
#include "lm/generate/sampler.h"
#include "lm/generate/stop_strings.h"
#include "lm/models/model.h"

typedef struct {
    const pli_adapter *adapter;
    salt_digest salt;
    logit_penalties penalties;
    pli_sampling sampling;
    uint64_t seed; /* the caller's, or a random one for sampling */
    token_bans bans;
    int beams, sequences;
    double length_penalty;
    pli_early_stopping early_stopping;
    int64_t context, max_tokens;
    bool max_includes_prompt; /* the file's max_length, in place of a count of new tokens */
    pli_tokens eos, shown_tokens;
    stop_strings stops;
    bool logprobs, prompt_logprobs;
    int top_logprobs;
    pli_status (*token_mask)(void *context, const pli_mask_query *query);
    void *token_mask_context;
} generation_rules;

/* The rules point into `memory` and the model. */
pli_status generation_rules_read(generation_rules *rules, const pli_model *model,
                                 const pli_request_options *options, int64_t context,
                                 arena *memory);

/* The most tokens that a prompt of `given` and its continuation can have. */
int64_t generation_rules_longest(const generation_rules *rules, size_t given);

#endif
