/* The state of one call to pli_train.
 *
 * With several ranks, whatever can fail on one of them alone is followed by run_agree, so that all
 * return from the same place. */
#ifndef PLIANT_LM_TRAIN_RUN_H
#define PLIANT_LM_TRAIN_RUN_H

#include "lm/train/divergence.h"
#include "lm/train/run_folder.h"
#include "lm/train/run_note.h"

typedef struct {
    pli_model *model;
    pli_train_options options;
    dataset data, held_out;
    epoch_order order;
    int64_t steps; /* of the whole run */
    run_folder folder;
    saved_note resumed;
    run_rules rules;
    int64_t date;
    text_buffer note;
    train_stepper stepper;
    divergence_watch watch;
    int64_t first_step; /* where this call began, from 0 */
    int64_t saved_step; /* the last step that this call saved, or -1 */
    bool added_adapter, save_failed;
    pli_train_summary summary;
} train_run;

static inline pli_status run_agree(const train_run *run, pli_status status) {
    return pli_communicator_agree(run->options.communicator, status);
}

static inline bool run_writes_files(const train_run *run) {
    return run->options.folder && pli_communicator_rank(run->options.communicator) == 0;
}

/* Collective: completes the options, adds the adapter, reads the data and locks the folder.
 * Whatever can be refused is refused here, before the weights or any file are changed. */
pli_status run_prepare(train_run *run, pli_data *data);

/* Lets the model replace the result in the run's folder, until pli_train returns. */
void run_claim_folder(const train_run *run);

#endif
