/* The caller's training options, checked and completed. */
#ifndef PLIANT_LM_TRAIN_TRAIN_OPTIONS_H
#define PLIANT_LM_TRAIN_TRAIN_OPTIONS_H

#include "lm/train/dataset.h"

/* Gives every option its value or its default, apart from `steps` and `buckets`, which depend on
 * the data. */
pli_status train_options_read(pli_train_options *options, length_limit *limit,
                              const pli_train_options *given, const pli_model *model);

/* Names each setting of the model's or its adapter's files that training leaves out. */
void train_options_warn(const pli_train_options *options, const pli_model *model);

#endif
