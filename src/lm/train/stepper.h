/* Training steps and evaluations of a model's own weights, on lists of records. With several ranks,
 * starting, a step and an evaluation are collective. */
#ifndef PLIANT_LM_TRAIN_STEPPER_H
#define PLIANT_LM_TRAIN_STEPPER_H

#include "lm/train/batch.h"
#include "lm/train/load_balancer.h"
#include "lm/train/loss.h"

enum { AUTOMATIC_BUCKETS = 4 };

/* Starts as {0}, and must not move. */
typedef struct {
    const pli_train_options *options;
    bool ignores_file_settings; /* see train_options_dropout */
    loss_definition definitions[POLICIES];
    pli_objective *objectives[POLICIES]; /* each is compiled when it is first needed */
    pli_train_state *state;
    pli_step_cache *cache;
    load_balancer balancer;
    token_batch batch;
    int bucket_count; /* 0 for ragged batches */
    const int64_t *buckets;
    int64_t chosen_buckets[AUTOMATIC_BUCKETS];
} train_stepper;

typedef struct {
    const dataset *set;
    record_list list;
    const token_scoring *scoring; /* NULL for the task's own loss, with no log-probabilities */
} step_records;

/* Free it even after a failure. `checkpoint_path` may be NULL. */
pli_status train_stepper_init(train_stepper *stepper, pli_model *model,
                              const pli_train_options *options, const char *checkpoint_path);
void train_stepper_free(train_stepper *stepper);

/* Takes the options' buckets, or else those that best fit the batches of an epoch. */
pli_status train_stepper_use_buckets(train_stepper *stepper, const dataset *set, record_list epoch);

/* Makes one update at progress->learning_rate, and fills in the rest of `progress`. A failure
 * changes nothing.
 */
pli_status train_stepper_step(train_stepper *stepper, const step_records *records,
                              pli_train_progress *progress);

/* Fills in the log-probabilities of this rank's share of the records, as a step does too. */
pli_status train_stepper_score(train_stepper *stepper, const step_records *records,
                               loss_policy policy);

/* The loss and outcome of this rank's share of the first batch with targets, as a step would find
 * them. It changes nothing, compiles nothing new, and is not collective. */
pli_status train_stepper_try(train_stepper *stepper, const dataset *set, record_list records,
                             pli_step_result *result);

/* The mean loss and the accuracy over all targets, with no dropout. Both are NaN if should_stop cut
 * it short, and the accuracy is if the task has none. */
pli_status train_stepper_evaluate(train_stepper *stepper, const dataset *set, double *loss,
                                  double *accuracy);

static inline bool train_should_stop(const pli_train_options *options) {
    return options->should_stop && options->should_stop(options->callback_context);
}

#endif
