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

/* The rates of config.json and of the adapter. The option `dropout` replaces the first, and if it
 * is 0 the second too.
 *
 * Runs with a note of version 1 or 2 had no dropout but that option's, and froze no factor of an
 * adapter. To resume one as it was, set `ignores_file_settings` in its train_stepper before
 * train_stepper_init, which passes it on here. */
dropout_rates train_options_dropout(const pli_train_options *options, const pli_model *model,
                                    bool ignores_file_settings);

#endif
