/* What a resumed run takes from its checkpoint before it loads the state. */
#ifndef PLIANT_LM_TRAIN_RESUMING_H
#define PLIANT_LM_TRAIN_RESUMING_H

#include "lm/train/run_note.h"

/* Removes an adapter that came from the model's own folder, which the first release ignored. */
void resuming_drop_adapter_beside(pli_model *model);

/* Gives a model the adapter that the options ask for, with the run's own settings where they give
 * none, or else the run's adapter if the model lacks one. */
pli_status resuming_adapt(pli_model *model, const pli_train_options *options,
                          const saved_note *saved);

/* A note of version 1 lacks the length of its run. Where the caller gives none either, this refuses
 * a checkpoint that a run of one epoch cannot have written. */
pli_status resuming_check_length(const saved_note *saved, int64_t records);

#endif
