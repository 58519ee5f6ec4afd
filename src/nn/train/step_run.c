/* Running a cached step on a state. */
#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "nn/train/replica.h"
#include "nn/train/step_cache.h"

typedef struct {
    step_request request;
    bool begins_step, ends_step;
} step_call;

static pli_status gather_inputs(step_call *call, const compiled_step *step, pli_tensor *inputs) {
    for (int i = 0; i < step->inputs.count; i++) {
        const step_input *input = &step->inputs.items[i];
        if (input->source == FROM_FIELD) {
            const pli_field *field = batch_field(&call->request.batch, input->field);
            if (!field)
                return FAIL(PLI_ERROR_ARGUMENT, "the batch has no field named %s", input->field);
            inputs[i] = field->tensor;
        } else if (input->source == FROM_HYPERPARAMETER) {
            const double *value = &call->request.state->hyperparameters[input->group][input->which];
            inputs[i] = (pli_tensor){.data = (void *)value, .dtype = PLI_F64};
        } else {
            bool *flag = input->source == FROM_BEGINS_STEP ? &call->begins_step : &call->ends_step;
            inputs[i] = (pli_tensor){.data = flag, .dtype = PLI_BOOL};
        }
    }
    return PLI_OK;
}

/* The stores are attached for one call only, since a state may be freed before the cache. */
static pli_status run_on_state(pli_runner *runner, step_call *call, const compiled_step *step,
                               pli_tensor *inputs, pli_tensor *outputs) {
    const pli_train_state *state = call->request.state;
    TRY(gather_inputs(call, step, inputs));
    pli_exchange_handler handler = {.size = sizeof handler};
    if (state->replica && call->request.kind != PLI_PROGRAM_EVALUATE)
        TRY(replica_prepare(state, call->ends_step, &handler));
    TRY(pli_runner_set_exchange_handler(runner, &handler));
    pli_status status = pli_runner_attach(runner, state->private_store);
    if (status == PLI_OK) status = pli_runner_attach(runner, state->store);
    if (status == PLI_OK)
        status = pli_run(runner, step->program, step->inputs.count, inputs,
                         step->statistics.count + RESULT_COUNT, outputs);
    pli_runner_detach(runner, state->private_store);
    pli_runner_detach(runner, state->store);
    return status;
}

/* Takes ownership of the outputs. */
static pli_step_result read_outputs(const compiled_step *step, pli_tensor *outputs,
                                    pli_field *statistics) {
    int count = step->statistics.count;
    for (int i = 0; i < count; i++)
        statistics[i] = (pli_field){step->statistics.items[i], outputs[i]};
    double values[RESULT_COUNT];
    for (int i = 0; i < RESULT_COUNT; i++) {
        values[i] = *(const double *)outputs[count + i].data;
        pli_tensor_free(&outputs[count + i]);
    }
    return (pli_step_result){.outcome = (pli_step_outcome)values[RESULT_OUTCOME],
                             .loss = values[RESULT_LOSS],
                             .targets = values[RESULT_TARGETS],
                             .batch_loss = values[RESULT_BATCH_LOSS],
                             .batch_targets = values[RESULT_BATCH_TARGETS],
                             .gradient_norm = values[RESULT_GRADIENT_NORM],
                             .statistic_count = count,
                             .statistics = statistics};
}

static pli_status run_compiled(pli_step_cache *cache, step_call *call, const compiled_step *step,
                               pli_step_result *result) {
    size_t inputs = (size_t)step->inputs.count, statistic_count = (size_t)step->statistics.count;
    pli_tensor *ports = mem_zeroed(inputs + statistic_count + RESULT_COUNT, sizeof *ports);
    pli_field *statistics = mem_zeroed(statistic_count, sizeof *statistics);
    pli_status status = ports && statistics
                            ? run_on_state(cache->runner, call, step, ports, ports + inputs)
                            : PLI_ERROR_MEMORY;
    if (status == PLI_OK) {
        *result = read_outputs(step, ports + inputs, statistics);
        step_cache_keep_statistics(cache, step->statistics.count, statistics);
        cache->positions += (double)call->request.batch.positions;
        cache->padding += (double)call->request.batch.padding;
    } else {
        mem_free(statistics);
    }
    mem_free(ports);
    return status;
}

static pli_status write_result(pli_step_result *result, const pli_step_result *ours) {
    return result ? options_write(result, ours, sizeof *ours, "pli_step_result") : PLI_OK;
}

static pli_status run(pli_step_cache *cache, const pli_train_state *state,
                      const pli_objective *objective, const pli_batch *batch, pli_step_program kind,
                      bool ends_step, pli_step_result *result) {
    step_call call = {.ends_step = ends_step};
    pli_step_result ours = {0};
    cache_entry *entry;
    TRY(step_request_read(&call.request, cache, state, objective, batch, kind));
    TRY(write_result(result, &ours)); /* a bad size is refused before the state changes */
    int64_t misses = cache->counts.misses;
    TRY(step_cache_find(cache, &call.request, &entry));
    call.begins_step = state->counters[COUNTER_MICRO_BATCHES]->integer == 0;
    pli_status status = run_compiled(cache, &call, &entry->step, &ours);
    if (status == PLI_OK) return write_result(result, &ours);
    if (entry->key.named) {
        pli_fail(status, "%s: %s", text_string(&entry->key.shapes), pli_last_error());
        /* A refused batch must not decide which shapes its key stands for. */
        if (cache->counts.misses > misses) step_cache_remove(cache, entry);
    }
    return status;
}

static pli_status end_step(pli_step_cache *cache, pli_train_state *state,
                           const pli_objective *objective, const pli_batch *batch,
                           pli_step_program kind, pli_step_result *result) {
    TRY(state_check(state));
    int64_t updates = state->counters[COUNTER_UPDATES]->integer;
    pli_status status = run(cache, state, objective, batch, kind, true, result);
    if (!state->replica) return status;
    return replica_conclude(state, status, state->counters[COUNTER_UPDATES]->integer > updates);
}

pli_status pli_train_step(pli_step_cache *cache, pli_train_state *state,
                          const pli_objective *objective, const pli_batch *batch,
                          pli_step_result *result) {
    return end_step(cache, state, objective, batch, PLI_PROGRAM_TRAIN, result);
}

pli_status pli_compute_gradients(pli_step_cache *cache, pli_train_state *state,
                                 const pli_objective *objective, const pli_batch *batch,
                                 pli_step_result *result) {
    return run(cache, state, objective, batch, PLI_PROGRAM_TRAIN, false, result);
}

pli_status pli_apply_gradients(pli_step_cache *cache, pli_train_state *state,
                               pli_step_result *result) {
    return end_step(cache, state, NULL, NULL, PLI_PROGRAM_APPLY, result);
}

pli_status pli_evaluate_loss(pli_step_cache *cache, const pli_train_state *state,
                             const pli_objective *objective, const pli_batch *batch,
                             pli_step_result *result) {
    return run(cache, state, objective, batch, PLI_PROGRAM_EVALUATE, false, result);
}
