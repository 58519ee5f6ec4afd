/* The loss of each task. */
#ifndef PLIANT_LM_TRAIN_LOSS_H
#define PLIANT_LM_TRAIN_LOSS_H

#include "lm/models/model.h"
#include "pliant_nn.h"

typedef enum {
    POLICY_CURRENT,    /* with dropout in training, and none in an evaluation */
    POLICY_AS_TRAINED, /* an evaluation has the dropout that the next step will have */
    POLICY_REFERENCE,  /* with the adapter off */
    POLICIES
} loss_policy;

typedef struct {
    pli_model *model;
    const pli_train_options *options;
    dropout_rates dropout;
    loss_policy policy;
} loss_definition;

bool loss_has_dropout(const loss_definition *loss);

/* Whether records that begin alike can run those tokens once. */
bool loss_shares_prefixes(const loss_definition *loss);

/* A pli_loss_function over a token_batch, whose context is a loss_definition. Where the task has
 * an accuracy, an evaluation's one statistic is the f32 count of the targets that it gets right.
 * A scored batch has two: the log-probabilities of its targets with a weight, and of the rest. */
pli_value *task_loss(pli_step *step, void *context);

#endif
