/* Checking a run for divergence. A step reports the loss from before its update, which says nothing
 * of the new weights. So they are tried on a batch of the latest update, which gave finite numbers
 * before. */
#include "lm/train/divergence.h"

#include <inttypes.h>

/* No working model has a weight beyond f16's range, or a loss that adding 1 leaves the same. */
#define LARGEST_WEIGHT 65504
#define LARGEST_LOSS 0x1p24

enum { MOST_FIRST_STEPS_SKIPPED = 16 };

static pli_status count_outliers(const divergence_watch *watch, int64_t *count) {
    const train_stepper *stepper = watch->stepper;
    return pli_communicator_agree(
        stepper->options->communicator,
        pli_train_state_count_outliers(stepper->state, LARGEST_WEIGHT, count));
}

pli_status divergence_begin(divergence_watch *watch, train_stepper *stepper) {
    *watch = (divergence_watch){.stepper = stepper};
    return count_outliers(watch, &watch->outliers);
}

/* A trial that cannot run, say for lack of memory, is no reason to lose the run. */
static bool fails_its_trial(divergence_watch *watch) {
    if (!watch->data) return false;
    pli_step_result result = {.size = sizeof result};
    record_list records = epoch_order_of_step(watch->order, watch->last_update - 1);
    if (train_stepper_try(watch->stepper, watch->data, records, &result) != PLI_OK) return false;
    /* A norm whose sum of squares overflows gives zeros, and so a finite loss with no gradient. */
    bool is_dead = watch->had_gradient && result.gradient_norm == 0 && result.loss > 1;
    return result.outcome == PLI_STEP_NOT_FINITE || result.loss > LARGEST_LOSS || is_dead;
}

pli_status divergence_check_state(divergence_watch *watch) {
    if (divergence_is_stuck(watch)) {
        watch->diverged = true;
        return FAIL(PLI_ERROR_ARGUMENT,
                    "training made no update: no step had a finite loss and gradient");
    }
    if (watch->last_checked == watch->last_update) return PLI_OK;
    enum { OUTLIERS, TRIAL, FAULTS };
    int64_t outliers = 0;
    TRY(count_outliers(watch, &outliers));
    double faults[FAULTS] = {outliers > watch->outliers, fails_its_trial(watch)};
    TRY(pli_communicator_sum(watch->stepper->options->communicator, FAULTS, faults));
    watch->diverged = faults[OUTLIERS] > 0 || faults[TRIAL] > 0;
    if (watch->diverged)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "training diverged: after step %" PRId64
                    " %s; lower the learning rate, or clip the gradients",
                    watch->last_update,
                    faults[OUTLIERS] > 0 ? "some weights or moments are huge or not finite"
                                         : "the model's values overflow");
    watch->last_checked = watch->last_update;
    return PLI_OK;
}

void divergence_note_step(divergence_watch *watch, const pli_train_progress *step) {
    if (step->outcome != PLI_STEP_APPLIED) return;
    watch->last_update = step->step;
    watch->had_gradient = step->gradient_norm > 0;
}

pli_status divergence_check_step(divergence_watch *watch, const pli_train_progress *step) {
    if (step->outcome != PLI_STEP_NOT_FINITE) return PLI_OK;
    watch->not_finite++;
    if (!watch->last_update && watch->not_finite < MOST_FIRST_STEPS_SKIPPED) return PLI_OK;
    return divergence_check_state(watch);
}
