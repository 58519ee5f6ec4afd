/* What each task makes of the trunk's result. */
#ifndef PLIANT_LM_NETWORK_HEADS_H
#define PLIANT_LM_NETWORK_HEADS_H

#include "lm/network/trunk.h"

/* A language model's head takes any rows of trunk_layers. These give the logits as f32[rows,
 * vocabulary], each target's log-probability as f32[rows], and the sum of the targets'
 * cross-entropies times their `weights`, which also sets *log_probs. Those two may be NULL. Only
 * the loss bounds its memory whatever the head is. */
pli_value *head_logits(const network *net, pli_value *hidden);
pli_value *head_log_probs(const network *net, pli_value *hidden, pli_value *targets);
pli_value *head_loss(const network *net, pli_value *hidden, pli_value *targets, pli_value *weights,
                     pli_value **log_probs);

/* After network_start: a classifier's logits, f32[rows, labels]. No row may be empty. */
pli_value *head_classify(const network *net);

#endif
