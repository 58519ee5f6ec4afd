/* The rules of one request. The caller's options override generation_config.json, which overrides
 * the defaults. */
#ifndef PLIANT_LM_GENERATE_GENERATION_RULES_H
#define PLIANT_LM_GENERATE_GENERATION_RULES_H

#include "lm/generate/bans.h"
#include "lm/generate/sampler.h"
#include "lm/generate/stop_strings.h"
#include "lm/models/model.h"

typedef struct {
    float repetition_penalty; /* 1 for none */
    pli_sampling sampling;
    uint64_t seed; /* the caller's, or a random one for sampling */
    token_bans bans;
    int beams, sequences;
    double length_penalty;
    pli_early_stopping early_stopping;
    int64_t context, max_tokens;
    bool max_includes_prompt; /* the file's max_length, in place of a count of new tokens */
    pli_tokens eos;
    stop_strings stops;
} generation_rules;

/* The rules point into `memory` and the model. */
pli_status generation_rules_read(generation_rules *rules, const pli_model *model,
                                 const pli_request_options *options, int64_t context,
                                 arena *memory);

#endif
