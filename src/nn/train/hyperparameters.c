/* The hyperparameters' defaults and ranges. */
#include "base/error.h"
#include "nn/train/optimizer.h"

#include <math.h>

/* A valid value is 0 or more, and below its limit. */
static const struct {
    const char *name;
    double initial, limit;
} hyperparameters[HYPERPARAMETER_COUNT] = {
    [PLI_LEARNING_RATE] = {"learning_rate", 5e-5, INFINITY},
    [PLI_WEIGHT_DECAY] = {"weight_decay", 0, INFINITY},
    [PLI_BETA1] = {"beta1", 0.9, 1},
    [PLI_BETA2] = {"beta2", 0.999, 1},
    [PLI_EPSILON] = {"epsilon", 1e-8, INFINITY},
    [PLI_MOMENTUM] = {"momentum", 0.9, INFINITY},
    [PLI_CLIP_NORM] = {"clip_norm", 0, INFINITY},
};

const char *hyperparameter_name(pli_hyperparameter which) { return hyperparameters[which].name; }

bool hyperparameter_allows(pli_hyperparameter which, double value) {
    return value >= 0 && value < hyperparameters[which].limit;
}

void hyperparameters_reset(pli_train_state *state) {
    for (int group = 0; group < PLI_MAX_GROUPS; group++)
        for (int i = 0; i < HYPERPARAMETER_COUNT; i++)
            state->hyperparameters[group][i] = hyperparameters[i].initial;
}

static pli_status check_choice(const pli_train_state *state, int group, pli_hyperparameter which) {
    TRY(state_check(state));
    if ((unsigned)which >= HYPERPARAMETER_COUNT)
        return FAIL(PLI_ERROR_ARGUMENT, "%d is not a hyperparameter", (int)which);
    const char *name = hyperparameter_name(which);
    if (which == PLI_CLIP_NORM && group != PLI_ALL_GROUPS)
        return FAIL(PLI_ERROR_ARGUMENT, "%s is for PLI_ALL_GROUPS, not for group %d", name, group);
    if (group < PLI_ALL_GROUPS || group >= PLI_MAX_GROUPS)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: group %d is outside 0 to %d", name, group,
                    PLI_MAX_GROUPS - 1);
    const optimizer_def *optimizer = optimizer_of(state->optimizer);
    if (which != PLI_CLIP_NORM && !optimizer->reads[which])
        return FAIL(PLI_ERROR_ARGUMENT, "%s has no %s", optimizer->name, name);
    return PLI_OK;
}

pli_status pli_train_state_set(pli_train_state *state, int group, pli_hyperparameter which,
                               double value) {
    TRY(check_choice(state, group, which));
    if (!hyperparameter_allows(which, value))
        return FAIL(PLI_ERROR_ARGUMENT, "%s must be 0 or more and below %g, not %g",
                    hyperparameter_name(which), hyperparameters[which].limit, value);
    for (int i = 0; i < PLI_MAX_GROUPS; i++)
        if (group == i || group == PLI_ALL_GROUPS) state->hyperparameters[i][which] = value;
    return PLI_OK;
}

pli_status pli_train_state_get(const pli_train_state *state, int group, pli_hyperparameter which,
                               double *value) {
    TRY(check_choice(state, group, which));
    if (!value) return FAIL(PLI_ERROR_ARGUMENT, "the place for the value is NULL");
    *value = state->hyperparameters[group == PLI_ALL_GROUPS ? 0 : group][which];
    return PLI_OK;
}
