/* What generation adds to the core's sampler: penalties, masks, seeds, and messages. */
#ifndef PLIANT_LM_GENERATE_SAMPLER_H
#define PLIANT_LM_GENERATE_SAMPLER_H

#include "base/arena.h"
#include "pliant_lm.h"

typedef struct {
    float repetition;          /* 1 for none; of all tokens so far */
    float presence, frequency; /* of the new tokens */
    const pli_logit_bias *biases;
    int bias_count;
} logit_penalties;

/* Working memory for one vocabulary, which any number of rows may use in turn. */
typedef struct {
    int vocabulary;
    int32_t *counts; /* of each token; all zero between calls */
    uint32_t *mask;
    float *logprobs;
    void *scratch; /* for the core's functions on one row of logits */
} token_sampler;

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory);

/* Applies the biases and then the penalties to what follows `row`, which starts with a prompt of
 * `given` tokens. */
void token_sampler_penalize(token_sampler *sampler, float *logits, const logit_penalties *penalties,
                            const pli_tokens *row, size_t given);

/* The first allows every token in the sampler's mask. The second bans those that it then lacks. */
void token_sampler_reset_mask(token_sampler *sampler);
void token_sampler_apply_mask(const token_sampler *sampler, float *logits);

/* Replaces logits with log-probabilities. `tokens` is for the message. */
pli_status token_sampler_normalize(token_sampler *sampler, float *logits, size_t tokens);

/* Whether every logit is -infinity. */
bool token_sampler_has_no_choice(const token_sampler *sampler, const float *logits);

/* The error for logits that are not finite, after this many tokens. */
pli_status token_sampler_fail(size_t tokens);

/* A number in [0, 1) that depends on its arguments alone. */
double token_sampler_draw(uint64_t seed, size_t step);

#endif
