/* One job of a request to generate: a sequence, or a beam search. */
#ifndef PLIANT_LM_GENERATE_REQUEST_H
#define PLIANT_LM_GENERATE_REQUEST_H

#include "lm/generate/beams.h"
#include "lm/generate/continuation.h"
#include "lm/generate/logprobs.h"

enum { DRAFT_CLASSES = 8 };

/* What speculation knows of a sequence: see speculation.c. */
typedef struct {
    float acceptance[DRAFT_CLASSES];
    size_t guessed_at, guess_count; /* where the latest guesses began, and how many they were */
    int first_class;                /* of the first of them */
    bool has_row;                   /* in the draft model's cache */
    int row;
} draft_state;

typedef struct {
    batch_job base;
    generation_rules rules;
    arena memory; /* holds the rules; only the request's last job has it */
    uint64_t seed;
    int sequence;        /* the index of its first output among the request's sequences */
    beam_search *search; /* NULL for one beam */
    continuation *outputs;
    int output_count, reported_outputs;
    size_t reported_tokens, reported_bytes; /* of the next output */
    logprob_list logprobs, prompt_logprobs;
    draft_state drafting;
    bool listed; /* whether it is in the generator's `requests` */
} request_job;

/* Checks a new job that has its rules, and readies its outputs. Release it even after a failure. */
pli_status request_begin(request_job *request, const pli_model *model);
void request_release(request_job *request);

/* A job_kind's `advance`. */
pli_status request_advance(request_job *request, scheduler *batch, token_sampler *sampler,
                           float *logits, size_t count);

/* The token that these logits would give next, were it not for a token mask. */
pli_status request_guess(const request_job *request, token_sampler *sampler, float *logits,
                         int32_t *id);

/* Reports a job's new output, which may be empty, and its result if it has one. A beam search
 * reports one result for each call, until the job is drained. */
void request_report(request_job *request, pli_request_update *update, pli_generation *result);
bool request_has_news(const request_job *request);
bool request_is_drained(const request_job *request);

#endif
