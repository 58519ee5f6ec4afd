/* What a run learns: choosing its task, reading its records, and fitting the model to it. */
#ifndef PLIANT_LM_TRAIN_TASK_H
#define PLIANT_LM_TRAIN_TASK_H

#include "lm/train/dataset.h"

/* Settles options->task, from the model and the first record unless it is given. Refuses a model
 * or an option that does not go with it. */
pli_status train_task_choose(pli_train_options *options, const pli_model *model, pli_data *data);

/* For a classifier or an embedder: reads the data and any held-out records, and gives the model
 * the head, the labels or the files that it lacks. See task_snapshot for a failure. */
pli_status train_task_read_texts(pli_train_options *options, pli_model *model, pli_data *data,
                                 dataset *set, dataset *held_out);

#endif
