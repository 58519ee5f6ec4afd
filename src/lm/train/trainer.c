/* Starting a trainer from the caller's options or from a checkpoint, its steps, and saving it. */
#include "lm/train/trainer.h"

#include "lm/data/data.h"
#include "lm/load/end_tokens.h"
#include "lm/load/model_text.h"
#include "lm/models/adapter.h"
#include "lm/save/save_folder.h"
#include "lm/text/template/template.h"
#include "lm/train/resuming.h"
#include "lm/train/stored_options.h"
#include "lm/train/train_options.h"

#include <inttypes.h>

/* ---- Starting ---- */

/* Takes the options that the caller left out from the run that is being resumed. */
static pli_status restore_options(model_trainer *trainer) {
    pli_train_options *options = &trainer->options;
    if (!options->folder) return PLI_OK;
    TRY(run_folder_find(&trainer->folder, options->folder, options->resume));
    if (!options->resume) return PLI_OK;
    TRY(saved_note_read(&trainer->resumed, run_folder_resumed(&trainer->folder)));
    stored_options_restore(options, &trainer->resumed.options);
    if (options->model_dropout) options->dropout.set = false;
    trainer->rules = trainer->resumed.rules;
    trainer->date = trainer->resumed.date;
    if (trainer->rules != RUN_RULES_FIRST) return PLI_OK;
    resuming_drop_adapter_beside(trainer->model);
    if (!options->task) options->task = PLI_TRAIN_LANGUAGE_MODEL;
    return PLI_OK;
}

static pli_status adapt(model_trainer *trainer) {
    bool had_adapter = adapter_is_present(trainer->model);
    if (trainer->resumed.root)
        TRY(resuming_adapt(trainer->model, &trainer->options, &trainer->resumed));
    else if (trainer->options.adapter)
        TRY(pli_model_add_adapter(trainer->model, trainer->options.adapter));
    trainer->added_adapter = !had_adapter && adapter_is_present(trainer->model);
    return PLI_OK;
}

pli_status trainer_configure(model_trainer *trainer) {
    pli_communicator *ranks = trainer->options.communicator;
    trainer->rules = RUN_RULES_LATEST;
    trainer->saved_step = -1;
    trainer->date = template_date(time(NULL));
    if (pli_communicator_ranks(ranks) > 1)
        TRY(pli_communicator_broadcast(ranks, 0, &trainer->date, sizeof trainer->date));
    if (trainer->options.dropout.set && trainer->options.model_dropout)
        return FAIL(PLI_ERROR_ARGUMENT, "set dropout or model_dropout, not both");
    TRY(restore_options(trainer));
    TRY(adapt(trainer));
    return train_options_complete(&trainer->options, &trainer->limit, trainer->model);
}

pli_status trainer_read(const model_trainer *trainer, dataset *set, pli_data *data) {
    const pli_model *model = trainer->model;
    data_set_date(data, trainer->date);
    if (trainer->rules != RUN_RULES_FIRST)
        return dataset_read(set, model, model->tokenizer, data, trainer->limit);
    data_set_rules(data, 1);
    pli_tokenizer *tokenizer;
    TRY(model_text_first_tokenizer(model, &tokenizer));
    pli_status status = dataset_read(set, model, tokenizer, data, trainer->limit);
    pli_tokenizer_free(tokenizer);
    return status;
}

static bool writes_files(const model_trainer *trainer) {
    return pli_communicator_rank(trainer->options.communicator) == 0;
}

/* Lets the model replace the result in the trainer's folder, until the trainer is freed. */
static void claim_folder(const model_trainer *trainer) {
    fstat(dirfd(trainer->folder.listing), &trainer->model->run_folder);
}

static pli_status take_folder(model_trainer *trainer, const run_facts *facts) {
    const pli_train_options *options = &trainer->options;
    if (!writes_files(trainer)) return PLI_OK;
    TRY(run_note_write(&trainer->note, facts));
    if (!options->folder) return PLI_OK;
    TRY(run_folder_open(&trainer->folder, trainer->model, options->folder, options->resume));
    if (!options->resume) return PLI_OK;
    TRY(run_note_compare(facts, &trainer->resumed));
    claim_folder(trainer);
    bool as_adapter = adapter_is_present(trainer->model) && !options->merge;
    pli_status status = save_check_folder(trainer->model, options->folder, as_adapter);
    if (status != PLI_ERROR_ARGUMENT) return status;
    return FAIL(status, "%s; move it out of the run's folder to resume", pli_last_error());
}

pli_status trainer_start(model_trainer *trainer, const dataset *data, const dataset *held_out) {
    pli_model *model = trainer->model;
    pli_train_options *options = &trainer->options;
    train_options_settle_compute(options, model, trainer->resumed.options.compute);
    run_facts facts = {model, data, held_out, options, trainer->rules, trainer->date};
    TRY(run_note_compare_ranks(&facts));
    TRY(trainer_agree(trainer, take_folder(trainer, &facts)));

    train_options_warn_of_decoding(model);
    trainer->stepper.ignores_file_settings = trainer->rules == RUN_RULES_FIRST;
    TRY(train_stepper_init(&trainer->stepper, model, options, trainer->resumed.path));
    /* Such a run never read an adapter's tokenizer, so its result must not be saved with that. */
    if (trainer->rules == RUN_RULES_FIRST) TRY(trainer_agree(trainer, model_text_revert(model)));
    pli_train_state_info state = {.size = sizeof state};
    TRY(pli_train_state_get_info(trainer->stepper.state, &state));
    trainer->steps = state.steps;
    return divergence_begin(&trainer->watch, &trainer->stepper);
}

pli_status trainer_add_end_tokens(const model_trainer *trainer, const dataset *set) {
    return trainer_agree(trainer,
                         end_tokens_add(trainer->model, set->end_tokens, set->end_token_count));
}

void trainer_free(model_trainer *trainer) {
    if (trainer->folder.listing) trainer->model->run_folder = (struct stat){0};
    train_stepper_free(&trainer->stepper);
    saved_note_free(&trainer->resumed);
    run_folder_close(&trainer->folder);
    text_free(&trainer->note);
}

/* ---- Steps ---- */

pli_status trainer_step(model_trainer *trainer, const step_records *records,
                        pli_train_progress *progress) {
    TRY(train_stepper_step(&trainer->stepper, records, progress));
    progress->step = ++trainer->steps;
    divergence_note_step(&trainer->watch, progress);
    if (progress->outcome == PLI_STEP_NOT_FINITE)
        pli_report(PLI_LOG_WARNING,
                   "step %" PRId64 " made no update: its loss or gradient is not finite",
                   progress->step);
    if (progress->outcome != PLI_STEP_APPLIED) return PLI_OK;
    trainer->model->weights_version++;
    /* A save since the last update no longer holds the weights that a later adapter goes on. */
    if (!adapter_is_present(trainer->model)) model_note_change(trainer->model);
    return PLI_OK;
}

/* ---- Saving ---- */

pli_status trainer_move(model_trainer *trainer, const char *path) {
    run_folder next = {0};
    pli_status status = run_folder_find(&next, path, false);
    if (status == PLI_OK && writes_files(trainer))
        status = run_folder_open(&next, trainer->model, path, false);
    status = trainer_agree(trainer, status);
    run_folder_close(status == PLI_OK ? &trainer->folder : &next);
    TRY(status);
    trainer->folder = next;
    trainer->options.folder = path;
    trainer->options.resume = false;
    trainer->saved_step = -1;
    return PLI_OK;
}

pli_status trainer_save_model(const model_trainer *trainer) {
    if (!trainer->options.folder || !writes_files(trainer)) return PLI_OK;
    /* Another trainer of this model may have claimed its own folder since. */
    if (trainer->options.resume) claim_folder(trainer);
    TRY(pli_model_save(trainer->model, trainer->options.folder));
    claim_folder(trainer);
    return PLI_OK;
}

/* The checkpoint goes first and needs no other file, so a kill between the files loses nothing. */
pli_status trainer_save(model_trainer *trainer) {
    TRY(divergence_check_state(&trainer->watch));
    if (!trainer->options.folder || trainer->saved_step == trainer->steps) return PLI_OK;
    TRY(trainer_agree(trainer,
                      writes_files(trainer) ? run_folder_prepare_save(&trainer->folder) : PLI_OK));
    TRY(pli_train_state_save(trainer->stepper.state, trainer->folder.checkpoint_path,
                             trainer->note.bytes, trainer->note.length));
    trainer->saved_step = trainer->steps;
    return trainer->options.merge ? PLI_OK : trainer_agree(trainer, trainer_save_model(trainer));
}
