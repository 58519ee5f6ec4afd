/* Choosing the next token from logits: penalty, temperature, top-k, top-p, min-p and typical-p,
 * in that order. */
#ifndef PLIANT_LM_GENERATE_SAMPLER_H
#define PLIANT_LM_GENERATE_SAMPLER_H

#include "base/arena.h"

typedef struct {
    float penalty;     /* 1 for none */
    float temperature; /* 0 for greedy */
    int64_t top_k;     /* 0 for all */
    double top_p, typical_p;
    float min_p;
} sampling_rules;

/* Working memory for one vocabulary, which any number of rows may use in turn. */
typedef struct {
    int vocabulary;
    bool *penalized; /* all false between calls */
    int32_t *ids;
    float *weights;
} token_sampler;

pli_status token_sampler_init(token_sampler *sampler, int vocabulary, arena *memory);

/* Applies the penalty, once, to each token of `history`. */
void token_sampler_penalize(token_sampler *sampler, float *logits, float penalty,
                            const int32_t *history, size_t count);

/* The token at `draw`, from [0, 1), of the distribution that the other rules leave. It overwrites
 * the logits. -1 if they hold NaN, or their greatest is not finite. */
int32_t token_sampler_choose(token_sampler *sampler, float *logits, const sampling_rules *rules,
                             double draw);

/* Turns logits into log-probabilities. False for those that token_sampler_choose refuses. */
bool token_sampler_normalize(token_sampler *sampler, float *logits);

/* Whether every logit is -infinity. */
bool token_sampler_has_no_choice(const token_sampler *sampler, const float *logits);

/* The error for logits that are not finite, after this many tokens. */
pli_status token_sampler_fail(size_t tokens);

/* A number in [0, 1) that depends on its arguments alone. */
double token_sampler_draw(uint64_t seed, size_t step);

#endif
