/* The loss of each task. */
#ifndef PLIANT_LM_TRAIN_LOSS_H
#define PLIANT_LM_TRAIN_LOSS_H

#include "lm/models/model.h"
#include "pliant_nn.h"

typedef struct {
    pli_model *model;
    const pli_train_options *options;
    dropout_rates dropout;
} loss_definition;

/* A pli_loss_function over a token_batch, whose context is a loss_definition. Where the task has
 * an accuracy, an evaluation's one statistic is the f32 count of the targets that it gets right. */
pli_value *task_loss(pli_step *step, void *context);

#endif
