/* Guessing tokens with a smaller model. Each sequence has a row in that model's cache, which holds
 * only tokens that were chosen. Guesses run in a fork of it, so nothing needs rewinding. */
#ifndef PLIANT_LM_GENERATE_DRAFT_MODEL_H
#define PLIANT_LM_GENERATE_DRAFT_MODEL_H

#include "lm/generate/request.h"

typedef struct {
    request_job *request;
    int fork; /* -1 until it has one */
    size_t wanted;
} draft_task;

/* Starts as {0}. */
typedef struct {
    pli_model *model;
    row_pool rows;
    draft_task *tasks;
    step_row *parts; /* one for each task */
    size_t task_capacity, part_capacity;
} draft_model;

/* The draft model is busy until the end. */
pli_status draft_model_start(draft_model *self, pli_model *model, const pli_model *target);
void draft_model_end(draft_model *self);

/* Fills in the drafts of the decoding jobs, and lowers each draft_count to the guesses that it has
 * made. They are chosen by the job's own rules and random numbers, so that sampled ones agree. */
pli_status draft_model_guess(draft_model *self, scheduler *batch, token_sampler *sampler);

/* Frees a sequence's row, if it has one. */
void draft_model_forget(draft_model *self, draft_state *state);

#endif
