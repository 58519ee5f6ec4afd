/* Loading an adapter's folder. */
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/peft_config.h"
#include "lm/load/peft_tensors.h"
#include "lm/models/adapter.h"

static pli_status load_tensors(pli_model *model, const char *folder) {
    if (!folder_holds(folder, ADAPTER_WEIGHTS) && folder_holds(folder, "adapter_model.bin"))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s has no " ADAPTER_WEIGHTS "; Pliant does not read .bin weights: load the "
                    "adapter in peft, and write it again with save_pretrained",
                    folder);
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" ADAPTER_WEIGHTS, folder));
    return peft_tensors_read(model, path);
}

pli_status adapter_load(pli_model *model, const char *folder) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" ADAPTER_CONFIG, folder));
    settings_file config;
    pli_status status = settings_open(&config, path);
    if (status == PLI_OK) status = peft_config_read(&model->weights, &config);
    if (status == PLI_OK) status = load_tensors(model, folder);
    settings_close(&config);
    return adapter_keep_or_remove(model, status);
}
