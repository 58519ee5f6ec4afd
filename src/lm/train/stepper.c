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
    dropout_rates dropout = train_options_dropout(options, model, stepper->ignores_file_settings);
    for (loss_policy policy = 0; policy < POLICIES; policy++) {
        stepper->definitions[policy] = (loss_definition){model, options, dropout, policy};
        stepper->objectives[policy] = pli_objective_new(task_loss, &stepper->definitions[policy]);
        if (!stepper->objectives[policy]) return pli_last_status();
    }
    stepper->cache = pli_step_cache_new(&cache);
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
    for (int i = 0; i < POLICIES; i++) pli_objective_free(stepper->objectives[i]);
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

static int64_t targets_of(const dataset *set, record_list records) {
    int64_t targets = 0;
    for (int64_t i = 0; i < records.count; i++) targets += set->records[records.indices[i]].targets;
    return targets;
}

/* A step divides by the sum of its batches' divisors, so a plain sum has one divisor of 1. */
static pli_status lay_out_scored(train_stepper *stepper, const step_records *all, record_list share,
                                 bool is_last) {
    int64_t divisor =
        all->scoring->is_sum ? is_last && stepper->balancer.rank == 0 : targets_of(all->set, share);
    return token_batch_pack_scored(&stepper->batch, all->set, share, all->scoring, (float)divisor,
                                   loss_shares_prefixes(stepper->definitions));
}

/* Takes the next batch from `rest`. Padded batches all have the same number of rows, so a rank can
 * take only an even share of one. */
static pli_status lay_out(train_stepper *stepper, step_records *rest, bool padded) {
    const dataset *set = rest->set;
    record_list batch = record_list_take(&rest->list, stepper->options->batch_size);
    int64_t rows = int_min(stepper->options->batch_size, (int64_t)set->count);
    if (padded) rows = ceil_div(rows, stepper->balancer.ranks);
    pli_train_task task = stepper->options->task;
    record_list records = even_share(&stepper->balancer, batch);
    if (task != PLI_TRAIN_EMBEDDER)
        TRY(load_balancer_assign(&stepper->balancer, set, batch, rows, &records));
    if (task != PLI_TRAIN_LANGUAGE_MODEL)
        return token_batch_pack_texts(&stepper->batch, set, records);
    if (rest->scoring) return lay_out_scored(stepper, rest, records, rest->list.count == 0);
    if (!padded) return token_batch_pack(&stepper->batch, set, records);
    int64_t bucket =
        pli_bucket_for(stepper->bucket_count, stepper->buckets, longest_of(set, records));
    if (bucket < 0) return pli_last_status();
    return token_batch_pad(&stepper->batch, set, records, rows, bucket);
}

/* ---- Steps ---- */

typedef pli_status batch_runner(pli_step_cache *cache, pli_train_state *state,
                                const pli_objective *objective, const pli_batch *batch,
                                pli_step_result *result);

static pli_status run_batch(train_stepper *stepper, batch_runner *run, const token_scoring *scoring,
                            pli_step_result *result) {
    TRY(run(stepper->cache, stepper->state, stepper->objectives[POLICY_CURRENT],
            &stepper->batch.batch, result));
    if (scoring) token_batch_read_logprobs(&stepper->batch, result, scoring);
    return PLI_OK;
}

/* Runs every batch but the last, and lays that one out. */
static pli_status accumulate_all_but_last(train_stepper *stepper, step_records rest, double rate) {
    TRY(pli_train_state_set(stepper->state, PLI_ALL_GROUPS, PLI_LEARNING_RATE, rate));
    load_balancer_restart(&stepper->balancer);
    for (;;) {
        pli_step_result result = {.size = sizeof result};
        TRY(lay_out(stepper, &rest, stepper->bucket_count > 0));
        if (rest.list.count == 0) return PLI_OK;
        TRY(run_batch(stepper, pli_compute_gradients, rest.scoring, &result));
    }
}

/* A clock that stands still while the cache compiles. */
static double working_seconds(const train_stepper *stepper) {
    pli_step_cache_info info = {.size = sizeof info};
    pli_step_cache_get_info(stepper->cache, &info);
    return clock_seconds() - info.compile_seconds;
}

pli_status train_stepper_step(train_stepper *stepper, const step_records *records,
                              pli_train_progress *progress) {
    double start = working_seconds(stepper);
    pli_step_result result = {.size = sizeof result};
    pli_status status = accumulate_all_but_last(stepper, *records, progress->learning_rate);
    status = status == PLI_OK ? run_batch(stepper, pli_train_step, records->scoring, &result)
                              : pli_communicator_agree(stepper->options->communicator, status);
    if (status != PLI_OK) {
        pli_train_state_discard_gradients(stepper->state);
        return status;
    }
    progress->outcome = result.outcome;
    progress->loss = result.outcome == PLI_STEP_NO_TARGETS ? NAN : result.loss;
    progress->gradient_norm = result.gradient_norm;
    progress->targets = targets_of(records->set, records->list);
    for (int64_t i = 0; i < records->list.count; i++)
        progress->record_tokens += records->set->records[records->list.indices[i]].length;
    bool predicts_tokens = stepper->options->task == PLI_TRAIN_LANGUAGE_MODEL;
    progress->tokens = predicts_tokens ? progress->targets : progress->record_tokens;
    progress->seconds = working_seconds(stepper) - start;
    return PLI_OK;
}

pli_status train_stepper_try(train_stepper *stepper, const dataset *set, record_list records,
                             pli_step_result *result) {
    load_balancer_restart(&stepper->balancer);
    step_records rest = {set, records, NULL};
    for (bool found = false; !found;) {
        record_list batch = rest.list;
        TRY(lay_out(stepper, &rest, stepper->bucket_count > 0));
        batch.count -= rest.list.count;
        found = rest.list.count == 0 || targets_of(set, batch) > 0;
    }
    stepper->batch.batch.positions = stepper->batch.batch.padding = 0; /* this is no step's work */
    pli_status status = run_batch(stepper, pli_compute_gradients, NULL, result);
    pli_train_state_discard_gradients(stepper->state);
    return status;
}

/* ---- Evaluations ---- */

enum { LOSS_SUM, TARGETS, RIGHT, SUMS };

static pli_status evaluate_records(train_stepper *stepper, step_records rest, loss_policy policy,
                                   double sums[SUMS]) {
    load_balancer_restart(&stepper->balancer);
    while (rest.list.count > 0 && !train_should_stop(stepper->options)) {
        pli_step_result result = {.size = sizeof result};
        TRY(lay_out(stepper, &rest, false));
        stepper->batch.batch.positions = 0; /* the share of padding is that of training alone */
        TRY(pli_evaluate_loss(stepper->cache, stepper->state, stepper->objectives[policy],
                              &stepper->batch.batch, &result));
        if (rest.scoring) token_batch_read_logprobs(&stepper->batch, &result, rest.scoring);
        sums[LOSS_SUM] += result.batch_loss * result.batch_targets;
        sums[TARGETS] += result.batch_targets;
        sums[RIGHT] +=
            result.statistic_count == 1 ? *(const float *)result.statistics->tensor.data : NAN;
    }
    if (rest.list.count) sums[LOSS_SUM] = sums[RIGHT] = NAN;
    return PLI_OK;
}

pli_status train_stepper_score(train_stepper *stepper, const step_records *records,
                               loss_policy policy) {
    /* With no dropout the two are one program. */
    if (policy == POLICY_AS_TRAINED && !loss_has_dropout(stepper->definitions))
        policy = POLICY_CURRENT;
    return pli_communicator_agree(stepper->options->communicator,
                                  evaluate_records(stepper, *records, policy, (double[SUMS]){0}));
}

pli_status train_stepper_evaluate(train_stepper *stepper, const dataset *set, double *loss,
                                  double *accuracy) {
    double sums[SUMS] = {0};
    int64_t *indices = mem_resize(NULL, set->count, sizeof *indices);
    for (size_t i = 0; indices && i < set->count; i++) indices[i] = (int64_t)i;
    step_records all = {set, {indices, (int64_t)set->count}, NULL};
    pli_status status =
        indices ? evaluate_records(stepper, all, POLICY_CURRENT, sums) : PLI_ERROR_MEMORY;
    mem_free(indices);
    TRY(pli_communicator_agree(stepper->options->communicator, status));
    TRY(pli_communicator_sum(stepper->options->communicator, SUMS, sums));
    *loss = sums[LOSS_SUM] / sums[TARGETS];
    *accuracy = sums[RIGHT] / sums[TARGETS];
    return PLI_OK;
}
