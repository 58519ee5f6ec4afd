/* Loading an adapter: every tensor is checked before any is copied. */
#include "lm/adapter/adapter.h"
#include "lm/adapter/files.h"
#include "lm/adapter/peft_config.h"
#include "lm/hub/paths.h"
#include "lm/weights.h"

#include <string.h>

static bool holds(const char *folder, const char *name) {
    char path[PATH_MAX];
    return path_print(path, "%s/%s", folder, name) == PLI_OK && path_exists(path);
}

bool adapter_stands_alone(const char *folder) {
    if (!holds(folder, ADAPTER_CONFIG)) return false;
    if (!holds(folder, "config.json")) return true;
    pli_report(
        PLI_LOG_WARNING,
        "%s holds an adapter beside its model, which applies only if it is given as the adapter",
        folder);
    return false;
}

static char *resolve_base(settings_file *file) {
    const char *name = settings_string(file, file->root, "base_model_name_or_path", NULL);
    pli_hub_options options = {.size = sizeof options,
                               .revision = settings_string(file, file->root, "revision", "main")};
    if (file->status != PLI_OK) return NULL;
    char *folder = pli_hub_resolve(name, &options);
    if (!folder)
        settings_fail(file, pli_last_status(), "base_model_name_or_path: %s", pli_last_error());
    return folder;
}

char *adapter_find_base(const char *folder) {
    char path[PATH_MAX];
    if (path_print(path, "%s/" ADAPTER_CONFIG, folder) != PLI_OK) return NULL;
    settings_file file;
    char *base = settings_open(&file, path) == PLI_OK ? resolve_base(&file) : NULL;
    settings_close(&file);
    return base;
}

typedef struct {
    weight_table *table;
    arena memory;
    const char *path;
    pli_tensor_file *file;
    map expected; /* the names of the factors */
} adapter_loader;

static pli_status check_factor(adapter_loader *loader, const lora_factor *factor) {
    if (!pli_tensor_file_has(loader->file, factor->name))
        return FAIL(PLI_ERROR_FORMAT, "%s lacks the tensor %s: is the adapter for another model?",
                    loader->path, factor->name);
    pli_tensor view;
    TRY(pli_tensor_file_get(loader->file, factor->name, &view));
    TRY(weights_check_tensor(loader->path, factor->name, &view,
                             "the model and " ADAPTER_CONFIG " imply", 2, factor->shape));
    bool put =
        map_put(&loader->expected, &loader->memory, factor->name, strlen(factor->name), loader);
    return put ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status check_tensors(adapter_loader *loader) {
    const weight_table *table = loader->table;
    for (int i = 0; i < table->weights.count; i++)
        for (int which = 0; which < LORA_FACTORS && table->weights.items[i]->lora.rank; which++) {
            lora_factor factor = weight_lora_factor(table, table->weights.items[i], which);
            TRY(check_factor(loader, &factor));
        }
    for (int i = 0; i < pli_tensor_file_count(loader->file); i++) {
        const char *name = pli_tensor_file_name(loader->file, i);
        if (!map_get(&loader->expected, name, strlen(name)))
            return FAIL(
                PLI_ERROR_UNSUPPORTED,
                "%s: %s is no LoRA factor of a targeted linear layer in this model's blocks",
                loader->path, name);
    }
    return PLI_OK;
}

static pli_status load_tensors(adapter_loader *loader, const char *folder) {
    if (!holds(folder, ADAPTER_WEIGHTS) && holds(folder, "adapter_model.bin"))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s has no " ADAPTER_WEIGHTS "; Pliant does not read .bin weights: load the "
                    "adapter in peft, and write it again with save_pretrained",
                    folder);
    loader->path = folder_path(&loader->memory, folder, ADAPTER_WEIGHTS);
    loader->file = loader->path ? pli_tensor_file_open(loader->path) : NULL;
    if (!loader->file) return pli_last_status();
    TRY(check_tensors(loader));
    for (int i = 0; i < pli_tensor_file_count(loader->file); i++) {
        const char *name = pli_tensor_file_name(loader->file, i);
        pli_tensor view;
        TRY(pli_tensor_file_get(loader->file, name, &view));
        TRY(pli_store_set(loader->table->store, name, &view, PLI_F32));
    }
    return PLI_OK;
}

pli_status pli_model_load_adapter(pli_model *model, const char *folder) {
    TRY(adapter_check_vacant(model, "pli_model_load_adapter"));
    if (!folder) return FAIL(PLI_ERROR_ARGUMENT, "pli_model_load_adapter: the folder is NULL");
    adapter_loader loader = {.table = &model->weights};
    settings_file config;
    pli_status status = settings_open(&config, folder_path(&loader.memory, folder, ADAPTER_CONFIG));
    if (status == PLI_OK) status = peft_config_read(loader.table, &config);
    if (status == PLI_OK) status = load_tensors(&loader, folder);
    settings_close(&config);
    pli_tensor_file_free(loader.file);
    arena_free(&loader.memory);
    return adapter_conclude(model, status);
}
