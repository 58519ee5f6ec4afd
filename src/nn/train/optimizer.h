/* Update rules, as graphs. */
#ifndef PLIANT_NN_TRAIN_OPTIMIZER_H
#define PLIANT_NN_TRAIN_OPTIMIZER_H

#include "nn/train/train_state.h"

/* One tensor's update. */
typedef struct {
    pli_value *applies;                /* a bool scalar: if false, nothing changes */
    pli_value *number;                 /* an f64 scalar: 1 for the first update */
    pli_value *const *hyperparameters; /* the group's, as f64 scalars */
    pli_value *weight, *moments[MAX_MOMENTS];
    pli_value *gradient_sum;
    pli_value *scale; /* an f64 scalar that turns the sum into the clipped gradient of the mean */
} tensor_update;

typedef struct {
    const char *name;
    int moments;
    bool reads[HYPERPARAMETER_COUNT];
    /* Assigns the moments, and returns the updated weight for the caller to assign. */
    pli_value *(*apply)(const tensor_update *update);
} optimizer_def;

/* NULL if there is no such optimizer. */
const optimizer_def *optimizer_of(pli_optimizer optimizer);

/* A conditional assignment, in the form that the compiler skips if the scalar condition is
 * false. */
static inline pli_value *assign_if(pli_value *condition, pli_value *state, pli_value *next) {
    return pli_assign(state, pli_where(condition, next, state));
}

#endif
