/* Telling a run that has diverged from one that has met a bad batch, so that it is never saved. */
#ifndef PLIANT_LM_TRAIN_DIVERGENCE_H
#define PLIANT_LM_TRAIN_DIVERGENCE_H

#include "lm/train/stepper.h"

typedef struct {
    train_stepper *stepper;
    const dataset *data; /* if these two are set, new weights are tried on a batch */
    epoch_order *order;
    int64_t outliers;     /* huge or non-finite values that the state began with */
    int64_t last_update;  /* the last step that applied an update, from 1; 0 if none has */
    int64_t last_checked; /* `last_update` when the state was last checked */
    int64_t not_finite;   /* how many steps were not finite */
    bool had_gradient;    /* at the last update */
    bool diverged;
} divergence_watch;

/* This and the checks are collective. They fail, and set `diverged`, if the run has diverged. */
pli_status divergence_begin(divergence_watch *watch, train_stepper *stepper);

void divergence_note_step(divergence_watch *watch, const pli_train_progress *step);

/* Follows divergence_note_step, and costs nothing unless the step was not finite. */
pli_status divergence_check_step(divergence_watch *watch, const pli_train_progress *step);

/* Looks at the state as it is now, which takes about as long as a batch. */
pli_status divergence_check_state(divergence_watch *watch);

/* Whether the run has tried to update the model, and never could. */
static inline bool divergence_is_stuck(const divergence_watch *watch) {
    return watch->not_finite && !watch->last_update;
}

#endif
