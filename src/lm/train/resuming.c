/* Restoring a run's adapter, its length and its caller's note. The names of a checkpoint's tensors
 * are those of docs/reference/training.md. */
#include "lm/train/resuming.h"

#include "base/file.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/tensor.h"
#include "lm/load/adapter_files.h"
#include "lm/models/adapter.h"
#include "lm/train/run_folder.h"
#include "lm/train/schedule.h"

#include <inttypes.h>
#include <math.h>

void resuming_drop_adapter_beside(pli_model *model) {
    struct stat source;
    if (!adapter_is_present(model) || !model->folder || stat(model->folder, &source) != 0 ||
        !file_is_same(&model->adapter_folder, &source))
        return;
    adapter_remove(model);
    model_forget_program(model);
}

/* Lists the modules for which the checkpoint holds this part of an adapter. */
static pli_status list_modules(text_buffer *names, const weight_table *table, adapter_part part,
                               const char *path) {
    pli_tensor_file *file = pli_tensor_file_open(path);
    if (!file) return pli_last_status();
    for (int i = 0; i < table->uses.count; i++) {
        model_weight *weight = table->uses.items[i];
        adapter_tensor tensor = weight_adapter_tensor(table, weight, part);
        if (!tensor.shared && pli_tensor_file_has(file, tensor.stored.text))
            text_printf(names, "%s%s", names->length ? "," : "", weight->spec.module);
    }
    pli_tensor_file_free(file);
    return names->failed ? mem_fail(names->length) : PLI_OK;
}

/* The adapter's values are loaded later, with the rest of the checkpoint. */
static pli_status add_adapter(pli_model *model, const pli_train_options *options,
                              const saved_note *saved) {
    pli_adapter_options adapter;
    TRY(options_read(&adapter, sizeof adapter, options->adapter, "pli_adapter_options"));
    adapter.size = sizeof adapter;
    if (!adapter.rank) adapter.rank = saved->adapter.rank;
    if (!adapter.alpha) adapter.alpha = saved->adapter.alpha;
    if (!adapter.dropout && !(options->given & PLI_GIVEN_ADAPTER_DROPOUT))
        adapter.dropout = saved->adapter.dropout;
    adapter.ensure_weight_tying |= saved->adapter.ensure_weight_tying;
    text_buffer targets = {0}, copies = {0};
    pli_status status = list_modules(&targets, &model->weights, LORA_A, saved->path);
    if (status == PLI_OK)
        status = list_modules(&copies, &model->weights, ADAPTER_COPY, saved->path);
    if (!adapter.targets) adapter.targets = targets.bytes;
    if (!adapter.modules_to_save) adapter.modules_to_save = copies.bytes;
    if (status == PLI_OK) status = pli_model_add_adapter(model, &adapter);
    text_free(&targets);
    text_free(&copies);
    return status;
}

pli_status resuming_adapt(pli_model *model, const pli_train_options *options,
                          const saved_note *saved) {
    if (options->adapter) return add_adapter(model, options, saved);
    if (!saved->adapter.rank || adapter_is_present(model)) return PLI_OK;
    if (folder_holds(options->folder, ADAPTER_CONFIG))
        return pli_model_load_adapter(model, options->folder);
    /* A new adapter may differ from one that was loaded, which an older note would not show. */
    if (saved->options.steps.set || saved->options.epochs)
        return add_adapter(model, options, saved);
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s trained an adapter of rank %d, and does not record all its settings; give "
                "that adapter again",
                saved->path, saved->adapter.rank);
}

static pli_status read_first(pli_tensor_file *file, const char *name, pli_dtype dtype,
                             scalar *value) {
    pli_tensor tensor;
    TRY(pli_tensor_file_get(file, name, &tensor));
    if (tensor.dtype != dtype || pli_tensor_count(&tensor) == 0)
        return FAIL(PLI_ERROR_FORMAT, "the checkpoint is damaged: %s has the wrong type", name);
    *value = scalar_load(tensor.data, dtype, 0);
    return PLI_OK;
}

pli_status resuming_check_length(const saved_note *saved, int64_t records) {
    pli_train_options own = saved->options;
    if (own.steps.set || own.epochs || own.batch_size < 1 || own.accumulate < 1) return PLI_OK;
    pli_tensor_file *file = pli_tensor_file_open(saved->path);
    if (!file) return pli_last_status();
    scalar done = {0}, rate = {0};
    pli_status status = read_first(file, "pliant/steps", PLI_I64, &done);
    if (status == PLI_OK) status = read_first(file, "pliant/hyperparameters", PLI_F64, &rate);
    pli_tensor_file_free(file);
    TRY(status);

    own.epochs = 1;
    int64_t steps = schedule_steps(&own, records);
    if (done.integer <= 0 ||
        (done.integer <= steps &&
         fabs(schedule_rate(&own, done.integer - 1, steps) - rate.real) <= 1e-8 * rate.real))
        return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%s is at step %" PRId64 " of a run that was not one epoch long, and does not "
                "record its length; give the steps or epochs again",
                saved->path, done.integer);
}

char *pli_train_note(const char *folder, bool *has_adapter) {
    run_folder found = {0};
    saved_note saved = {0};
    text_buffer text = {0};
    pli_status status = folder ? run_folder_find(&found, folder, true)
                               : FAIL(PLI_ERROR_ARGUMENT, "pli_train_note: the folder is NULL");
    if (status == PLI_OK) status = saved_note_read(&saved, run_folder_resumed(&found));
    if (status == PLI_OK) text_add(&text, saved.options.note ? saved.options.note : "");
    if (has_adapter) *has_adapter = saved.adapter.rank > 0;
    saved_note_free(&saved);
    return status == PLI_OK ? text_take(&text) : NULL;
}
