/* How to generate: the caller's options, over generation_config.json, over the defaults. */
#ifndef PLIANT_LM_GENERATION_RULES_H
#define PLIANT_LM_GENERATION_RULES_H

#include "lm/model.h"
#include "lm/sampler.h"
#include "lm/stop_strings.h"

typedef struct {
    sampling_rules sampling;
    int beams;
    int64_t context, max_tokens;
    bool max_includes_prompt; /* the file's max_length, in place of a count of new tokens */
    int32_t *eos;
    size_t eos_count;
    stop_strings stops;
} generation_rules;

/* The rules point into `memory` and the model. */
pli_status generation_rules_read(generation_rules *rules, const pli_model *model,
                                 const pli_request_options *options, int64_t context,
                                 arena *memory);

#endif
