/* The head that transformers gives any decoder to classify a sequence with. */
#ifndef PLIANT_LM_NETWORK_DECODER_CLASSIFIER_H
#define PLIANT_LM_NETWORK_DECODER_CLASSIFIER_H

#include "lm/network/network.h"

/* After network_start: the logits, f32[rows, labels]. No row may be empty. */
pli_value *decoder_classify(const network *net);

#endif
