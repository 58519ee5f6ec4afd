/* pli_train: it takes a trainer through a data set, evaluates, saves, and keeps what it can after a
 * failure. */
#include "base/clock.h"
#include "base/options.h"
#include "lm/load/new_task.h"
#include "lm/models/adapter.h"
#include "lm/models/arithmetic.h"
#include "lm/train/resuming.h"
#include "lm/train/schedule.h"
#include "lm/train/task.h"
#include "lm/train/trainer.h"

#include <inttypes.h>
#include <math.h>

typedef struct {
    model_trainer trainer;
    dataset data, held_out;
    epoch_order order;
    int64_t first_step, last_step; /* where this call began, from 0, and where the run ends */
    bool save_failed;
    pli_train_summary summary;
} train_run;

static pli_status read_data(train_run *run, pli_data *data) {
    model_trainer *trainer = &run->trainer;
    pli_train_options *options = &trainer->options;
    TRY(train_task_choose(options, trainer->model, data));
    if (options->task != PLI_TRAIN_LANGUAGE_MODEL)
        return train_task_read_texts(options, trainer->model, data, &run->data, &run->held_out);
    TRY(trainer_read(trainer, &run->data, data));
    return options->held_out ? trainer_read(trainer, &run->held_out, options->held_out) : PLI_OK;
}

static pli_status read_inputs(train_run *run, pli_data *data) {
    const pli_train_options *options = &run->trainer.options;
    bool has_length = options->steps.set || options->epochs;
    TRY(trainer_configure(&run->trainer));
    run->trainer.model->training = true;
    TRY(read_data(run, data));
    run->summary.records = (int64_t)run->data.count;
    TRY(dataset_count_lengths(&run->data, &run->summary.distinct_lengths));
    if (options->resume && !has_length)
        TRY(resuming_check_length(&run->trainer.resumed, run->summary.records));
    run->last_step = schedule_steps(options, run->summary.records);
    return epoch_order_init(&run->order, options, run->summary.records);
}

static pli_status start(train_run *run, pli_data *data) {
    model_trainer *trainer = &run->trainer;
    const pli_train_options *options = &trainer->options;
    TRY(trainer_agree(trainer, read_inputs(run, data)));
    TRY(trainer_start(trainer, &run->data, &run->held_out));
    TRY(trainer_add_end_tokens(trainer, &run->data));
    trainer->watch.data = &run->data;
    trainer->watch.order = &run->order;
    run->summary.isa = arithmetic_isa(trainer->model);
    run->summary.compute = arithmetic_of_layers(trainer->model, options->compute);
    run->summary.steps = run->first_step = trainer->steps;
    if (options->resume && trainer->steps >= run->last_step)
        pli_report(PLI_LOG_WARNING, "%s is at step %" PRId64 " of %" PRId64 ", so none is left",
                   trainer->resumed.path, trainer->steps, run->last_step);
    if (options->batching == PLI_BATCHING_RAGGED) return PLI_OK;
    return trainer_agree(trainer, train_stepper_use_buckets(&trainer->stepper, &run->data,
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
    const pli_train_options *options = &run->trainer.options;
    if (!options->held_out) return PLI_OK;
    TRY(train_stepper_evaluate(&run->trainer.stepper, &run->held_out, &run->summary.eval_loss,
                               &run->summary.eval_accuracy));
    return trainer_agree(&run->trainer, report_evaluation(options, &run->summary));
}

static pli_status save(train_run *run) {
    pli_status status = trainer_save(&run->trainer);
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
    const pli_train_options *options = &run->trainer.options;
    return options->on_step ? options->on_step(options->callback_context, progress) : PLI_OK;
}

/* Whether any rank wants to stop. */
static pli_status ask_to_stop(const train_run *run, bool *stops) {
    double wishes = train_should_stop(&run->trainer.options);
    TRY(pli_communicator_sum(run->trainer.options.communicator, 1, &wishes));
    *stops = wishes > 0;
    return PLI_OK;
}

/* A run that is killed, as mpirun kills its ranks after Ctrl-C, loses only the time since a save.
 * Ranks' clocks differ, so the save is due once any of them says so. */
static pli_status is_save_due(const train_run *run, double since, bool *due) {
    enum { DEFAULT_SAVE_SECONDS = 900 };
    const pli_train_options *options = &run->trainer.options;
    *due = options->save_every && run->summary.steps % options->save_every == 0;
    if (options->save_every || !options->folder) return PLI_OK;
    double votes = clock_seconds() - since >=
                   (options->save_seconds ? options->save_seconds : DEFAULT_SAVE_SECONDS);
    TRY(pli_communicator_sum(options->communicator, 1, &votes));
    *due = votes > 0;
    return PLI_OK;
}

static pli_status take_steps(train_run *run) {
    int64_t last = run->last_step;
    double last_save = clock_seconds();
    bool stops = false;
    for (int64_t done = run->summary.steps; done < last; done++) {
        TRY(ask_to_stop(run, &stops));
        if (stops) break;
        pli_train_progress progress = {
            .steps = last, .learning_rate = schedule_rate(&run->trainer.options, done, last)};
        step_records records = {&run->data, epoch_order_of_step(&run->order, done), NULL};
        pli_status status = trainer_step(&run->trainer, &records, &progress);
        if (status != PLI_OK) {
            /* The Ctrl-C that asks to stop also ends a C compiler that is at work on a new bucket.
             */
            TRY(ask_to_stop(run, &stops));
            return stops ? PLI_OK : status;
        }
        TRY(trainer_agree(&run->trainer, report_step(run, &progress)));
        TRY(divergence_check_step(&run->trainer.watch, &progress));
        bool due;
        TRY(is_save_due(run, last_save, &due));
        if (!due || progress.step == last) continue;
        if (!divergence_is_stuck(&run->trainer.watch)) TRY(save(run));
        TRY(evaluate(run));
        last_save = clock_seconds();
    }
    return PLI_OK;
}

static pli_status measure(train_run *run) {
    pli_train_state_info state = {.size = sizeof state};
    pli_step_cache_info cache = {.size = sizeof cache};
    TRY(pli_train_state_get_info(run->trainer.stepper.state, &state));
    TRY(pli_step_cache_get_info(run->trainer.stepper.cache, &cache));
    run->summary.stopped = run->summary.steps < run->last_step;
    run->summary.padding_share = cache.padding_share;
    run->summary.trained_parameters = state.trained_elements;
    run->summary.state_bytes = state.bytes;
    run->summary.optimizer_bytes = state.optimizer_bytes;
    run->summary.ranks = pli_communicator_ranks(run->trainer.options.communicator);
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
    if (!run->trainer.options.merge) return PLI_OK;
    run->trainer.model->training = false;
    train_stepper_free(&run->trainer.stepper);
    pli_status status = pli_model_merge_adapter(run->trainer.model);
    return trainer_agree(&run->trainer,
                         status == PLI_OK ? trainer_save_model(&run->trainer) : status);
}

/* A failed step changes nothing, unless a device or a transport broke in the middle of it. */
static bool is_worth_saving(const train_run *run, pli_status failure) {
    return run->trainer.options.folder && run->summary.steps > run->first_step &&
           !run->save_failed && !run->trainer.watch.diverged &&
           trainer_agree(&run->trainer, failure == PLI_ERROR_DEVICE ? failure : PLI_OK) == PLI_OK;
}

/* Saves what can be saved after a failure, and adds to its message what the folder holds. */
static pli_status save_after_failure(train_run *run, pli_status status) {
    held_error failure;
    held_error_keep(&failure, status);
    if (is_worth_saving(run, status) && (save(run) != PLI_OK || merge(run) != PLI_OK))
        return FAIL(status, "%s; and in saving: %s", failure.message, pli_last_error());
    bool holds_earlier = run->trainer.options.resume && run->summary.steps > run->first_step;
    int64_t saved =
        run->trainer.saved_step < 0 && holds_earlier ? run->first_step : run->trainer.saved_step;
    if (saved < 0) return held_error_raise(&failure);
    return FAIL(status, "%s; %s holds step %" PRId64 ", from which the run can resume",
                failure.message, run->trainer.options.folder, saved);
}

static pli_status execute(train_run *run, pli_data *data) {
    task_snapshot before = task_snapshot_take(run->trainer.model);
    pli_status status = start(run, data);
    if (status != PLI_OK) {
        if (run->trainer.added_adapter) adapter_keep_or_remove(run->trainer.model, status);
        task_snapshot_restore(run->trainer.model, &before);
        return status;
    }
    status = train(run);
    return status == PLI_OK ? merge(run) : save_after_failure(run, status);
}

static pli_status check_call(const train_run *run, const pli_data *data,
                             pli_train_summary *summary) {
    TRY(model_check_idle(run->trainer.model, "pli_train"));
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "pli_train: the data is NULL");
    if (!summary) return PLI_OK;
    return options_write(summary, &run->summary, sizeof run->summary, "pli_train_summary");
}

pli_status pli_train(pli_model *model, pli_data *data, const pli_train_options *options,
                     pli_train_summary *summary) {
    train_run run = {.trainer.model = model,
                     .summary = {.initial_eval_loss = NAN,
                                 .eval_loss = NAN,
                                 .initial_eval_accuracy = NAN,
                                 .eval_accuracy = NAN}};
    TRY(options_read(&run.trainer.options, sizeof run.trainer.options, options,
                     "pli_train_options"));
    TRY(trainer_agree(&run.trainer, check_call(&run, data, summary)));

    pli_status status = execute(&run, data);
    model->training = false;
    trainer_free(&run.trainer);
    epoch_order_free(&run.order);
    dataset_free(&run.held_out);
    dataset_free(&run.data);

    if (summary) TRY(options_write(summary, &run.summary, sizeof run.summary, "pli_train_summary"));
    return status;
}
