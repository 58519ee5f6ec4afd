/* Speculative decoding. Guessed tokens run in the same step as a sequence's last one. Each next
 * token is chosen from the model's logits as always, and a guess that equals it has saved a step.
 * So no guess can change a result. */
#ifndef PLIANT_LM_GENERATE_SPECULATION_H
#define PLIANT_LM_GENERATE_SPECULATION_H

#include "lm/generate/draft_model.h"

/* Starts as {0}, which is no speculation. */
typedef struct {
    size_t max_tokens;
    draft_model draft; /* without a model, the guesses come from prompt lookup */
    /* As shares of a step that has one token: one more token in it, and a step of the draft. */
    double token_cost, draft_cost;
} speculator;

/* End it even after a failure, once its scheduler has no jobs. */
pli_status speculator_start(speculator *self, const scheduler *batch,
                            const pli_generator_options *options);
void speculator_end(speculator *self);

/* Gives each decoding job as many draft tokens as are likely to pay. */
pli_status speculator_propose(speculator *self, scheduler *batch, token_sampler *sampler);

#endif
