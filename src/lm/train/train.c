/* The training loop: it takes steps, evaluates, saves, and keeps what it can after a failure. */
#include "base/clock.h"
#include "base/options.h"
#include "lm/load/end_tokens.h"
#include "lm/load/model_text.h"
#include "lm/load/new_task.h"
#include "lm/models/adapter.h"
#include "lm/models/arithmetic.h"
#include "lm/train/run.h"
#include "lm/train/schedule.h"
#include "lm/train/train_options.h"

#include <inttypes.h>
#include <math.h>

static pli_status start(train_run *run) {
    const pli_train_options *options = &run->options;
    train_options_warn_of_decoding(run->model);
    run->stepper.ignores_file_settings = run->rules == RUN_RULES_FIRST;
    TRY(train_stepper_init(&run->stepper, run->model, options, run->resumed.path));
    /* Such a run never read an adapter's tokenizer, so its result must not be saved with that. */
    if (run->rules == RUN_RULES_FIRST) TRY(run_agree(run, model_text_revert(run->model)));
    TRY(run_agree(run,
                  end_tokens_add(run->model, run->data.end_tokens, run->data.end_token_count)));
    TRY(divergence_begin(&run->watch, &run->stepper, &run->data, &run->order));
    run->summary.isa = arithmetic_isa(run->model);
    run->summary.compute = arithmetic_of_layers(run->model, options->compute);
    pli_train_state_info state = {.size = sizeof state};
    TRY(pli_train_state_get_info(run->stepper.state, &state));
    run->summary.steps = run->first_step = state.steps;
    if (options->resume && state.steps >= run->steps)
        pli_report(PLI_LOG_WARNING, "%s is at step %" PRId64 " of %" PRId64 ", so none is left",
                   run->resumed.path, state.steps, run->steps);
    if (options->batching == PLI_BATCHING_RAGGED) return PLI_OK;
    return run_agree(run, train_stepper_use_buckets(&run->stepper, &run->data,
                                                    epoch_order_of_epoch(&run->order, 0)));
}

static pli_status report_evaluation(const pli_train_options *options,
                                    const pli_train_summary *summary) {
    bool tells_accuracy = options->on_accuracy && !isnan(summary->eval_accuracy);
    if (!(options->on_evaluation || tells_accuracy) || train_should_stop(options)) return PLI_OK;
    void *context = options->callback_context;
    if (options->on_evaluation)
        TRY(options->on_evaluation(context, summary->steps, summary->eval_loss));
    return tells_accuracy ? options->on_accuracy(context, summary->steps, summary->eval_accuracy)
                          : PLI_OK;
}

static pli_status evaluate(train_run *run) {
    const pli_train_options *options = &run->options;
    if (!options->held_out) return PLI_OK;
    TRY(train_stepper_evaluate(&run->stepper, &run->held_out, &run->summary.eval_loss,
                               &run->summary.eval_accuracy));
    return run_agree(run, report_evaluation(options, &run->summary));
}

static pli_status save_model(const train_run *run) {
    if (!run_writes_files(run)) return PLI_OK;
    TRY(pli_model_save(run->model, run->options.folder));
    run_claim_folder(run);
    return PLI_OK;
}

/* The checkpoint goes first and needs no other file, so a kill between the files loses nothing. */
static pli_status write_files(train_run *run) {
    if (!run->options.folder || run->saved_step == run->summary.steps) return PLI_OK;
    TRY(run_agree(run, run_writes_files(run) ? run_folder_prepare_save(&run->folder) : PLI_OK));
    TRY(pli_train_state_save(run->stepper.state, run->folder.checkpoint_path, run->note.bytes,
                             run->note.length));
    run->saved_step = run->summary.steps;
    return run->options.merge ? PLI_OK : run_agree(run, save_model(run));
}

static pli_status save(train_run *run) {
    pli_status status = divergence_check_state(&run->watch);
    if (status == PLI_OK) status = write_files(run);
    run->save_failed = status != PLI_OK;
    return status;
}

static pli_status report_step(train_run *run, const pli_train_progress *progress) {
    pli_train_summary *summary = &run->summary;
    summary->steps = progress->step;
    summary->tokens += progress->tokens;
    summary->record_tokens += progress->record_tokens;
    summary->seconds += progress->seconds;
    summary->skipped_steps += progress->outcome != PLI_STEP_APPLIED;
    summary->eval_loss = summary->eval_accuracy = NAN;
    if (progress->outcome == PLI_STEP_NOT_FINITE)
        pli_report(PLI_LOG_WARNING,
                   "step %" PRId64 " made no update: its loss or gradient is not finite",
                   progress->step);
    const pli_train_options *options = &run->options;
    return options->on_step ? options->on_step(options->callback_context, progress) : PLI_OK;
}

/* Whether any rank wants to stop. */
static pli_status ask_to_stop(const train_run *run, bool *stops) {
    double wishes = train_should_stop(&run->options);
    TRY(pli_communicator_sum(run->options.communicator, 1, &wishes));
    *stops = wishes > 0;
    return PLI_OK;
}

/* A run that is killed, as mpirun kills its ranks after Ctrl-C, loses only the time since a save.
 * Ranks' clocks differ, so the save is due once any of them says so. */
static pli_status is_save_due(const train_run *run, double since, bool *due) {
    enum { DEFAULT_SAVE_SECONDS = 900 };
    const pli_train_options *options = &run->options;
    *due = options->save_every && run->summary.steps % options->save_every == 0;
    if (options->save_every || !options->folder) return PLI_OK;
    double votes = clock_seconds() - since >=
                   (options->save_seconds ? options->save_seconds : DEFAULT_SAVE_SECONDS);
    TRY(pli_communicator_sum(options->communicator, 1, &votes));
    *due = votes > 0;
    return PLI_OK;
}

static pli_status take_steps(train_run *run) {
    int64_t last = run->steps;
    double last_save = clock_seconds();
    bool stops = false;
    for (int64_t done = run->summary.steps; done < last; done++) {
        TRY(ask_to_stop(run, &stops));
        if (stops) break;
        pli_train_progress progress = {.step = done + 1,
                                       .steps = last,
                                       .learning_rate = schedule_rate(&run->options, done, last)};
        pli_status status = train_stepper_step(&run->stepper, &run->data,
                                               epoch_order_of_step(&run->order, done), &progress);
        if (status != PLI_OK) {
            /* The Ctrl-C that asks to stop also ends a C compiler that is at work on a new bucket.
             */
            TRY(ask_to_stop(run, &stops));
            return stops ? PLI_OK : status;
        }
        TRY(run_agree(run, report_step(run, &progress)));
        TRY(divergence_check_step(&run->watch, &progress));
        bool due;
        TRY(is_save_due(run, last_save, &due));
        if (!due || progress.step == last) continue;
        if (!divergence_is_stuck(&run->watch)) TRY(save(run));
        TRY(evaluate(run));
        last_save = clock_seconds();
    }
    return PLI_OK;
}

static pli_status measure(train_run *run) {
    pli_train_state_info state = {.size = sizeof state};
    pli_step_cache_info cache = {.size = sizeof cache};
    TRY(pli_train_state_get_info(run->stepper.state, &state));
    TRY(pli_step_cache_get_info(run->stepper.cache, &cache));
    run->summary.stopped = run->summary.steps < run->steps;
    run->summary.padding_share = cache.padding_share;
    run->summary.trained_parameters = state.trained_elements;
    run->summary.state_bytes = state.bytes;
    run->summary.optimizer_bytes = state.optimizer_bytes;
    run->summary.ranks = pli_communicator_ranks(run->options.communicator);
    run->summary.scratch_bytes = cache.scratch_bytes;
    return PLI_OK;
}

static pli_status train(train_run *run) {
    TRY(evaluate(run));
    run->summary.initial_eval_loss = run->summary.eval_loss;
    run->summary.initial_eval_accuracy = run->summary.eval_accuracy;
    TRY(take_steps(run));
    TRY(save(run));
    if (isnan(run->summary.eval_loss)) TRY(evaluate(run));
    return measure(run);
}

/* The optimizer's state is freed first, since the merged weights need room. */
static pli_status merge(train_run *run) {
    if (!run->options.merge) return PLI_OK;
    run->model->training = false;
    train_stepper_free(&run->stepper);
    pli_status status = pli_model_merge_adapter(run->model);
    return run_agree(run, status == PLI_OK ? save_model(run) : status);
}

/* A failed step changes nothing, unless a device or a transport broke in the middle of it. */
static bool is_worth_saving(const train_run *run, pli_status failure) {
    return run->options.folder && run->summary.steps > run->first_step && !run->save_failed &&
           !run->watch.diverged &&
           run_agree(run, failure == PLI_ERROR_DEVICE ? failure : PLI_OK) == PLI_OK;
}

/* Saves what can be saved after a failure, and adds to its message what the folder holds. */
static pli_status save_after_failure(train_run *run, pli_status status) {
    held_error failure;
    held_error_keep(&failure, status);
    if (is_worth_saving(run, status) && (save(run) != PLI_OK || merge(run) != PLI_OK))
        return FAIL(status, "%s; and in saving: %s", failure.message, pli_last_error());
    bool holds_earlier = run->options.resume && run->summary.steps > run->first_step;
    int64_t saved = run->saved_step < 0 && holds_earlier ? run->first_step : run->saved_step;
    if (saved < 0) return held_error_raise(&failure);
    return FAIL(status, "%s; %s holds step %" PRId64 ", from which the run can resume",
                failure.message, run->options.folder, saved);
}

static pli_status execute(train_run *run, pli_data *data) {
    task_snapshot before = task_snapshot_take(run->model);
    pli_status status = run_prepare(run, data);
    if (status == PLI_OK) status = start(run);
    if (status != PLI_OK) {
        if (run->added_adapter) adapter_keep_or_remove(run->model, status);
        task_snapshot_restore(run->model, &before);
        return status;
    }
    status = train(run);
    return status == PLI_OK ? merge(run) : save_after_failure(run, status);
}

static pli_status check_call(const train_run *run, const pli_data *data,
                             pli_train_summary *summary) {
    TRY(model_check_idle(run->model, "pli_train"));
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "pli_train: the data is NULL");
    if (!summary) return PLI_OK;
    return options_write(summary, &run->summary, sizeof run->summary, "pli_train_summary");
}

pli_status pli_train(pli_model *model, pli_data *data, const pli_train_options *options,
                     pli_train_summary *summary) {
    train_run run = {.model = model,
                     .rules = RUN_RULES_LATEST,
                     .saved_step = -1,
                     .summary = {.initial_eval_loss = NAN,
                                 .eval_loss = NAN,
                                 .initial_eval_accuracy = NAN,
                                 .eval_accuracy = NAN}};
    TRY(options_read(&run.options, sizeof run.options, options, "pli_train_options"));
    TRY(run_agree(&run, check_call(&run, data, summary)));

    pli_status status = execute(&run, data);
    model->training = false;
    model->run_folder = (struct stat){0};
    train_stepper_free(&run.stepper);
    saved_note_free(&run.resumed);
    run_folder_close(&run.folder);
    text_free(&run.note);
    epoch_order_free(&run.order);
    dataset_free(&run.held_out);
    dataset_free(&run.data);

    if (summary) TRY(options_write(summary, &run.summary, sizeof run.summary, "pli_train_summary"));
    return status;
}
