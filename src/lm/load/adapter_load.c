/* Loading an adapter's folder. */
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/new_task.h"
#include "lm/load/peft_config.h"
#include "lm/load/peft_tensors.h"
#include "lm/load/sentence_files.h"
#include "lm/models/adapter.h"

#include <string.h>

static pli_status find_tensors(const char *folder, char path[static PATH_MAX]) {
    if (!folder_holds(folder, ADAPTER_WEIGHTS) && folder_holds(folder, "adapter_model.bin"))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s has no " ADAPTER_WEIGHTS "; Pliant does not read .bin weights: load the "
                    "adapter in peft, and write it again with save_pretrained",
                    folder);
    return path_print(path, "%s/" ADAPTER_WEIGHTS, folder);
}

/* transformers would load the base in the class that the task type names. */
static pli_status take_task(pli_model *model, settings_file *config, const char *folder) {
    bool has_head = model->config.task == TASK_CLASSIFIER;
    bool embeds = peft_config_has_task(config, "FEATURE_EXTRACTION");
    if (embeds && has_head)
        settings_fail(config, PLI_ERROR_UNSUPPORTED,
                      "task_type is \"FEATURE_EXTRACTION\", but the model is a classifier");
    TRY(config->status);
    if (embeds) return new_task_keep_trunk(model);
    if (has_head || !peft_config_has_task(config, "SEQ_CLS")) return PLI_OK;
    char path[PATH_MAX];
    int labels;
    TRY(find_tensors(folder, path));
    TRY(peft_tensors_count_labels(path, model->config.width, &labels));
    TRY(new_task_drop_heads(model));
    return new_task_add_classifier(model, labels, 0);
}

/* peft would leave such a weight random, and so give other results each time. */
static pli_status check_head_is_whole(const weight_table *table, const char *path) {
    for (int i = 0; i < table->weights.count; i++) {
        const model_weight *weight = table->weights.items[i];
        if (weight->is_drawn && !weight->copy)
            return FAIL(PLI_ERROR_FORMAT, "%s lacks %s, and so does the model", path,
                        weight->spec.name);
    }
    return PLI_OK;
}

static pli_status load_labels(pli_model *model, const char *folder) {
    if (model->config.task != TASK_CLASSIFIER || !folder_holds(folder, ADAPTER_LABELS))
        return PLI_OK;
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" ADAPTER_LABELS, folder));
    settings_file file;
    settings_open(&file, path);
    int version = settings_int(&file, file.root, "version", 0, 1);
    if (version > ADAPTER_LABELS_VERSION)
        settings_fail(&file, PLI_ERROR_UNSUPPORTED,
                      "it is version %d, and Pliant " PLI_VERSION " reads up to version %d",
                      version, ADAPTER_LABELS_VERSION);
    pli_status status = file.status == PLI_OK ? classifier_read_labels(model, &file) : file.status;
    settings_close(&file);
    return status;
}

/* An adapter for a multimodal checkpoint was made on the whole of it, or on its text part. */
static pli_status take_names(pli_model *model, const char *folder) {
    if (!model->config.wrapper || model->config.task != TASK_LANGUAGE_MODEL) return PLI_OK;
    char path[PATH_MAX];
    TRY(find_tensors(folder, path));
    pli_tensor_file *file = pli_tensor_file_open(path);
    if (!file) return pli_last_status();
    bool wrapped = false;
    for (int i = 0; i < pli_tensor_file_count(file); i++)
        wrapped |= strstr(pli_tensor_file_name(file, i), WRAPPED_BASE) != NULL;
    pli_tensor_file_free(file);
    new_task_name_modules(model, wrapped);
    return PLI_OK;
}

static bool has_module_weights(const sentence_config *sentence) {
    for (int i = 0; i < sentence->modules.count; i++)
        if (sentence_module_has_weights(&sentence->modules.items[i])) return true;
    return false;
}

/* The adapter's pooling and prompts replace the model's. Modules with weights load only with it. */
static pli_status take_sentence_files(pli_model *model, const char *folder) {
    const char *own = model->sentence.folder;
    if (!folder_holds(folder, SENTENCE_MODULES) || (own && strcmp(own, folder) == 0)) return PLI_OK;
    sentence_config sentence = {0};
    TRY(sentence_files_read(&sentence, &model->config, &model->config_file,
                            &(model_files){.folder = folder}, true));
    if (has_module_weights(&sentence) || has_module_weights(&model->sentence))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s has a " SENTENCE_MODULES ", and it or the model has Dense or LayerNorm "
                    "modules; give the adapter's folder as the model",
                    folder);
    model->sentence = sentence;
    return PLI_OK;
}

static pli_status load(pli_model *model, settings_file *config, const char *folder) {
    char path[PATH_MAX];
    model_task former = model->config.task;
    TRY(take_task(model, config, folder));
    TRY(take_names(model, folder));
    TRY(take_sentence_files(model, folder));
    TRY(peft_config_read(&model->weights, config));
    TRY(find_tensors(folder, path));
    TRY(peft_tensors_read(model, path));
    if (model->config.task != former) TRY(check_head_is_whole(&model->weights, path));
    return load_labels(model, folder);
}

pli_status adapter_load(pli_model *model, const char *folder) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" ADAPTER_CONFIG, folder));
    task_snapshot before = task_snapshot_take(model);
    settings_file config;
    pli_status status = settings_open(&config, path);
    if (status == PLI_OK) status = load(model, &config, folder);
    settings_close(&config);
    if (adapter_keep_or_remove(model, status) != PLI_OK) task_snapshot_restore(model, &before);
    return status;
}
