/* Objectives, and what a loss function can ask of the step that it builds. */
#include "nn/train/step.h"

#include "base/memory.h"
#include "base/tensor.h"

#include <stdatomic.h>
#include <string.h>

pli_objective *pli_objective_new(pli_loss_function *loss, void *context) {
    static _Atomic uint64_t made;
    if (!loss) {
        pli_fail(PLI_ERROR_ARGUMENT, "the loss function is NULL");
        return NULL;
    }
    pli_objective *objective = mem_alloc(sizeof *objective);
    if (objective) *objective = (pli_objective){++made, loss, context};
    return objective;
}

void pli_objective_free(pli_objective *objective) { mem_free(objective); }

pli_graph *pli_step_graph(const pli_step *step) { return step ? step->graph : NULL; }

bool pli_step_is_training(const pli_step *step) {
    return step && step->request->kind == PLI_PROGRAM_TRAIN;
}

bool step_allocated(pli_step *step, bool succeeded) {
    if (succeeded) return true;
    step->out_of_memory = true;
    pli_graph_fail(step->graph, "out of memory");
    return false;
}

pli_value *step_feed(pli_step *step, pli_value *input, step_input source) {
    compiled_step *compiled = step->compiled;
    return input && step_allocated(step, VEC_PUSH(&compiled->memory, &compiled->inputs, source))
               ? input
               : NULL;
}

/* ---- Fields ---- */

const pli_field *batch_field(const pli_batch *batch, const char *name) {
    for (int i = 0; name && i < batch->field_count; i++)
        if (strcmp(batch->fields[i].name, name) == 0) return &batch->fields[i];
    return NULL;
}

bool pli_step_has_field(const pli_step *step, const char *name) {
    return step && batch_field(&step->request->batch, name);
}

/* Makes `input` the batch's field of that name. */
static pli_value *feed_field(pli_step *step, const char *name, const char *type, pli_value *input) {
    if (!input) return NULL;
    const pli_field *field = batch_field(&step->request->batch, name);
    if (!field) return pli_graph_fail(step->graph, "the batch has no field named %s", name);
    if (field->tensor.dtype != pli_dtype_of(input) || field->tensor.rank != pli_rank(input)) {
        const char *given = type_name(&step->memory, &field->tensor);
        if (!step_allocated(step, given)) return NULL;
        return pli_graph_fail(step->graph, "%s: expected %s, got %s", name, type ? type : "i64",
                              given);
    }
    declared_field declared = {field, type ? arena_string(&step->memory, type) : NULL, input};
    step_input source = {FROM_FIELD, .field = arena_string(&step->compiled->memory, name)};
    if (!step_allocated(step, source.field && (declared.type || !type) &&
                                  VEC_PUSH(&step->memory, &step->fields, declared)))
        return NULL;
    return step_feed(step, input, source);
}

pli_value *pli_step_field(pli_step *step, const char *name, const char *type) {
    if (!step) return NULL;
    const pli_field *field = batch_field(&step->request->batch, name);
    for (int i = 0; type && i < step->fields.count; i++) {
        const declared_field *old = &step->fields.items[i];
        if (old->field == field && old->type && strcmp(old->type, type) == 0) return old->value;
    }
    return feed_field(step, name, type, pli_input(step->graph, name, type));
}

pli_value *pli_step_size_field(pli_step *step, const char *name, int64_t min, int64_t max) {
    return step ? feed_field(step, name, NULL, pli_size(step->graph, name, min, max)) : NULL;
}

/* ---- State ---- */

pli_value *pli_step_parameter(pli_step *step, const char *name) {
    if (!step) return NULL;
    const parameter *found = state_parameter(step->request->state, name);
    return found ? pli_state(step->graph, name, found->type)
                 : pli_graph_fail(step->graph, "%s", pli_last_error());
}

void pli_step_update(pli_step *step, const char *name, pli_value *next) {
    pli_value *state = pli_step_parameter(step, name);
    if (!state) return;
    const parameter *found = state_parameter(step->request->state, name);
    if (found->role != PLI_MODEL_STATE)
        pli_graph_fail(step->graph, "%s cannot be updated: its role is not PLI_MODEL_STATE", name);
    else if (pli_graph_of(next) != step->graph || pli_rank(next) != pli_rank(state))
        pli_graph_fail(step->graph, "%s: the update must be a value of this graph, shaped as %s",
                       name, found->type);
    else
        step_allocated(step, VEC_PUSH(&step->memory, &step->updates,
                                      (model_update){state, pli_cast(next, found->dtype)}));
}

pli_value *step_counter(pli_step *step, counter_id which) {
    const counter_def *def = &counter_defs[which];
    return pli_state(step->graph, def->name, pli_dtype_name(def->dtype));
}

/* Derives a random key from the seed, the step's number and a stream. Micro-batches use streams 0
 * and up, and the step as a whole uses -1. */
static pli_value *key_of_stream(pli_step *step, pli_value *stream) {
    pli_value *seed = step_counter(step, COUNTER_SEED);
    return pli_random_bits(pli_random_bits(seed, step_counter(step, COUNTER_STEPS)), stream);
}

pli_value *pli_step_batch_key(pli_step *step) {
    if (!step) return NULL;
    const pli_communicator *ranks = step->request->state->communicator;
    pli_value *stream = step_counter(step, COUNTER_MICRO_BATCHES);
    if (ranks)
        stream = pli_add(pli_mul(stream, pli_int(step->graph, pli_communicator_ranks(ranks))),
                         pli_int(step->graph, pli_communicator_rank(ranks)));
    return key_of_stream(step, stream);
}

pli_value *pli_step_key(pli_step *step) {
    return step ? key_of_stream(step, pli_int(step->graph, -1)) : NULL;
}

/* ---- Results ---- */

static bool check_scalar(pli_step *step, const pli_value *x, const char *what) {
    if (pli_graph_of(x) != step->graph)
        return pli_graph_fail(step->graph, "%s %s", what,
                              x ? "belongs to another graph" : "is NULL");
    return pli_rank(x) == 0 ||
           pli_graph_fail(step->graph, "%s must be a scalar, but has rank %d", what, pli_rank(x));
}

void pli_step_set_targets(pli_step *step, pli_value *count) {
    if (step && check_scalar(step, count, "the count of targets")) step->targets = count;
}

void pli_step_statistic(pli_step *step, const char *name, pli_value *x) {
    if (!step) return;
    pli_output(step->graph, name, x);
    if (!name) return;
    compiled_step *compiled = step->compiled;
    const char *kept = arena_string(&compiled->memory, name);
    step_allocated(step, kept && VEC_PUSH(&compiled->memory, &compiled->statistics, kept));
}

pli_value *step_build_loss(pli_step *step) {
    const pli_objective *objective = step->request->objective;
    step->targets = pli_int(step->graph, 1);
    pli_value *loss = objective->loss(step, objective->context);
    if (!check_scalar(step, loss, "the loss")) return NULL;
    if (dtype_is_real(pli_dtype_of(loss))) return loss;
    return pli_graph_fail(step->graph, "the loss must be a real number, not %s",
                          pli_dtype_name(pli_dtype_of(loss)));
}
