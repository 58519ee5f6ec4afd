/* Prompt lookup, and how many guesses are worth running.
 *
 * Each sequence has a running estimate of how often a guess is accepted. For prompt lookup there is
 * one for each length of the match, and they learn even from guesses that were not run. The costs
 * are constants and not timings, so that a run can be repeated step for step. */
#include "lm/generate/speculation.h"

#include "lm/models/weight_formats.h"

#include <math.h>
#include <string.h>

enum { DEFAULT_DRAFT_TOKENS = 16, LONGEST_MATCH = 16 };

/* A step with floats waits for memory, so more tokens are nearly free. Low-bit weights wait less.
 */
static const double FLOAT_TOKEN_COST = 0.1, QUANTIZED_TOKEN_COST = 0.25;

/* A larger draft cannot save much, but the caller has asked for it. */
static const double MOST_DRAFT_COST = 0.5;

static const float LOOKUP_PRIORS[DRAFT_CLASSES] = {0.1F, 0.2F, 0.3F, 0.4F, 0.5F, 0.6F, 0.7F, 0.8F};
static const float DRAFT_PRIOR = 0.8F, LEARNING_RATE = 0.125F;

/* How fast a draft model that is not being used regains its prior, and so gets another trial. */
static const float FORGETTING_RATE = 0.01F;

pli_status speculator_start(speculator *self, const scheduler *batch,
                            const pli_generator_options *options) {
    int most = options->max_draft_tokens;
    if (most < 0 || most > PLI_MAX_DRAFT_TOKENS)
        return FAIL(PLI_ERROR_ARGUMENT, "max_draft_tokens must be from 1 to %d, not %d",
                    PLI_MAX_DRAFT_TOKENS, most);
    if (options->draft_model && options->prompt_lookup)
        return FAIL(PLI_ERROR_ARGUMENT, "set draft_model or prompt_lookup, not both");
    if (!options->draft_model && !options->prompt_lookup)
        return most ? FAIL(PLI_ERROR_ARGUMENT, "max_draft_tokens needs a way to speculate")
                    : PLI_OK;
    const weight_table *weights = &batch->model->weights;
    self->max_tokens = most ? (size_t)most : DEFAULT_DRAFT_TOKENS;
    self->token_cost = weight_formats_commonest(weights) ? QUANTIZED_TOKEN_COST : FLOAT_TOKEN_COST;
    /* After a wrong guess, recurrent layers run the right ones again. */
    if (batch->recurrent) self->token_cost *= 2;
    if (!options->draft_model) return PLI_OK;
    TRY(draft_model_start(&self->draft, options->draft_model, batch->model));
    double size = (double)pli_store_bytes(options->draft_model->weights.store) /
                  (double)pli_store_bytes(weights->store);
    if (size > MOST_DRAFT_COST)
        pli_report(PLI_LOG_WARNING,
                   "the draft model has %.0f%% of the model's bytes, so it will save little time",
                   100 * size);
    self->draft_cost = fmin(size, MOST_DRAFT_COST);
    return PLI_OK;
}

void speculator_end(speculator *self) { draft_model_end(&self->draft); }

/* ---- Acceptance ---- */

/* Each right guess makes the match one token longer. A draft model has only the last class. */
static float *acceptance_of(draft_state *state, size_t guess) {
    return &state->acceptance[smaller((size_t)state->first_class + guess, DRAFT_CLASSES - 1)];
}

/* Compares the latest guesses with the tokens that came, up to the first that was wrong. */
static void learn(request_job *request) {
    draft_state *state = &request->drafting;
    const batch_job *job = &request->base;
    if (!state->guessed_at) memcpy(state->acceptance, LOOKUP_PRIORS, sizeof LOOKUP_PRIORS);
    size_t count = smaller(state->guess_count, job->rows->count - state->guessed_at);
    bool right = true;
    for (size_t i = 0; right && i < count; i++) {
        right = job->draft[1 + i] == job->rows->ids[state->guessed_at + i];
        *acceptance_of(state, i) += LEARNING_RATE * ((float)right - *acceptance_of(state, i));
    }
    state->guessed_at = job->rows->count;
    state->guess_count = 0;
}

/* The number of guesses, up to `most`, that gives the most tokens for the time. The rows of a step
 * share its fixed cost, so a large batch has less to gain. */
static size_t guesses_that_pay(const speculator *self, draft_state *state, int rows, size_t most) {
    double cost = (1 + self->token_cost * (rows - 1)) / rows, tokens = 1, reached = 1;
    double each = self->token_cost + self->draft_cost * cost;
    size_t count = 0;
    for (; count < most; count++) {
        reached *= *acceptance_of(state, count);
        if (reached * cost <= tokens * each) break;
        tokens += reached;
        cost += each;
    }
    return count;
}

/* ---- Guessing ---- */

/* Finds the latest of the longest earlier occurrences of the row's last tokens, and copies what
 * followed it. Returns the length of the match. */
static size_t look_up(const pli_tokens *row, int32_t *guesses, size_t count) {
    const int32_t *ids = row->ids;
    size_t best = 0, source = 0, last = row->count - 1;
    for (size_t end = last; end > best && best < LONGEST_MATCH; end--) {
        size_t length = 0, most = smaller(end, LONGEST_MATCH);
        while (length < most && ids[end - 1 - length] == ids[last - length]) length++;
        if (length > best) best = length, source = end;
    }
    /* A copy that reaches the row's end goes on with its own guesses. */
    for (size_t i = 0; best > 0 && i < count; i++, source++)
        guesses[i] = source <= last ? ids[source] : guesses[source - row->count];
    return best;
}

/* How many guesses could be used: a step gives one token more, and must not make a record long. */
static size_t room_for_guesses(const scheduler *batch, const request_job *request) {
    const batch_job *job = &request->base;
    size_t longest = (size_t)generation_rules_longest(&request->rules, job->given) - 1;
    size_t long_after = (size_t)batch->model->config.long_after;
    if (long_after && !job->is_long) longest = smaller(longest, long_after);
    return longest - job->rows->count;
}

static void plan_guesses(const speculator *self, const scheduler *batch, request_job *request,
                         size_t most) {
    draft_state *state = &request->drafting;
    batch_job *job = &request->base;
    learn(request);
    job->draft[0] = job->rows->ids[job->cached];
    if (self->draft.model) {
        state->first_class = DRAFT_CLASSES - 1;
    } else {
        size_t match = look_up(job->rows, job->draft + 1, self->max_tokens);
        if (match == 0) return;
        state->first_class = (int)match - 1;
        state->guess_count = self->max_tokens;
    }
    most = smaller(most, room_for_guesses(batch, request));
    job->draft_count = guesses_that_pay(self, state, batch->decoding.count, most);
    if (self->draft.model && job->draft_count == 0)
        *acceptance_of(state, 0) += FORGETTING_RATE * (DRAFT_PRIOR - *acceptance_of(state, 0));
}

pli_status speculator_propose(speculator *self, scheduler *batch, token_sampler *sampler) {
    if (!self->max_tokens) return PLI_OK;
    size_t budget = step_max_logit_tokens(batch->model);
    for (batch_job *job = batch->decoding.first; job; job = job->links[LIST_STAGE].next) {
        job->draft_count = 0;
        if (job->width > 1 || job->cached + 1 < job->rows->count) continue;
        plan_guesses(self, batch, (request_job *)job, smaller(self->max_tokens, budget));
        budget -= job->draft_count;
    }
    return self->draft.model ? draft_model_guess(&self->draft, batch, sampler) : PLI_OK;
}
