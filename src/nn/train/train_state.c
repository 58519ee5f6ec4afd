/* Creating and freeing a train state, and adding its parameters. */
#include "nn/train/train_state.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "nn/train/optimizer.h"
#include "nn/train/replica.h"

#include <string.h>

const counter_def counter_defs[COUNTER_COUNT] = {
    [COUNTER_SEED] = {RESERVED "seed", PLI_I64},
    [COUNTER_STEPS] = {RESERVED "steps", PLI_I64},
    [COUNTER_UPDATES] = {RESERVED "updates", PLI_I64},
    [COUNTER_MICRO_BATCHES] = {RESERVED "micro_batches", PLI_I64},
    [COUNTER_LOSS_SUM] = {RESERVED "loss_sum", PLI_F64},
    [COUNTER_TARGETS] = {RESERVED "targets", PLI_F64},
};

pli_status state_check(const pli_train_state *state) {
    return state ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "the train state is NULL");
}

static pli_status set_up(pli_train_state *state, const pli_train_state_options *options) {
    state->owns_store = !options->store;
    state->store = options->store ? options->store : pli_store_new();
    state->private_store = pli_store_new();
    if (!state->store || !state->private_store) return PLI_ERROR_MEMORY;
    for (int i = 0; i < COUNTER_COUNT; i++) {
        pli_tensor view;
        const counter_def *def = &counter_defs[i];
        TRY(pli_store_zeros(state->private_store, def->name, def->dtype, 0, NULL));
        TRY(pli_store_view(state->private_store, def->name, &view));
        state->counters[i] = view.data;
    }
    state->counters[COUNTER_SEED]->integer = (int64_t)options->seed;
    state->optimizer = options->optimizer;
    state->structure = XXH3_128bits(&state->optimizer, sizeof state->optimizer);
    hyperparameters_reset(state);
    if (pli_communicator_ranks(options->communicator) == 1) return PLI_OK;
    state->communicator = options->communicator;
    state->sharded = options->shard_optimizer;
    state->replica = replica_new();
    return state->replica ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_train_state *pli_train_state_new(const pli_train_state_options *options) {
    pli_train_state_options chosen;
    if (options_read(&chosen, sizeof chosen, options, "pli_train_state_options")) return NULL;
    if (!optimizer_of(chosen.optimizer)) {
        pli_fail(PLI_ERROR_ARGUMENT, "%d is not an optimizer", (int)chosen.optimizer);
        return NULL;
    }
    pli_train_state *state = mem_zeroed(1, sizeof *state);
    if (state && set_up(state, &chosen) == PLI_OK) return state;
    pli_train_state_free(state);
    return NULL;
}

void pli_train_state_free(pli_train_state *state) {
    if (!state) return;
    if (state->owns_store) pli_store_free(state->store);
    pli_store_free(state->private_store);
    replica_free(state->replica);
    arena_free(&state->memory);
    mem_free(state);
}

pli_store *pli_train_state_store(const pli_train_state *state) {
    return state ? state->store : NULL;
}

/* ---- Names ---- */

static const parameter *find(const pli_train_state *state, const char *name) {
    for (int i = 0; name && i < state->parameters.count; i++)
        if (strcmp(state->parameters.items[i].name, name) == 0) return &state->parameters.items[i];
    return NULL;
}

const parameter *state_parameter(const pli_train_state *state, const char *name) {
    const parameter *found = find(state, name);
    if (!found)
        pli_fail(PLI_ERROR_ARGUMENT, "the train state has no parameter named %s",
                 name ? name : "NULL");
    return found;
}

static const char *keep(arena *memory, text_buffer *text) {
    const char *kept = text->failed ? NULL : arena_string(memory, text_string(text));
    text_free(text);
    return kept;
}

const char *joined_name(arena *memory, const char *first, const char *second) {
    text_buffer text = {0};
    text_printf(&text, "%s%s", first, second);
    return keep(memory, &text);
}

const char *type_name(arena *memory, const pli_tensor *tensor) {
    text_buffer text = {0};
    tensor_print_type(&text, tensor->dtype, tensor->rank, tensor->shape);
    return keep(memory, &text);
}

/* ---- Adding parameters ---- */

static pli_status check_addition(const pli_train_state *state, const char *name,
                                 const pli_parameter_options *options) {
    if (!name || !*name) return FAIL(PLI_ERROR_ARGUMENT, "a parameter needs a name");
    if (strncmp(name, RESERVED, strlen(RESERVED)) == 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: names that begin with " RESERVED " are reserved",
                    name);
    if (find(state, name))
        return FAIL(PLI_ERROR_ARGUMENT, "%s is in the train state already", name);
    if ((unsigned)options->role > PLI_MODEL_STATE)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %d is not a role", name, (int)options->role);
    if (options->group < 0 || options->group >= PLI_MAX_GROUPS)
        return FAIL(PLI_ERROR_ARGUMENT, "%s: group %d is outside 0 to %d", name, options->group,
                    PLI_MAX_GROUPS - 1);
    if (options->role == PLI_TRAINED && (state->counters[COUNTER_STEPS]->integer ||
                                         state->counters[COUNTER_MICRO_BATCHES]->integer))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s: training has begun; to train more, make a new state on the same store",
                    name);
    return PLI_OK;
}

static pli_status add_private(pli_train_state *state, const char *prefix, const char *name,
                              const pli_tensor *type, const char **private_name) {
    *private_name = joined_name(&state->memory, prefix, name);
    if (!*private_name) return PLI_ERROR_MEMORY;
    return pli_store_zeros(state->private_store, *private_name, type->dtype, type->rank,
                           type->shape);
}

static pli_status add_training_tensors(pli_train_state *state, parameter *added,
                                       const pli_tensor *type) {
    static const char *const prefixes[MAX_MOMENTS] = {RESERVED "first_moment/",
                                                      RESERVED "second_moment/"};
    if (!dtype_is_real(type->dtype))
        return FAIL(PLI_ERROR_ARGUMENT, "%s: %s cannot be trained; freeze it", added->name,
                    added->type);
    TRY(add_private(state, RESERVED "gradient/", added->name, type, &added->gradient));
    element_range part = updated_part(state, added);
    pli_tensor shard = {NULL, type->dtype, 1, &part.count, NULL};
    const pli_tensor *moment = state->sharded ? &shard : type;
    added->moment_type = type_name(&state->memory, moment);
    if (!added->moment_type) return PLI_ERROR_MEMORY;
    for (int i = 0; i < MAX_MOMENTS && i < optimizer_of(state->optimizer)->moments; i++)
        TRY(add_private(state, prefixes[i], added->name, moment, &added->moments[i]));
    return PLI_OK;
}

static pli_status store_parameter(pli_store *store, const parameter *added,
                                  const pli_tensor *initial) {
    pli_tensor view;
    if (initial) TRY(pli_store_set(store, added->name, initial, added->dtype));
    if (added->role != PLI_TRAINED) return PLI_OK;
    /* Viewing keeps it row-major, so that generating between steps does not pack it each time. */
    TRY(pli_store_view(store, added->name, &view));
    /* `view` stays usable below, as no program runs meanwhile. */
    pli_store_end_view(store, added->name);
    return view.dtype == added->dtype ? PLI_OK : store_parameter(store, added, &view);
}

static void extend_structure(pli_train_state *state, const parameter *added) {
    const uint64_t words[] = {state->structure.low64,
                              state->structure.high64,
                              XXH3_64bits(added->name, strlen(added->name)),
                              XXH3_64bits(added->type, strlen(added->type)),
                              added->role,
                              (uint64_t)added->group};
    state->structure = XXH3_128bits(words, sizeof words);
    if (added->group >= state->group_count) state->group_count = added->group + 1;
}

pli_status pli_train_state_add(pli_train_state *state, const char *name, const pli_tensor *initial,
                               const pli_parameter_options *options) {
    pli_parameter_options chosen;
    TRY(state_check(state));
    TRY(options_read(&chosen, sizeof chosen, options, "pli_parameter_options"));
    TRY(check_addition(state, name, &chosen));
    int64_t bytes;
    pli_tensor type = initial ? *initial : (pli_tensor){0};
    TRY(initial ? tensor_bytes(name, initial, &bytes)
                : pli_store_describe(state->store, name, &type));
    bool trained = chosen.role == PLI_TRAINED;
    if (trained && dtype_is_half(type.dtype)) type.dtype = PLI_F32;

    parameter added = {.name = arena_string(&state->memory, name),
                       .type = type_name(&state->memory, &type),
                       .role = chosen.role,
                       .group = trained ? chosen.group : 0,
                       .dtype = type.dtype,
                       .elements = pli_tensor_count(&type)};
    if (!added.name || !added.type) return PLI_ERROR_MEMORY;
    if (trained) TRY(add_training_tensors(state, &added, &type));
    if (!VEC_PUSH(&state->memory, &state->parameters, added)) return PLI_ERROR_MEMORY;
    /* The user's store changes last, since that cannot be taken back. */
    pli_status status = store_parameter(state->store, &added, initial);
    if (status == PLI_OK)
        extend_structure(state, &added);
    else
        state->parameters.count--;
    return status;
}

/* ---- Gradients and counts ---- */

pli_status pli_train_state_gradient(const pli_train_state *state, const char *name,
                                    pli_tensor *copy) {
    if (copy) *copy = (pli_tensor){0};
    TRY(state_check(state));
    if (!copy) return FAIL(PLI_ERROR_ARGUMENT, "the place for the gradient is NULL");
    const parameter *found = state_parameter(state, name);
    if (!found) return PLI_ERROR_ARGUMENT;
    if (found->role != PLI_TRAINED)
        return FAIL(PLI_ERROR_ARGUMENT, "%s is not trained, so it has no gradient", name);
    if (state->sharded && state->counters[COUNTER_MICRO_BATCHES]->integer == 0)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s: with a sharded optimizer, no rank has the whole gradient of a step", name);
    TRY(pli_store_get(state->private_store, found->gradient, copy));
    double targets = state->counters[COUNTER_TARGETS]->real;
    for (int64_t i = 0; i < found->elements; i++) {
        double sum = scalar_load(copy->data, copy->dtype, i).real;
        scalar_store(copy->data, copy->dtype, i, (scalar){.real = targets > 0 ? sum / targets : 0});
    }
    return PLI_OK;
}

void pli_train_state_discard_gradients(pli_train_state *state) {
    if (!state) return;
    state->counters[COUNTER_MICRO_BATCHES]->integer = 0;
    state->counters[COUNTER_LOSS_SUM]->real = 0;
    state->counters[COUNTER_TARGETS]->real = 0;
}

pli_status pli_train_state_get_info(const pli_train_state *state, pli_train_state_info *info) {
    TRY(state_check(state));
    pli_train_state_info ours = {.steps = state->counters[COUNTER_STEPS]->integer,
                                 .updates = state->counters[COUNTER_UPDATES]->integer,
                                 .micro_batches = state->counters[COUNTER_MICRO_BATCHES]->integer};
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        int64_t bytes = item->elements * (int64_t)pli_dtype_size(item->dtype);
        pli_weight_info held = {.size = sizeof held};
        pli_store_get_weight_info(state->store, item->name, &held);
        ours.parameter_bytes += held.quantization ? held.bytes : bytes;
        if (item->role != PLI_TRAINED) continue;
        ours.trained_elements += item->elements;
        ours.gradient_bytes += bytes;
        ours.optimizer_bytes += updated_part(state, item).count *
                                (int64_t)pli_dtype_size(item->dtype) *
                                optimizer_of(state->optimizer)->moments;
    }
    ours.bytes = ours.parameter_bytes + ours.gradient_bytes + ours.optimizer_bytes;
    return options_write(info, &ours, sizeof ours, "pli_train_state_info");
}
