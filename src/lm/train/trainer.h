/* A model in training: its options, its optimizer, its programs and its folder. pli_train takes a
 * trainer through a data set, and a pli_trainer's caller brings the records of each step.
 *
 * With several ranks, whatever can fail on one of them alone is followed by trainer_agree, so that
 * all return from the same place. */
#ifndef PLIANT_LM_TRAIN_TRAINER_H
#define PLIANT_LM_TRAIN_TRAINER_H

#include "lm/train/divergence.h"
#include "lm/train/run_folder.h"
#include "lm/train/run_note.h"

/* Starts with its model and options, and must not move. */
typedef struct {
    pli_model *model;
    pli_train_options options;
    length_limit limit;
    run_folder folder;
    saved_note resumed;
    run_rules rules;
    int64_t date;
    text_buffer note;
    train_stepper stepper;
    divergence_watch watch;
    int64_t steps;      /* taken so far, resumed ones included */
    int64_t saved_step; /* the last step that this trainer saved, or -1 */
    bool added_adapter;
} model_trainer;

/* The first failure of any rank, so never PLI_OK after this rank's own. */
static inline pli_status trainer_agree(const model_trainer *trainer, pli_status status) {
    pli_status agreed = pli_communicator_agree(trainer->options.communicator, status);
    return agreed != PLI_OK ? agreed : status;
}

/* The first half of starting: completes the options, from the checkpoint if it resumes, and adds
 * the adapter. Free the trainer even after a failure. Follow it with trainer_agree. */
pli_status trainer_configure(model_trainer *trainer);

/* A language model's records, by the trainer's rules. */
pli_status trainer_read(const model_trainer *trainer, dataset *set, pli_data *data);

/* The second half, which is collective: locks the folder, and makes or loads the optimizer's state.
 * Whatever can be refused is refused before the weights or any file are changed. Both data sets are
 * NULL if the caller brings the records of each step. */
pli_status trainer_start(model_trainer *trainer, const dataset *data, const dataset *held_out);

/* Collective: one update at progress->learning_rate, as train_stepper_step. */
pli_status trainer_step(model_trainer *trainer, const step_records *records,
                        pli_train_progress *progress);

/* Collective: makes `path`, which must outlive the trainer, the folder that it saves in. */
pli_status trainer_move(model_trainer *trainer, const char *path);

/* Collective: writes the checkpoint and, unless the run merges, the model. It refuses a state that
 * has diverged, even if there is no folder. */
pli_status trainer_save(model_trainer *trainer);

/* Writes the model alone, if this is the rank that writes. */
pli_status trainer_save_model(const model_trainer *trainer);

/* Collective: gives the model the end tokens that these records teach it. */
pli_status trainer_add_end_tokens(const model_trainer *trainer, const dataset *set);

void trainer_free(model_trainer *trainer);

#endif
