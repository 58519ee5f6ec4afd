/* The programs that give one result for each whole row, and the arguments of one call. */
#ifndef PLIANT_LM_MODELS_ENCODER_STEP_H
#define PLIANT_LM_MODELS_ENCODER_STEP_H

#include "lm/models/model.h"

/* The head that a model is published for. */
encoder_head encoder_usual_head(const pli_model *model);

/* Builds a head's program in an empty graph. Its symbols are `tokens` and `rows`. */
void encoder_step_build_graph(pli_graph *graph, pli_model *model, encoder_head head);

/* Compiles it, unless that has been done. */
pli_status encoder_step_prepare(pli_model *model, encoder_head head);

/* Starts as {0}. */
typedef struct {
    pli_tokens ids, types; /* `types` is empty if all are 0 */
    size_t prompt_length;
} encoder_row;

/* Each is f32[rows, ...]. `scores` is `values` after a reranker's activation. */
typedef struct {
    pli_tensor values, scores;
} encoder_results;

/* The runner has the model's store attached. No row may be empty. Free both results with
 * pli_tensor_free. */
pli_status encoder_step_run(const pli_model *model, pli_runner *runner, encoder_head head,
                            const encoder_row *rows, size_t row_count, encoder_results *results);

#endif
