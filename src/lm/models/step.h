/* The model's one program, which runs some more tokens of any number of rows: its graph, and the
 * arguments of one call. Prefill, decoding and scoring differ only in those arguments. */
#ifndef PLIANT_LM_MODELS_STEP_H
#define PLIANT_LM_MODELS_STEP_H

#include "lm/models/model.h"

/* Builds the program in an empty graph. */
void step_build_graph(pli_graph *graph, pli_model *model);

/* One row's part in a call. */
typedef struct {
    int cache_row;
    const int32_t *ids; /* the tokens that follow the cached ones */
    size_t count;
    size_t record_length; /* its tokens that are known, run or not: see model_config.long_after */
    size_t logit_count;   /* how many of the last tokens run give their logits */
    bool wants_logprobs;  /* of the token that follows each one run */
} step_row;

typedef struct {
    pli_tensor logits;   /* f32[the sum of the logit counts, vocabulary] */
    pli_tensor logprobs; /* f32[tokens of the rows that want them] */
} step_results;

/* The most tokens whose logits, or log-probabilities, one call should ask for, to bound its
 * memory. */
size_t step_max_logit_tokens(const pli_model *model);
size_t step_max_scored_tokens(const pli_model *model);

pli_status step_run(const pli_model *model, const step_row *rows, size_t row_count,
                    step_results *results);

/* The same on the threads and scratch memory of `host`. The program's tensors are those of
 * `store`, and the host's where that has none. */
pli_status step_run_hosted(const pli_model *model, pli_store *store, const pli_model *host,
                           const step_row *rows, size_t row_count, step_results *results);

void step_results_free(step_results *results);

#endif
