/* What generation adds to the core's sampler: the repetition penalty, seeds, and messages. */
#ifndef PLIANT_LM_GENERATE_SAMPLER_H
#define PLIANT_LM_GENERATE_SAMPLER_H

#include "base/arena.h"

/* Working memory for one vocabulary, which any number of rows may use in turn. */
typedef struct {
    int vocabulary;
    bool *penalized; /* all false between calls */
    void *scratch;   /* for the core's functions on one row of logits */
} token_sampler;

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory);

/* Applies the penalty, once, to each token of `history`. */
void token_sampler_penalize(token_sampler *sampler, float *logits, float penalty,
                            const int32_t *history, size_t count);

/* Whether every logit is -infinity. */
bool token_sampler_has_no_choice(const token_sampler *sampler, const float *logits);

/* The error for logits that are not finite, after this many tokens. */
pli_status token_sampler_fail(size_t tokens);

/* A number in [0, 1) that depends on its arguments alone. */
double token_sampler_draw(uint64_t seed, size_t step);

#endif
