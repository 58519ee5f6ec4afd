/* Exporting a training step as a program, and its state as a safetensors file. */
#include "base/error.h"
#include "base/memory.h"
#include "nn/files/checksummed_file.h"
#include "nn/train/optimizer.h"
#include "nn/train/step_key.h"

#include <string.h>

typedef struct {
    tensor_list all;
    VEC(pli_tensor) copies;
} state_file;

/* A frozen tensor is copied, because a view would unpack it permanently. */
static pli_status list_stored(state_file *file, pli_store *store, const char *name, bool frozen) {
    pli_tensor tensor;
    TRY(frozen ? pli_store_get(store, name, &tensor)
               : tensor_list_view(&file->all, store, name, &tensor));
    if (frozen && !VEC_PUSH(&file->all.memory, &file->copies, tensor)) {
        pli_tensor_free(&tensor);
        return PLI_ERROR_MEMORY;
    }
    return tensor_list_add(&file->all, name, tensor);
}

static pli_status list_settings(tensor_list *all, const pli_train_state *state) {
    static const bool ends_step = true;
    for (int group = 0; group < state->group_count; group++)
        for (int which = 0; which < HYPERPARAMETER_COUNT; which++) {
            if (which == PLI_CLIP_NORM ? group > 0 : !optimizer_of(state->optimizer)->reads[which])
                continue;
            const double *value = &state->hyperparameters[group][which];
            TRY(tensor_list_add(all, hyperparameter_port(&all->memory, group, which),
                                (pli_tensor){.data = (void *)value, .dtype = PLI_F64}));
        }
    return tensor_list_add(all, ENDS_STEP,
                           (pli_tensor){.data = (void *)&ends_step, .dtype = PLI_BOOL});
}

static pli_status list_state(state_file *file, const pli_train_state *state) {
    for (int i = 0; i < state->parameters.count; i++) {
        const parameter *item = &state->parameters.items[i];
        TRY(list_stored(file, state->store, item->name, item->role == PLI_FROZEN));
        if (item->gradient) TRY(list_stored(file, state->private_store, item->gradient, false));
        for (int m = 0; m < MAX_MOMENTS && item->moments[m]; m++)
            TRY(list_stored(file, state->private_store, item->moments[m], false));
    }
    for (int i = 0; i < COUNTER_COUNT; i++)
        TRY(list_stored(file, state->private_store, counter_defs[i].name, false));
    return list_settings(&file->all, state);
}

static pli_status write_state(const pli_train_state *state, const char *path) {
    state_file file = {0};
    pli_status status = list_state(&file, state);
    if (status == PLI_OK)
        status = pli_tensor_file_write(path, file.all.names.count, file.all.names.items,
                                       file.all.tensors.items);
    for (int i = 0; i < file.copies.count; i++) pli_tensor_free(&file.copies.items[i]);
    tensor_list_free(&file.all);
    return status;
}

static pli_status write_program(const step_request *request, const char *path,
                                const pli_export_options *options) {
    compiled_step ports = {0};
    pli_step step = {.request = request, .compiled = &ports, .graph = pli_graph_new()};
    pli_status status = step.graph ? step_build(&step) : PLI_ERROR_MEMORY;
    if (status == PLI_OK) status = pli_export(step.graph, path, options);
    pli_graph_free(step.graph);
    arena_free(&step.memory);
    compiled_step_free(&ports);
    return status;
}

pli_status pli_export_train_step(const pli_train_state *state, const pli_objective *objective,
                                 const pli_batch *batch, const char *path, const char *state_path,
                                 const pli_export_options *options) {
    step_request request;
    TRY(step_request_fill(&request, state, objective, batch, PLI_PROGRAM_TRAIN));
    TRY(step_check_fields(&request.batch));
    if (state->communicator)
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "a step of several ranks cannot be exported; load a checkpoint in one process");
    if (path && state_path && strcmp(path, state_path) == 0)
        return FAIL(PLI_ERROR_ARGUMENT, "%s cannot hold both the step and its state", path);
    request.exported = true;
    TRY(write_program(&request, path, options));
    return state_path ? write_state(state, state_path) : PLI_OK;
}
