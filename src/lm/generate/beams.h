/* Beam search as transformers does it. */
#ifndef PLIANT_LM_GENERATE_BEAMS_H
#define PLIANT_LM_GENERATE_BEAMS_H

#include "lm/generate/generation_rules.h"
#include "lm/generate/scheduler.h"

typedef struct beam_search beam_search;

/* The rules must outlive the search. */
beam_search *beam_search_new(const generation_rules *rules);
void beam_search_free(beam_search *search);

/* Replaces the job's active rows with their likeliest extensions, given the logits of each, which
 * it overwrites. When the search is over it finishes the job, with the results, best first,
 * in its first rows. */
pli_status beam_search_step(beam_search *search, scheduler *batch, batch_job *job,
                            token_sampler *sampler, float *logits);

#endif
