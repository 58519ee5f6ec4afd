/* Preparing a run from the caller's arguments, and from the checkpoint if it resumes. */
#include "lm/train/run.h"

#include "lm/data/data.h"
#include "lm/load/model_text.h"
#include "lm/models/adapter.h"
#include "lm/save/save_folder.h"
#include "lm/text/template/template.h"
#include "lm/train/resuming.h"
#include "lm/train/schedule.h"
#include "lm/train/stored_options.h"
#include "lm/train/task.h"
#include "lm/train/train_options.h"

static run_facts facts_of(const train_run *run) {
    return (run_facts){run->model,    &run->data, &run->held_out,
                       &run->options, run->rules, run->date};
}

/* Takes the options that the caller left out from the run that is being resumed. */
static pli_status restore_options(train_run *run) {
    pli_train_options *options = &run->options;
    if (!options->folder) return PLI_OK;
    TRY(run_folder_find(&run->folder, options->folder, options->resume));
    if (!options->resume) return PLI_OK;
    TRY(saved_note_read(&run->resumed, run_folder_resumed(&run->folder)));
    stored_options_restore(options, &run->resumed.options);
    run->rules = run->resumed.rules;
    run->date = run->resumed.date;
    if (run->rules != RUN_RULES_FIRST) return PLI_OK;
    resuming_drop_adapter_beside(run->model);
    if (!options->task) options->task = PLI_TRAIN_LANGUAGE_MODEL;
    return PLI_OK;
}

static pli_status adapt(train_run *run) {
    bool had_adapter = adapter_is_present(run->model);
    if (run->resumed.root)
        TRY(resuming_adapt(run->model, &run->options, &run->resumed));
    else if (run->options.adapter)
        TRY(pli_model_add_adapter(run->model, run->options.adapter));
    run->added_adapter = !had_adapter && adapter_is_present(run->model);
    return PLI_OK;
}

static pli_status read_records(const train_run *run, dataset *set, pli_data *data,
                               length_limit limit) {
    const pli_model *model = run->model;
    data_set_date(data, run->date);
    if (run->rules != RUN_RULES_FIRST)
        return dataset_read(set, model, model->tokenizer, data, limit);
    data_set_rules(data, 1);
    pli_tokenizer *tokenizer;
    TRY(model_text_first_tokenizer(model, &tokenizer));
    pli_status status = dataset_read(set, model, tokenizer, data, limit);
    pli_tokenizer_free(tokenizer);
    return status;
}

static pli_status read_data(train_run *run, pli_data *data, length_limit limit) {
    pli_train_options *options = &run->options;
    TRY(train_task_choose(options, run->model, data));
    if (options->task != PLI_TRAIN_LANGUAGE_MODEL)
        return train_task_read_texts(options, run->model, data, &run->data, &run->held_out);
    TRY(read_records(run, &run->data, data, limit));
    return options->held_out ? read_records(run, &run->held_out, options->held_out, limit) : PLI_OK;
}

static pli_status read_inputs(train_run *run, pli_data *data) {
    const pli_train_options *options = &run->options;
    length_limit limit;
    TRY(restore_options(run));
    TRY(adapt(run));
    run->model->training = true;
    bool has_length = options->steps.set || options->epochs;
    TRY(train_options_complete(&run->options, &limit, run->model));
    TRY(read_data(run, data, limit));
    run->summary.records = (int64_t)run->data.count;
    TRY(dataset_count_lengths(&run->data, &run->summary.distinct_lengths));
    if (options->resume && !has_length)
        TRY(resuming_check_length(&run->resumed, run->summary.records));
    train_options_settle_compute(&run->options, run->model, run->resumed.options.compute);
    run->steps = schedule_steps(options, run->summary.records);
    return epoch_order_init(&run->order, options, run->summary.records);
}

void run_claim_folder(const train_run *run) {
    fstat(dirfd(run->folder.listing), &run->model->run_folder);
}

static pli_status take_folder(train_run *run) {
    const pli_train_options *options = &run->options;
    if (!run_writes_files(run)) return PLI_OK;
    run_facts facts = facts_of(run);
    TRY(run_note_write(&run->note, &facts));
    TRY(run_folder_open(&run->folder, run->model, options->folder, options->resume));
    if (!options->resume) return PLI_OK;
    TRY(run_note_compare(&facts, &run->resumed));
    run_claim_folder(run);
    bool as_adapter = adapter_is_present(run->model) && !options->merge;
    pli_status status = save_check_folder(run->model, options->folder, as_adapter);
    if (status != PLI_ERROR_ARGUMENT) return status;
    return FAIL(status, "%s; move it out of the run's folder to resume", pli_last_error());
}

pli_status run_prepare(train_run *run, pli_data *data) {
    run->date = template_date(time(NULL));
    if (pli_communicator_ranks(run->options.communicator) > 1)
        TRY(pli_communicator_broadcast(run->options.communicator, 0, &run->date, sizeof run->date));
    TRY(run_agree(run, read_inputs(run, data)));
    run_facts facts = facts_of(run);
    TRY(run_note_compare_ranks(&facts));
    return run_agree(run, take_folder(run));
}
