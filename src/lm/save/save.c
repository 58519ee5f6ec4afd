/* Saving a model for transformers, or its adapter for peft, straight from the store. */
#include "lm/save/save.h"

#include "base/file.h"
#include "base/memory.h"
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/load/model_text.h"
#include "lm/load/new_task.h"
#include "lm/load/packed_file.h"
#include "lm/load/weight_files.h"
#include "lm/models/adapter.h"
#include "lm/models/ownership.h"
#include "lm/models/weight_formats.h"
#include "lm/network/custom.h"
#include "lm/save/sentence_save.h"

#include <string.h>

/* ---- Settings ---- */

/* transformers infers an unnamed class from config.json, which an adapter's folder lacks. */
static pli_status name_tokenizer_class(const pli_model *model, aux_files *files) {
    const char *usual = model->config.family->absent.tokenizer_class;
    if (!usual || !aux_files_find(files, TOKENIZER_CONFIG)) return PLI_OK;
    json_t *settings;
    TRY(aux_files_get_json(files, TOKENIZER_CONFIG, &settings));
    pli_status status = PLI_OK;
    if (!settings_value(settings, "tokenizer_class")) {
        bool named = json_object_set_new(settings, "tokenizer_class", json_string(usual)) == 0;
        status = aux_files_put_json(files, TOKENIZER_CONFIG, named ? json_incref(settings) : NULL);
    }
    json_decref(settings);
    return status;
}

/* The class that transformers has for the head. False if memory ran out. */
static bool describe_head(const pli_model *model, json_t *config) {
    const char *stem = new_task_class_stem(model->config.family);
    bool classifies = model->config.task == TASK_CLASSIFIER;
    const char *ending = classifies ? "ForSequenceClassification" : "Model";
    if (stem && json_object_set_new(config, "architectures", json_pack("[s+]", stem, ending)) != 0)
        return false;
    if (classifies) json_object_del(config, "num_labels");
    return !classifies || classifier_describe(model, config);
}

static pli_status put_labels(const pli_model *model, aux_files *files) {
    json_t *labels = json_pack("{si}", "version", ADAPTER_LABELS_VERSION);
    if (classifier_describe(model, labels))
        return aux_files_put_json(files, ADAPTER_LABELS, labels);
    json_decref(labels);
    return mem_fail(sizeof(json_t));
}

static pli_status update_config(const pli_model *model, aux_files *files, bool packed) {
    json_t *config;
    TRY(aux_files_get_json(files, MODEL_CONFIG, &config));
    settings_file text_part = {.root = config, .path = MODEL_CONFIG};
    multimodal_unwrap(&text_part);
    config = text_part.root;
    pli_dtype dtype = weight_table_dtype(&model->weights);
    const char *name = dtype == PLI_F32 ? "float32" : dtype == PLI_BF16 ? "bfloat16" : "float16";
    /* Version 4 of transformers reads the second key. */
    json_t *changes =
        json_pack("{ss ss sb si}", "dtype", name, "torch_dtype", name, "tie_word_embeddings",
                  model->config.tied, "vocab_size", model->config.vocabulary);
    json_object_del(config, WEIGHTS_NAME_KEY);
    json_object_del(config, WRAPPER_KEY);
    /* Packed weights stand in for the checkpoint itself, so adapters must suit both. */
    const multimodal_wrapper *wrapper = packed ? model->config.wrapper : NULL;
    bool lost_head = model->config.family->encoder && model->config.task == TASK_TRUNK;
    if (json_object_update_new(config, changes) == 0 && text_part.status == PLI_OK &&
        (!wrapper ||
         json_object_set_new(config, WRAPPER_KEY, json_string(wrapper->model_type)) == 0) &&
        (!(model->retasked.changed || lost_head) || describe_head(model, config)))
        return aux_files_put_json(files, MODEL_CONFIG, config);
    json_decref(config);
    return mem_fail(sizeof(json_t));
}

/* Gathers every file but the weights, so that a fault in one changes nothing. */
static pli_status prepare_files(const pli_model *model, const char *folder, aux_files *files) {
    TRY(model_text_gather(model, files));
    TRY(sentence_save_gather(model, files));
    if (!adapter_is_present(model))
        return aux_files_find(files, MODEL_CONFIG) || custom_definition(&model->config)
                   ? PLI_OK
                   : FAIL(PLI_ERROR_IO, "%s no longer has its " MODEL_CONFIG, model->folder);
    TRY(name_tokenizer_class(model, files));
    if (model->config.task == TASK_CLASSIFIER) TRY(put_labels(model, files));
    TRY(base_model_leave_hint(&model->base, folder, files));
    return aux_files_put_json(files, ADAPTER_CONFIG, adapter_describe(model));
}

static pli_status write_file(pli_model *model, const char *folder, const pli_file *file) {
    char path[PATH_MAX];
    file_draft draft;
    TRY(path_print(path, "%s/%s", folder, file->name));
    TRY(path_make_parents(path));
    TRY(save_reserve_note(model));
    TRY(file_draft_open(&draft, path));
    fwrite(file->bytes, 1, file->length, draft.stream);
    TRY(file_draft_commit(&draft));
    save_note_file(model, path);
    return PLI_OK;
}

/* The configuration goes last, since it is what makes the folder a model or an adapter. */
static pli_status write_files(pli_model *model, const char *folder, const aux_files *files) {
    const pli_file *config = aux_files_find(files, MODEL_CONFIG);
    const pli_file *last =
        adapter_is_present(model) ? aux_files_find(files, ADAPTER_CONFIG) : config;
    for (int i = 0; i < files->files.count; i++) {
        const pli_file *file = &files->files.items[i];
        if (file != config && file != last) TRY(write_file(model, folder, file));
    }
    return write_file(model, folder, last);
}

/* ---- Weights ---- */

typedef struct {
    arena memory;
    VEC(const char *) names, stored; /* in the file, and in the store */
    VEC(pli_tensor) views;
} tensor_list;

static pli_status list_tensor(tensor_list *list, pli_store *store, const char *stored,
                              const char *name) {
    const char *copies[] = {arena_string(&list->memory, stored), arena_string(&list->memory, name)};
    if (!copies[0] || !copies[1] || !VEC_PUSH(&list->memory, &list->stored, copies[0]) ||
        !VEC_PUSH(&list->memory, &list->names, copies[1]))
        return PLI_ERROR_MEMORY;
    pli_tensor view;
    TRY(pli_store_view(store, stored, &view));
    if (VEC_PUSH(&list->memory, &list->views, view)) return PLI_OK;
    pli_store_end_view(store, stored);
    return PLI_ERROR_MEMORY;
}

/* peft wants the head's tensors even where they are the embedding's. */
static pli_status list_adapter(tensor_list *list, const weight_table *table) {
    adapter_tensor tensor;
    for (int place = 0; weight_table_next_adapter_tensor(table, &place, &tensor);) {
        TRY(list_tensor(list, table->store, tensor.stored.text, tensor.key.text));
        if (!tensor.shared || tensor.part == ADAPTER_COPY) continue;
        int64_t *layout = ARENA_NEW(&list->memory, int64_t, 4);
        if (!layout) return PLI_ERROR_MEMORY;
        memcpy(layout, (int64_t[]){tensor.shape[0], tensor.shape[1], 1, tensor.shape[0]},
               4 * sizeof *layout);
        pli_tensor *transposed = &list->views.items[list->views.count - 1];
        transposed->shape = layout;
        transposed->strides = layout + 2;
    }
    return PLI_OK;
}

/* Files have a tensor for each expert. Each is a part of its own view of the stack. */
static pli_status list_experts(tensor_list *list, pli_store *store, const weight_spec *stack) {
    int64_t *shape = ARENA_NEW(&list->memory, int64_t, 2);
    if (!shape) return PLI_ERROR_MEMORY;
    shape[0] = stack->shape[0] / stack->stacked;
    shape[1] = stack->shape[1];
    for (int expert = 0; expert < stack->stacked; expert++) {
        TRY(list_tensor(list, store, stack->name, weight_part_name(stack, expert).text));
        pli_tensor *part = &list->views.items[list->views.count - 1];
        part->data = (char *)part->data +
                     (size_t)(expert * shape[0] * shape[1]) * pli_dtype_size(part->dtype);
        part->shape = shape;
    }
    return PLI_OK;
}

static pli_status list_tensors(tensor_list *list, const pli_model *model,
                               const sentence_module *module) {
    const weight_table *table = &model->weights;
    if (!module && adapter_is_present(model)) return list_adapter(list, table);
    for (int i = 0; i < table->weights.count; i++) {
        const weight_spec *spec = &table->weights.items[i]->spec;
        if (sentence_module_of(&model->sentence, spec->name) != module) continue;
        const char *in_file = spec->name + (module ? strlen(module->folder) + 1 : 0);
        TRY(spec->stacked ? list_experts(list, table->store, spec)
                          : list_tensor(list, table->store, spec->name, in_file));
    }
    return PLI_OK;
}

/* The file of a module of sentence-transformers, or if that is NULL, the model's or the adapter's.
 */
static pli_status write_tensor_file(pli_model *model, const char *folder,
                                    const sentence_module *module) {
    const weight_table *table = &model->weights;
    char path[PATH_MAX];
    TRY(module ? path_print(path, "%s/%s/" WEIGHTS_SINGLE, folder, module->folder)
               : path_print(path, "%s/%s", folder,
                            adapter_is_present(model) ? ADAPTER_WEIGHTS : WEIGHTS_SINGLE));
    TRY(path_make_parents(path));
    TRY(save_reserve_note(model));
    tensor_list list = {0};
    pli_status status = list_tensors(&list, model, module);
    if (status == PLI_OK)
        status = pli_tensor_file_write(path, list.names.count, list.names.items, list.views.items);
    for (int i = 0; i < list.views.count; i++)
        pli_store_end_view(table->store, list.stored.items[i]);
    arena_free(&list.memory);
    if (status == PLI_OK) save_note_file(model, path);
    return status;
}

static pli_status write_tensors(pli_model *model, const char *folder) {
    for (int i = 0; i < model->sentence.modules.count; i++) {
        const sentence_module *module = &model->sentence.modules.items[i];
        if (sentence_module_has_weights(module)) TRY(write_tensor_file(model, folder, module));
    }
    return write_tensor_file(model, folder, NULL);
}

/* ---- Saving ---- */

typedef struct {
    bool packed, overwrite;
} save_mode;

static pli_status write_folder(pli_model *model, const char *folder, save_mode mode,
                               aux_files *files) {
    bool adapter = adapter_is_present(model);
    TRY(save_make_folder(model, folder));
    pli_status status = save_check_folder(model, folder, adapter);
    bool is_taken = status == PLI_ERROR_ARGUMENT;
    if (is_taken && !mode.overwrite)
        return FAIL(status,
                    "%s; save to another folder, or replace it with overwrite=True "
                    "(pli_model_save_over in C)",
                    pli_last_error());
    if (!is_taken) TRY(status);
    TRY(prepare_files(model, folder, files));
    TRY(mode.packed ? packed_file_write(&model->weights, folder, PACKED_PART_BYTES)
                    : write_tensors(model, folder));
    /* This follows the writing, which decodes quantised weights and so changes their dtype. */
    if (!adapter) TRY(update_config(model, files, mode.packed));
    TRY(save_remove_stale(model, folder, files, is_taken));
    TRY(write_files(model, folder, files));
    return !adapter && model->changed ? base_model_at(&model->base, &model->memory, folder)
                                      : PLI_OK;
}

static pli_status save(pli_model *model, const char *folder, save_mode mode) {
    aux_files files = {0};
    pli_status status = write_folder(model, folder, mode, &files);
    aux_files_free(&files);
    return status;
}

pli_status pli_model_save(pli_model *model, const char *folder) {
    TRY(model_check_owner(model, "pli_model_save"));
    return save(model, folder, (save_mode){0});
}

pli_status pli_model_save_over(pli_model *model, const char *folder) {
    TRY(model_check_owner(model, "pli_model_save_over"));
    return save(model, folder, (save_mode){.overwrite = true});
}

pli_status save_as_held(pli_model *model, const char *folder) {
    bool packed = weight_formats_commonest(&model->weights) != PLI_QUANTIZATION_NONE;
    return save(model, folder, (save_mode){.packed = packed});
}
