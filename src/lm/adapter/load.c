/* Loading an adapter: every tensor is checked before any is copied. */
#include "lm/adapter/adapter.h"
#include "lm/adapter/files.h"
#include "lm/adapter/peft_config.h"
#include "lm/weights.h"

#include <string.h>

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
    if (!folder_holds(folder, ADAPTER_WEIGHTS) && folder_holds(folder, "adapter_model.bin"))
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

pli_status adapter_load(pli_model *model, const char *folder) {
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
