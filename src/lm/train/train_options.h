/* The caller's training options, checked and completed. */
#ifndef PLIANT_LM_TRAIN_TRAIN_OPTIONS_H
#define PLIANT_LM_TRAIN_TRAIN_OPTIONS_H

#include "lm/train/dataset.h"

/* Gives every option its value or its default, apart from `steps` and `buckets`, which depend on
 * the data, and `compute`. */
pli_status train_options_read(pli_train_options *options, length_limit *limit,
                              const pli_train_options *given, const pli_model *model);

/* Makes `compute` the run's arithmetic. If neither the options nor the model ask for one, a resumed
 * run has that of its checkpoint. `checkpoint_path` is NULL for a new run. */
pli_status train_options_settle_compute(pli_train_options *options, const pli_model *model,
                                        const char *checkpoint_path);

/* Says so if training will decode quantised weights. */
void train_options_warn_of_decoding(const pli_model *model);

/* Names each setting of the model's or its adapter's files that training leaves out. */
void train_options_warn(const pli_train_options *options, const pli_model *model);

#endif
