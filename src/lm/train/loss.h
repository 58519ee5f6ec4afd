/* The loss of predicting each next token. */
#ifndef PLIANT_LM_TRAIN_LOSS_H
#define PLIANT_LM_TRAIN_LOSS_H

#include "lm/models/weight_table.h"
#include "pliant_nn.h"

typedef struct {
    weight_table *weights;
    pli_compute arithmetic;
    pli_dtype kv_dtype;
    dropout_rates dropout;
    bool recompute;
} next_token_model;

/* A pli_loss_function over a token_batch, whose context is a next_token_model. */
pli_value *next_token_loss(pli_step *step, void *context);

#endif
