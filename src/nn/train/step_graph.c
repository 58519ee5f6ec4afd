/* The graph around a loss: accumulate gradients, check that they are finite, and update.
 *
 * Whether a call begins a step and whether it ends one are inputs, so that one program serves every
 * micro-batch. */
#include "base/error.h"
#include "nn/train/optimizer.h"
#include "nn/train/replica.h"
#include "nn/train/step.h"

#include <math.h>
#include <stdio.h>

/* A loss sum and its count of targets, as f64 scalars. */
typedef struct {
    pli_value *loss, *targets;
} tally;

typedef struct {
    int count;
    const parameter **parameters;
    pli_value **weights, **gradients; /* the gradients of the step's loss sum so far */
} trained_tensors;

static pli_value *real(pli_step *step, double value) { return pli_float(step->graph, value); }

static pli_value *is_finite(pli_step *step, pli_value *x) {
    return pli_lt(pli_abs(x), real(step, INFINITY));
}

static pli_value *has_targets(pli_step *step, tally sums) {
    return pli_gt(sums.targets, real(step, 0));
}

static pli_value *per_target(pli_step *step, pli_value *sum, tally sums) {
    return pli_where(has_targets(step, sums), pli_div(sum, sums.targets), real(step, 0));
}

static pli_value *zero_if(pli_value *condition, pli_value *x) {
    return pli_where(condition, pli_int(pli_graph_of(x), 0), x);
}

/* A value that the caller chooses at each call. */
static pli_value *setting(pli_step *step, const char *name, const char *type, step_input source) {
    if (!step_allocated(step, name)) return NULL;
    return step->request->exported ? pli_state(step->graph, name, type)
                                   : step_feed(step, pli_input(step->graph, name, type), source);
}

const char *hyperparameter_port(arena *memory, int group, pli_hyperparameter which) {
    char name[64];
    snprintf(name, sizeof name, RESERVED "%s/%d", hyperparameter_name(which), group);
    return arena_string(memory, name);
}

static pli_value *hyperparameter(pli_step *step, int group, pli_hyperparameter which) {
    return setting(step, hyperparameter_port(&step->memory, group, which), "f64",
                   (step_input){FROM_HYPERPARAMETER, .group = group, .which = which});
}

static pli_value *begins_step(pli_step *step) {
    if (step->request->exported)
        return pli_eq(step_counter(step, COUNTER_MICRO_BATCHES), pli_int(step->graph, 0));
    return setting(step, RESERVED "begins_step", "bool", (step_input){.source = FROM_BEGINS_STEP});
}

static void output_results(pli_step *step, pli_value *outcome, tally sums, tally batch,
                           pli_value *gradient_norm) {
    pli_output(step->graph, RESERVED "outcome", pli_cast(outcome, PLI_F64));
    pli_output(step->graph, RESERVED "loss", per_target(step, sums.loss, sums));
    pli_output(step->graph, RESERVED "targets", sums.targets);
    pli_output(step->graph, RESERVED "batch_loss", per_target(step, batch.loss, batch));
    pli_output(step->graph, RESERVED "batch_targets", batch.targets);
    pli_output(step->graph, RESERVED "gradient_norm", gradient_norm);
}

static tally tally_of(pli_step *step, pli_value *loss) {
    pli_value *sum = pli_cast(loss, PLI_F64);
    return (tally){sum, pli_cast(step->targets, PLI_F64)};
}

static void build_evaluation(pli_step *step) {
    tally batch = tally_of(step, step_build_loss(step));
    pli_value *outcome = pli_where(is_finite(step, batch.loss), real(step, PLI_STEP_COMPUTED),
                                   real(step, PLI_STEP_NOT_FINITE));
    output_results(step, outcome, batch, batch, real(step, 0));
}

/* ---- Gradients ---- */

static trained_tensors declare_trained(pli_step *step) {
    const pli_train_state *state = step->request->state;
    int most = state->parameters.count + 1;
    trained_tensors trained = {0, ARENA_NEW(&step->memory, const parameter *, most),
                               ARENA_NEW(&step->memory, pli_value *, most),
                               ARENA_NEW(&step->memory, pli_value *, most)};
    if (!trained.parameters || !trained.weights || !trained.gradients) {
        step_allocated(step, false);
        return trained;
    }
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        if (item->role != PLI_TRAINED) continue;
        trained.parameters[trained.count] = item;
        trained.weights[trained.count] = pli_state(step->graph, item->name, item->type);
        trained.gradients[trained.count++] = pli_state(step->graph, item->gradient, item->type);
    }
    if (!trained.count) pli_graph_fail(step->graph, "the train state has no trained parameters");
    return trained;
}

/* Drops the old sum with a select, since multiplying by 0 would keep a NaN. */
static pli_value *accumulate(pli_value *begins, pli_value *sum, pli_value *term) {
    return pli_add(zero_if(begins, sum), term);
}

static tally accumulate_batch(pli_step *step, trained_tensors *trained, pli_value *begins) {
    pli_value *loss = step_build_loss(step);
    pli_value **terms = ARENA_NEW(&step->memory, pli_value *, trained->count + 1);
    if (!loss || !step_allocated(step, terms)) return (tally){0};
    pli_status status = pli_gradients(loss, trained->count, trained->weights, terms);
    step_allocated(step, status != PLI_ERROR_MEMORY);
    if (status != PLI_OK) return (tally){pli_graph_fail(step->graph, "%s", pli_last_error()), NULL};
    for (int i = 0; i < trained->count; i++)
        trained->gradients[i] = accumulate(begins, trained->gradients[i], terms[i]);
    return tally_of(step, loss);
}

/* Sums in f64, where the square of a finite f32 cannot overflow. */
static pli_value *squares_of_gradients(pli_step *step, const trained_tensors *trained) {
    pli_value *squares = real(step, 0);
    for (int i = 0; i < trained->count; i++) {
        pli_value *gradient = pli_cast(trained->gradients[i], PLI_F64);
        squares = pli_add(squares, pli_sum(pli_mul(gradient, gradient), PLI_ALL_AXES));
    }
    return squares;
}

/* All-reduces the sums through replica.c, and returns the gradients' sum of squares. Updates of
 * model state join the exchange only to make their loops run before it. */
static pli_value *sum_over_ranks(pli_step *step, trained_tensors *trained, tally *sums) {
    int count = trained->count + TOTAL_COUNT + step->updates.count;
    pli_value **values = ARENA_NEW(&step->memory, pli_value *, count);
    if (!step_allocated(step, values)) return NULL;
    pli_value **totals = values + trained->count;
    for (int i = 0; i < trained->count; i++) totals[-1 - i] = trained->gradients[i];
    totals[TOTAL_LOSS] = sums->loss;
    totals[TOTAL_TARGETS] = sums->targets;
    totals[TOTAL_SQUARES] = pli_cast(real(step, 0), PLI_F64);
    for (int i = 0; i < step->updates.count; i++)
        totals[TOTAL_COUNT + i] = step->updates.items[i].next;
    if (pli_exchange(count, values, values) != PLI_OK) return NULL;
    for (int i = 0; i < trained->count; i++) trained->gradients[i] = totals[-1 - i];
    *sums = (tally){totals[TOTAL_LOSS], totals[TOTAL_TARGETS]};
    return totals[TOTAL_SQUARES];
}

/* Stores the step's sums so far, and gives the norm of its gradients. */
static pli_value *keep_sums(pli_step *step, trained_tensors *trained, tally *sums,
                            pli_value *begins) {
    bool has_batch = step->request->kind == PLI_PROGRAM_TRAIN;
    bool alone = !step->request->state->communicator;
    /* With no batch at all, the stored gradients are an earlier step's. */
    for (int i = 0; !has_batch && !alone && i < trained->count; i++)
        trained->gradients[i] = zero_if(begins, trained->gradients[i]);
    pli_value *squares =
        alone ? squares_of_gradients(step, trained) : sum_over_ranks(step, trained, sums);
    for (int i = 0; (has_batch || !alone) && i < trained->count; i++) {
        const parameter *item = trained->parameters[i];
        pli_assign(pli_state(step->graph, item->gradient, item->type), trained->gradients[i]);
    }
    pli_assign(step_counter(step, COUNTER_LOSS_SUM), sums->loss);
    pli_assign(step_counter(step, COUNTER_TARGETS), sums->targets);
    return !has_batch && alone ? zero_if(begins, pli_sqrt(squares)) : pli_sqrt(squares);
}

/* ---- Updates ---- */

/* As torch.nn.utils.clip_grad_norm_. */
static pli_value *clipping_factor(pli_step *step, pli_value *norm) {
    pli_value *limit = hyperparameter(step, 0, PLI_CLIP_NORM), *one = real(step, 1);
    pli_value *factor = pli_min(pli_div(limit, pli_add(norm, real(step, 1e-6))), one);
    return pli_where(pli_gt(limit, real(step, 0)), factor, one);
}

/* Updates this rank's part of a weight, and leaves the rest for the other ranks to send. */
static void update_part(const optimizer_def *optimizer, tensor_update update, element_range part) {
    if (part.count == 0) return;
    pli_value *weight = update.weight, *sizes[PLI_MAX_RANK];
    pli_graph *g = pli_graph_of(weight);
    pli_value *first = pli_int(g, part.first), *count = pli_int(g, part.count);
    pli_value *flat = pli_reshape(weight, PLI_VALUES(pli_int(g, -1)));
    update.weight = pli_narrow(flat, 0, first, count);
    update.gradient_sum =
        pli_narrow(pli_reshape(update.gradient_sum, PLI_VALUES(pli_int(g, -1))), 0, first, count);
    pli_value *next = pli_where(update.applies, optimizer->apply(&update), update.weight);
    flat = pli_index_copy(flat, 0, pli_arange(first, pli_add(first, count)), next);
    for (int axis = 0; axis < pli_rank(weight); axis++) sizes[axis] = pli_dim(weight, axis);
    pli_assign(weight, pli_reshape(flat, pli_rank(weight), sizes));
}

static void update_group(pli_step *step, const trained_tensors *trained, int group,
                         tensor_update update) {
    const optimizer_def *optimizer = optimizer_of(step->request->state->optimizer);
    pli_value *hyperparameters[HYPERPARAMETER_COUNT] = {0};
    for (int which = 0; which < HYPERPARAMETER_COUNT; which++)
        if (optimizer->reads[which])
            hyperparameters[which] = hyperparameter(step, group, (pli_hyperparameter)which);
    update.hyperparameters = hyperparameters;
    for (int i = 0; i < trained->count; i++) {
        const parameter *item = trained->parameters[i];
        if (item->group != group) continue;
        update.weight = trained->weights[i];
        update.gradient_sum = trained->gradients[i];
        for (int m = 0; m < optimizer->moments; m++)
            update.moments[m] = pli_state(step->graph, item->moments[m], item->moment_type);
        if (step->request->state->sharded)
            update_part(optimizer, update, updated_part(step->request->state, item));
        else
            assign_if(update.applies, update.weight, optimizer->apply(&update));
    }
}

static pli_value *count_if(pli_step *step, counter_id which, pli_value *condition) {
    pli_value *count = step_counter(step, which);
    return pli_assign(count, pli_add(count, pli_cast(condition, PLI_I64)));
}

static void update_weights(pli_step *step, const trained_tensors *trained, pli_value *applies,
                           pli_value *scale) {
    tensor_update update = {.applies = applies,
                            .scale = scale,
                            .number = pli_cast(count_if(step, COUNTER_UPDATES, applies), PLI_F64)};
    for (int group = 0; group < step->request->state->group_count; group++)
        update_group(step, trained, group, update);
}

static void count_micro_batch(pli_step *step, pli_value *ends) {
    pli_value *count = step_counter(step, COUNTER_MICRO_BATCHES);
    pli_assign(count, zero_if(ends, pli_add(count, pli_int(step->graph, 1))));
    count_if(step, COUNTER_STEPS, ends);
}

static pli_value *outcome_of(pli_step *step, pli_value *finite, pli_value *ends,
                             pli_value *applies) {
    pli_value *ended =
        pli_where(applies, real(step, PLI_STEP_APPLIED), real(step, PLI_STEP_NO_TARGETS));
    return pli_where(finite, pli_where(ends, ended, real(step, PLI_STEP_COMPUTED)),
                     real(step, PLI_STEP_NOT_FINITE));
}

static void build_training(pli_step *step) {
    bool has_batch = step->request->kind == PLI_PROGRAM_TRAIN;
    pli_value *begins = begins_step(step);
    pli_value *ends = setting(step, ENDS_STEP, "bool", (step_input){.source = FROM_ENDS_STEP});
    trained_tensors trained = declare_trained(step);
    tally batch = {real(step, 0), real(step, 0)}, sums;
    if (has_batch) batch = accumulate_batch(step, &trained, begins);
    sums.loss = accumulate(begins, step_counter(step, COUNTER_LOSS_SUM), batch.loss);
    sums.targets = accumulate(begins, step_counter(step, COUNTER_TARGETS), batch.targets);

    pli_value *norm_of_sum = keep_sums(step, &trained, &sums, begins);
    pli_value *finite = is_finite(step, pli_add(pli_add(norm_of_sum, sums.loss), sums.targets));
    pli_value *applies = pli_and(pli_and(ends, finite), has_targets(step, sums));
    pli_value *norm = per_target(step, norm_of_sum, sums);
    update_weights(step, &trained, applies, per_target(step, clipping_factor(step, norm), sums));

    pli_value *keeps_updates = pli_and(finite, has_targets(step, batch));
    for (int i = 0; i < step->updates.count; i++)
        assign_if(keeps_updates, step->updates.items[i].state, step->updates.items[i].next);
    count_micro_batch(step, ends);
    output_results(step, outcome_of(step, finite, ends, applies), sums, batch, norm);
}

pli_status step_build(pli_step *step) {
    if (step->request->kind == PLI_PROGRAM_EVALUATE)
        build_evaluation(step);
    else
        build_training(step);
    if (step->out_of_memory) return FAIL(PLI_ERROR_MEMORY, "out of memory while building a step");
    return pli_graph_status(step->graph);
}
