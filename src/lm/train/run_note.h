/* What a checkpoint records of its run, so that resuming can tell whether it is the same one. */
#ifndef PLIANT_LM_TRAIN_RUN_NOTE_H
#define PLIANT_LM_TRAIN_RUN_NOTE_H

#include "lm/train/dataset.h"

/* Appends the note, which is JSON. */
pli_status run_note_write(text_buffer *note, const pli_model *model, const dataset *set,
                          const pli_train_options *options);

/* Refuses a checkpoint of another model, of other data, or of another order of the data. Warns of
 * other hyperparameters. */
pli_status run_note_compare(const text_buffer *note, const char *checkpoint_path);

/* The arithmetic of the run that wrote a checkpoint. */
pli_status run_note_arithmetic(const char *checkpoint_path, pli_compute *arithmetic);

/* Collective: refuses ranks that differ in any of that, or in any other option that they must
 * share. `held_out` may be empty. */
pli_status run_note_compare_ranks(const pli_model *model, const dataset *set,
                                  const dataset *held_out, const pli_train_options *options);

#endif
