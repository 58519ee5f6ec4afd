/* A train state and a step cache over a model's store, fed with batches of tokens. */
#include "lm/train/stepper.h"

#include "base/clock.h"
#include "base/memory.h"
#include "base/scalar.h"
#include "lm/models/adapter.h"
#include "lm/models/arithmetic.h"
#include "lm/save/sentence_save.h"
#include "lm/train/train_options.h"

#include <math.h>

enum { MATRICES, VECTORS }; /* the groups of parameters: only the first decays */

static pli_status add(pli_train_state *state, const char *name, pli_parameter_role role,
                      int group) {
    pli_parameter_options options = {.size = sizeof options, .role = role, .group = group};
    return pli_train_state_add(state, name, NULL, &options);
}

/* A weight that the loss never reads would otherwise decay, and take memory for its moments. */
static bool is_unused(const pli_model *model, const weight_spec *spec, pli_train_task task) {
    if (task == PLI_TRAIN_EMBEDDER) return spec->role == WEIGHT_HEAD;
    return task == PLI_TRAIN_CLASSIFIER && sentence_module_of(&model->sentence, spec->name);
}

static pli_status add_parameters(pli_train_state *state, pli_model *model, pli_train_task task,
                                 bool freezes_b) {
    const weight_table *table = &model->weights;
    bool adapted = adapter_is_present(model);
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        /* Only the adapter's copy of a new head is read, and a resumed run draws the head anew. */
        if (weight->is_drawn && weight->copy) continue;
        bool is_frozen = adapted || is_unused(model, &weight->spec, task);
        TRY(add(state, weight->spec.name, is_frozen ? PLI_FROZEN : PLI_TRAINED,
                weight->spec.rank >= 2 ? MATRICES : VECTORS));
    }
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);) {
        bool is_frozen = adapter_tensor_is_frozen(&tensor, freezes_b);
        if (!tensor.shared)
            TRY(add(state, tensor.stored.text, is_frozen ? PLI_FROZEN : PLI_TRAINED,
                    tensor.rank >= 2 ? MATRICES : VECTORS));
    }
    return PLI_OK;
}

static pli_status set_hyperparameters(pli_train_state *state, const pli_train_options *options) {
    TRY(pli_train_state_set(state, MATRICES, PLI_WEIGHT_DECAY, options->weight_decay));
    if (options->optimizer == PLI_SGD_MOMENTUM)
        TRY(pli_train_state_set(state, PLI_ALL_GROUPS, PLI_MOMENTUM, options->momentum.value));
    return pli_train_state_set(state, PLI_ALL_GROUPS, PLI_CLIP_NORM, options->clip_norm.value);
}

/* The model keeps the run's arithmetic, so that it generates and scores as it is trained. */
static pli_status prepare_model(pli_model *model, pli_compute arithmetic) {
    TRY(adapter_is_present(model) ? adapter_widen(model) : model_widen(model));
    if (arithmetic_of(model) != arithmetic) {
        model_forget_program(model);
        model->weights.request.compute = arithmetic;
    }
    return arithmetic_apply(model);
}

static pli_status set_up(train_stepper *stepper, pli_model *model,
                         const pli_train_options *options) {
    pli_train_state_options state = {.size = sizeof state,
                                     .optimizer = options->optimizer,
                                     .seed = options->seed,
                                     .store = model->weights.store,
                                     .communicator = options->communicator,
                                     .shard_optimizer = options->shard_optimizer};
    /* Symbolic, so that evaluation has one program even where each bucket's key has its own. */
    pli_step_cache_options cache = {.size = sizeof cache,
                                    .mode = PLI_CACHE_SYMBOLIC,
                                    .threads = pli_runner_threads(model->runner),
                                    .compile = &model->compile};
    stepper->options = options;
    TRY(prepare_model(model, options->compute));
    stepper->definition = (loss_definition){
        model, options, train_options_dropout(options, model, stepper->ignores_file_settings)};
    stepper->objective = pli_objective_new(task_loss, &stepper->definition);
    stepper->cache = stepper->objective ? pli_step_cache_new(&cache) : NULL;
    stepper->state = stepper->cache ? pli_train_state_new(&state) : NULL;
    if (!stepper->state) return pli_last_status();
    TRY(load_balancer_init(&stepper->balancer, &model->weights,
                           pli_communicator_rank(options->communicator),
                           pli_communicator_ranks(options->communicator)));
    return add_parameters(stepper->state, model, options->task,
                          model->weights.peft.freezes_b && !stepper->ignores_file_settings);
}

pli_status train_stepper_init(train_stepper *stepper, pli_model *model,
                              const pli_train_options *options, const char *checkpoint_path) {
    TRY(pli_communicator_agree(options->communicator, set_up(stepper, model, options)));
    if (checkpoint_path) TRY(pli_train_state_load(stepper->state, checkpoint_path));
    return set_hyperparameters(stepper->state, options);
}

void train_stepper_free(train_stepper *stepper) {
    load_balancer_free(&stepper->balancer);
    token_batch_free(&stepper->batch);
    pli_step_cache_free(stepper->cache);
    pli_train_state_free(stepper->state);
    pli_objective_free(stepper->objective);
    *stepper = (train_stepper){0};
}

/* ---- Batches ---- */

static int64_t longest_of(const dataset *set, record_list records) {
    int64_t longest = 1;
    for (int64_t i = 0; i < records.count; i++)
        longest = int_max(longest, set->records[records.indices[i]].length);
    return longest;
}

pli_status train_stepper_use_buckets(train_stepper *stepper, const dataset *set,
                                     record_list epoch) {
    const pli_train_options *options = stepper->options;
    stepper->bucket_count = options->bucket_count;
    stepper->buckets = options->bucket_count ? options->buckets : stepper->chosen_buckets;
    if (options->bucket_count) return PLI_OK;
    size_t batches = (size_t)ceil_div(epoch.count, options->batch_size);
    int64_t *lengths = mem_resize(NULL, batches, sizeof *lengths);
    if (!lengths) return PLI_ERROR_MEMORY;
    for (size_t i = 0; i < batches; i++)
        lengths[i] = longest_of(set, record_list_take(&epoch, options->batch_size));
    pli_status status = pli_choose_buckets(batches, lengths, AUTOMATIC_BUCKETS,
                                           stepper->chosen_buckets, &stepper->bucket_count);
    mem_free(lengths);
    return status;
}

/* Records that run together are each other's negatives, so their lengths must not choose them. */
static record_list even_share(const load_balancer *balancer, record_list batch) {
    int64_t start = ceil_div(batch.count * balancer->rank, balancer->ranks);
    int64_t end = ceil_div(batch.count * (balancer->rank + 1), balancer->ranks);
    return (record_list){batch.indices + start, end - start};
}

/* Padded batches all have the same number of rows, so a rank can take only an even share of one. */
static pli_status lay_out(train_stepper *stepper, const dataset *set, record_list batch,
                          bool padded) {
    int64_t rows = int_min(stepper->options->batch_size, (int64_t)set->count);
    if (padded) rows = ceil_div(rows, stepper->balancer.ranks);
    pli_train_task task = stepper->options->task;
    record_list records = even_share(&stepper->balancer, batch);
    if (task != PLI_TRAIN_EMBEDDER)
        TRY(load_balancer_assign(&stepper->balancer, set, batch, rows, &records));
    if (task != PLI_TRAIN_LANGUAGE_MODEL)
        return token_batch_pack_texts(&stepper->batch, set, records);
    if (!padded) return token_batch_pack(&stepper->batch, set, records);
    int64_t bucket =
        pli_bucket_for(stepper->bucket_count, stepper->buckets, longest_of(set, records));
    if (bucket < 0) return pli_last_status();
    return token_batch_pad(&stepper->batch, set, records, rows, bucket);
}

/* ---- Steps ---- */

/* Runs every batch but the last, and lays that one out. */
static pli_status accumulate_all_but_last(train_stepper *stepper, const dataset *set,
                                          record_list records, double rate) {
    TRY(pli_train_state_set(stepper->state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, rate));
    load_balancer_restart(&stepper->balancer);
    for (;;) {
        TRY(lay_out(stepper, set, record_list_take(&records, stepper->options->batch_size),
                    stepper->bucket_count > 0));
        if (records.count == 0) return PLI_OK;
        TRY(pli_compute_gradients(stepper->cache, stepper->state, stepper->objective,
                                  &stepper->batch.batch, NULL));
    }
}

/* A clock that stands still while the cache compiles. */
static double working_seconds(const train_stepper *stepper) {
    pli_step_cache_info info = {.size = sizeof info};
    pli_step_cache_get_info(stepper->cache, &info);
    return clock_seconds() - info.compile_seconds;
}

pli_status train_stepper_step(train_stepper *stepper, const dataset *set, record_list records,
                              pli_train_progress *progress) {
    double start = working_seconds(stepper);
    pli_step_result result = {.size = sizeof result};
    pli_status status = accumulate_all_but_last(stepper, set, records, progress->learning_rate);
    status = status == PLI_OK ? pli_train_step(stepper->cache, stepper->state, stepper->objective,
                                               &stepper->batch.batch, &result)
                              : pli_communicator_agree(stepper->options->communicator, status);
    if (status != PLI_OK) {
        pli_train_state_discard_gradients(stepper->state);
        return status;
    }
    stepper->definition.model->weights_version += result.outcome == PLI_STEP_APPLIED;
    progress->outcome = result.outcome;
    progress->loss = result.outcome == PLI_STEP_NO_TARGETS ? NAN : result.loss;
    progress->gradient_norm = result.gradient_norm;
    for (int64_t i = 0; i < records.count; i++) {
        progress->targets += set->records[records.indices[i]].targets;
        progress->record_tokens += set->records[records.indices[i]].length;
    }
    bool predicts_tokens = stepper->options->task == PLI_TRAIN_LANGUAGE_MODEL;
    progress->tokens = predicts_tokens ? progress->targets : progress->record_tokens;
    progress->seconds = working_seconds(stepper) - start;
    return PLI_OK;
}

static bool has_targets(const dataset *set, record_list records) {
    for (int64_t i = 0; i < records.count; i++)
        if (set->records[records.indices[i]].targets) return true;
    return false;
}

pli_status train_stepper_try(train_stepper *stepper, const dataset *set, record_list records,
                             pli_step_result *result) {
    load_balancer_restart(&stepper->balancer);
    for (bool found = false; !found;) {
        record_list batch = record_list_take(&records, stepper->options->batch_size);
        TRY(lay_out(stepper, set, batch, stepper->bucket_count > 0));
        found = records.count == 0 || has_targets(set, batch);
    }
    stepper->batch.batch.positions = stepper->batch.batch.padding = 0; /* this is no step's work */
    pli_status status = pli_compute_gradients(stepper->cache, stepper->state, stepper->objective,
                                              &stepper->batch.batch, result);
    pli_train_state_discard_gradients(stepper->state);
    return status;
}

enum { LOSS_SUM, TARGETS, RIGHT, SUMS };

static pli_status evaluate_records(train_stepper *stepper, const dataset *set, record_list records,
                                   double sums[SUMS]) {
    load_balancer_restart(&stepper->balancer);
    while (records.count > 0 && !train_should_stop(stepper->options)) {
        pli_step_result result = {.size = sizeof result};
        TRY(lay_out(stepper, set, record_list_take(&records, stepper->options->batch_size), false));
        stepper->batch.batch.positions = 0; /* the share of padding is that of training alone */
        TRY(pli_evaluate_loss(stepper->cache, stepper->state, stepper->objective,
                              &stepper->batch.batch, &result));
        sums[LOSS_SUM] += result.batch_loss * result.batch_targets;
        sums[TARGETS] += result.batch_targets;
        sums[RIGHT] +=
            result.statistic_count ? *(const float *)result.statistics->tensor.data : NAN;
    }
    if (records.count) sums[LOSS_SUM] = sums[RIGHT] = NAN;
    return PLI_OK;
}

pli_status train_stepper_evaluate(train_stepper *stepper, const dataset *set, double *loss,
                                  double *accuracy) {
    double sums[SUMS] = {0};
    int64_t *indices = mem_resize(NULL, set->count, sizeof *indices);
    for (size_t i = 0; indices && i < set->count; i++) indices[i] = (int64_t)i;
    pli_status status =
        indices ? evaluate_records(stepper, set, (record_list){indices, (int64_t)set->count}, sums)
                : PLI_ERROR_MEMORY;
    mem_free(indices);
    TRY(pli_communicator_agree(stepper->options->communicator, status));
    TRY(pli_communicator_sum(stepper->options->communicator, SUMS, sums));
    *loss = sums[LOSS_SUM] / sums[TARGETS];
    *accuracy = sums[RIGHT] / sums[TARGETS];
    return PLI_OK;
}
