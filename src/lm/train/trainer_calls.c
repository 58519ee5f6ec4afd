/* pli_trainer: a trainer whose caller brings the records, and the loss, of each step.
 *
 * Any loss of the log-probabilities has the gradient of a weighted cross-entropy, whose weights are
 * minus the loss's own gradient. So the caller's loss costs one more forward pass, needs no program
 * of its own, and may span any number of micro-batches. */
#include "base/file.h"
#include "base/memory.h"
#include "base/options.h"
#include "lm/models/adapter.h"
#include "lm/models/ownership.h"
#include "lm/train/schedule.h"
#include "lm/train/task.h"
#include "lm/train/trainer.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>

/* The records of the latest call, and its values for each of their tokens but the first. */
typedef struct {
    arena memory;
    dataset set;
    token_scoring scoring;
    step_records records;
    float *weights, *logprobs;
    pli_record_logprobs view;
} trainer_call;

struct pli_trainer {
    model_trainer core;
    arena memory;
    uint64_t layout_version; /* of the model, when the trainer was made */
    bool in_call;
    trainer_call call;
    pli_train_progress progress;
    pli_trainer_result result;
};

static void call_free(trainer_call *call) {
    dataset_free(&call->set);
    arena_free(&call->memory);
    *call = (trainer_call){0};
}

/* ---- Making one ---- */

static pli_status refuse_options_of_runs(const pli_train_options *options) {
    const char *name = NULL;
    if (options->epochs) name = "epochs";
    if (options->held_out) name = "held_out";
    if (options->merge) name = "merge";
    if (options->save_seconds) name = "save_seconds";
    if (options->batching || options->bucket_count) name = "batching in buckets";
    if (options->on_step || options->on_evaluation || options->on_accuracy || options->should_stop)
        name = "a callback";
    if (options->task > PLI_TRAIN_LANGUAGE_MODEL) name = "a task other than a language model";
    if (!name) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED, "%s is for a whole run of training, and not for a trainer",
                name);
}

static pli_status check_arguments(pli_trainer *self) {
    pli_train_options *options = &self->core.options;
    TRY(model_check_idle(self->core.model, "pli_trainer_new"));
    TRY(refuse_options_of_runs(options));
    if (!options->dropout.set && !options->model_dropout && !options->resume)
        options->dropout = (pli_optional_real)PLI_SET(0);
    options->task = PLI_TRAIN_LANGUAGE_MODEL;
    if (options->folder && !(options->folder = arena_string(&self->memory, options->folder)))
        return PLI_ERROR_MEMORY;
    return PLI_OK;
}

static pli_status configure(model_trainer *core) {
    TRY(trainer_configure(core));
    TRY(train_task_choose(&core->options, core->model, NULL));
    if (core->options.schedule == PLI_SCHEDULE_CONSTANT || core->options.steps.set) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "a falling schedule needs `steps`, at which it reaches zero");
}

static pli_status start(pli_trainer *self) {
    model_trainer *core = &self->core;
    TRY(trainer_agree(core, check_arguments(self)));
    TRY(trainer_agree(core, configure(core)));
    TRY(trainer_start(core, NULL, NULL));
    self->layout_version = core->model->layout_version;
    return PLI_OK;
}

pli_trainer *pli_trainer_new(pli_model *model, const pli_train_options *options) {
    pli_train_options ours;
    if (options_read(&ours, sizeof ours, options, "pli_train_options") != PLI_OK) return NULL;
    pli_trainer *self = mem_zeroed(1, sizeof *self);
    if (!self) {
        pli_communicator_agree(ours.communicator, PLI_ERROR_MEMORY);
        return NULL;
    }
    self->core.model = model;
    self->core.options = ours;
    pli_status status = start(self);
    if (status == PLI_OK) return self;
    if (self->core.added_adapter) adapter_keep_or_remove(model, status);
    pli_trainer_free(self);
    return NULL;
}

void pli_trainer_free(pli_trainer *trainer) {
    if (!trainer) return;
    call_free(&trainer->call);
    trainer_free(&trainer->core);
    arena_free(&trainer->memory);
    mem_free(trainer);
}

/* ---- What the calls share ---- */

static pli_status check_trainer(const pli_trainer *self, const char *function) {
    if (!self) return FAIL(PLI_ERROR_ARGUMENT, "%s: the trainer is NULL", function);
    if (self->in_call)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: a loss cannot call its own trainer", function);
    return PLI_OK;
}

static pli_status check_model(const pli_trainer *self) {
    const pli_model *model = self->core.model;
    TRY(model_check_owner(model, "the trainer"));
    if (model->training) return FAIL(PLI_ERROR_ARGUMENT, "the model is being trained");
    if (model->layout_version == self->layout_version) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "the model's adapter, head or arithmetic has changed since "
                                    "this trainer was made; make a new one");
}

static pli_status read_records(pli_trainer *self, pli_data *data) {
    trainer_call *call = &self->call;
    const dataset *set = &call->set;
    TRY(check_model(self));
    if (!data) return FAIL(PLI_ERROR_ARGUMENT, "the data is NULL");
    call_free(call);
    call->set.may_lack_targets = true;
    TRY(trainer_read(&self->core, &call->set, data));
    size_t room = set->tokens.count + 1;
    if (room > INT32_MAX)
        return FAIL(PLI_ERROR_ARGUMENT, "a step of %zu tokens is over the limit of %d",
                    set->tokens.count, INT32_MAX - 1);
    int64_t *indices = ARENA_NEW(&call->memory, int64_t, set->count + 1);
    int64_t *offsets = ARENA_NEW(&call->memory, int64_t, set->count + 1);
    bool *targets = ARENA_NEW(&call->memory, bool, room);
    double *sums = ARENA_NEW(&call->memory, double, room);
    call->weights = ARENA_NEW(&call->memory, float, room);
    call->logprobs = ARENA_NEW(&call->memory, float, room);
    if (!indices || !offsets || !targets || !sums || !call->weights || !call->logprobs)
        return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < set->count; i++) {
        indices[i] = (int64_t)i;
        offsets[i + 1] = offsets[i];
        for (int32_t position = 1; position < set->records[i].length; position++)
            targets[offsets[i + 1]++] = dataset_is_target(set, &set->records[i], position);
    }
    int64_t count = (int64_t)set->count;
    call->scoring = (token_scoring){offsets, call->weights, sums, false};
    call->records = (step_records){set, {indices, count}, &call->scoring};
    call->view = (pli_record_logprobs){count, offsets, call->logprobs, targets};
    return PLI_OK;
}

static int64_t token_count(const trainer_call *call) {
    return call->view.offsets[call->view.records];
}

/* Each rank has scored its own records, and left zeros for the others. */
static pli_status gather_logprobs(pli_trainer *self) {
    trainer_call *call = &self->call;
    double *sums = call->scoring.logprobs;
    TRY(pli_communicator_sum(self->core.options.communicator, (int)token_count(call), sums));
    for (int64_t i = 0; i < token_count(call); i++) {
        call->logprobs[i] = (float)sums[i];
        sums[i] = 0;
    }
    return PLI_OK;
}

static pli_status score(pli_trainer *self, loss_policy policy) {
    TRY(train_stepper_score(&self->core.stepper, &self->call.records, policy));
    return gather_logprobs(self);
}

pli_status pli_trainer_logprobs(pli_trainer *trainer, pli_data *data, pli_policy policy,
                                const pli_record_logprobs **logprobs) {
    TRY(check_trainer(trainer, "pli_trainer_logprobs"));
    pli_status status;
    if (!logprobs || (unsigned)policy > PLI_POLICY_REFERENCE)
        status = FAIL(PLI_ERROR_ARGUMENT,
                      "pli_trainer_logprobs: expected a pli_policy, and a place for the result");
    else if (policy == PLI_POLICY_REFERENCE && !adapter_is_present(trainer->core.model))
        status = FAIL(PLI_ERROR_ARGUMENT, "the reference is the model with its adapter off, and "
                                          "this model has none; score with a second copy of it");
    else
        status = read_records(trainer, data);
    TRY(trainer_agree(&trainer->core, status));
    TRY(score(trainer, policy == PLI_POLICY_REFERENCE ? POLICY_REFERENCE : POLICY_CURRENT));
    *logprobs = &trainer->call.view;
    return PLI_OK;
}

/* ---- Steps ---- */

static pli_status weigh_record(trainer_call *call, int64_t record, pli_token_weights given) {
    int64_t first = call->view.offsets[record], count = call->view.offsets[record + 1] - first;
    if (given.values && given.count != (size_t)count)
        return FAIL(PLI_ERROR_ARGUMENT,
                    "record %" PRId64 " has %zu weights, and needs %" PRId64
                    ": one for each of its %d tokens but the first",
                    record, given.count, count, call->set.records[record].length);
    for (int64_t i = 0; i < count; i++) {
        float weight = given.values ? given.values[i] : 1;
        if (!isfinite(weight))
            return FAIL(PLI_ERROR_ARGUMENT,
                        "record %" PRId64 " has the weight %g at index %" PRId64, record,
                        (double)weight, i);
        call->weights[first + i] = call->view.targets[first + i] ? weight : 0;
    }
    return PLI_OK;
}

static pli_status prepare_step(pli_trainer *self, pli_data *data,
                               const pli_trainer_step_options *options) {
    const pli_optional_int last = self->core.options.steps;
    if (last.set && self->core.steps >= last.value)
        return FAIL(PLI_ERROR_ARGUMENT, "the trainer has taken all of its %" PRId64 " steps",
                    last.value);
    if (options->weights && options->loss)
        return FAIL(PLI_ERROR_ARGUMENT, "a step takes weights or a loss, not both");
    double rate = options->learning_rate.value;
    if (options->learning_rate.set && !(rate >= 0 && rate <= FLT_MAX))
        return FAIL(PLI_ERROR_ARGUMENT, "learning_rate must be from 0 to %.10g, not %.10g", FLT_MAX,
                    rate);
    TRY(read_records(self, data));
    trainer_call *call = &self->call;
    if (options->weights && options->weight_count != call->set.count)
        return FAIL(PLI_ERROR_ARGUMENT, "there are weights for %zu records, but %zu records",
                    options->weight_count, call->set.count);
    for (int64_t i = 0; !options->loss && i < call->view.records; i++)
        TRY(weigh_record(call, i, options->weights ? options->weights[i] : (pli_token_weights){0}));
    return PLI_OK;
}

/* Turns the caller's loss into weights. */
static pli_status differentiate(pli_trainer *self, const pli_trainer_step_options *options,
                                double *loss) {
    trainer_call *call = &self->call;
    pli_model *model = self->core.model;
    TRY(score(self, POLICY_AS_TRAINED));
    self->in_call = model->training = true;
    pli_status status = options->loss(options->loss_context, &call->view, loss, call->weights);
    self->in_call = model->training = false;
    TRY(trainer_agree(&self->core, status));
    /* A loss that is not finite must make no update, whatever its gradient. */
    for (int64_t i = 0; i < token_count(call); i++)
        call->weights[i] = isfinite(*loss) ? -call->weights[i] : NAN;
    call->scoring.is_sum = true;
    return PLI_OK;
}

pli_status pli_trainer_step(pli_trainer *trainer, pli_data *data,
                            const pli_trainer_step_options *options,
                            const pli_trainer_result **result) {
    TRY(check_trainer(trainer, "pli_trainer_step"));
    model_trainer *core = &trainer->core;
    pli_trainer_step_options ours;
    pli_status status = options_read(&ours, sizeof ours, options, "pli_trainer_step_options");
    TRY(trainer_agree(core, status == PLI_OK ? prepare_step(trainer, data, &ours) : status));
    double loss = NAN;
    if (ours.loss && token_count(&trainer->call)) TRY(differentiate(trainer, &ours, &loss));
    /* A sampled record may end with any token, so only plain records teach where to stop. */
    if (!ours.loss && !ours.weights) TRY(trainer_add_end_tokens(core, &trainer->call.set));

    pli_train_progress progress = {.steps =
                                       core->options.steps.set ? core->options.steps.value : 0};
    progress.learning_rate = ours.learning_rate.set
                                 ? ours.learning_rate.value
                                 : schedule_rate(&core->options, core->steps, progress.steps);
    TRY(trainer_step(core, &trainer->call.records, &progress));
    TRY(gather_logprobs(trainer));
    if (ours.loss) progress.loss = loss;
    trainer->progress = progress;
    trainer->result = (pli_trainer_result){&trainer->progress, &trainer->call.view};
    if (result) *result = &trainer->result;
    bool is_save_due = core->options.save_every && core->steps % core->options.save_every == 0;
    if (!is_save_due || trainer_save(core) == PLI_OK) return PLI_OK;
    return FAIL(pli_last_status(), "step %" PRId64 " was taken, but not saved: %s", core->steps,
                pli_last_error());
}

/* ---- Saving ---- */

static bool is_own_folder(const model_trainer *core, const char *folder) {
    struct stat ours, given;
    return core->options.folder && stat(core->options.folder, &ours) == 0 &&
           stat(folder, &given) == 0 && file_is_same(&ours, &given);
}

pli_status pli_trainer_save(pli_trainer *trainer, const char *folder) {
    TRY(check_trainer(trainer, "pli_trainer_save"));
    model_trainer *core = &trainer->core;
    bool moves = folder && !is_own_folder(core, folder);
    pli_status status = check_model(trainer);
    if (!folder && !core->options.folder)
        status = FAIL(PLI_ERROR_ARGUMENT, "the trainer has no folder yet; name one to save in");
    if (moves && !(folder = arena_string(&trainer->memory, folder))) status = PLI_ERROR_MEMORY;
    TRY(trainer_agree(core, status));
    if (moves) TRY(trainer_move(core, folder));
    core->saved_step = -1; /* an earlier attempt may have written only the checkpoint */
    return trainer_save(core);
}

int64_t pli_trainer_steps(const pli_trainer *trainer) { return trainer ? trainer->core.steps : 0; }
