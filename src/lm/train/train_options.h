/* The caller's training options, checked and completed. */
#ifndef PLIANT_LM_TRAIN_TRAIN_OPTIONS_H
#define PLIANT_LM_TRAIN_TRAIN_OPTIONS_H

#include "lm/train/dataset.h"

/* Gives every option its value or its default, apart from `steps` and `buckets`, which depend on
 * the data, and `compute`. */
pli_status train_options_complete(pli_train_options *options, length_limit *limit,
                                  const pli_model *model);

/* Makes `compute` the run's arithmetic. If neither the options nor the model ask for one, a resumed
 * run has its `own`, which is PLI_COMPUTE_AUTO for a new run. */
void train_options_settle_compute(pli_train_options *options, const pli_model *model,
                                  pli_compute own);

/* Says so if training will decode quantised weights. */
void train_options_warn_of_decoding(const pli_model *model);

/* The rates of config.json and of the adapter. The option `dropout` replaces config.json's rates,
 * and if it is 0 the adapter's too. `ignores_file_settings` is for runs under RUN_RULES_FIRST,
 * which have only the option's rate. */
dropout_rates train_options_dropout(const pli_train_options *options, const pli_model *model,
                                    bool ignores_file_settings);

#endif
