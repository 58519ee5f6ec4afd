/* The settings of a model that a definition shapes. */
#include "lm/load/defined.h"

#include "base/memory.h"
#include "lm/load/aux_files.h"
#include "lm/load/end_tokens.h"
#include "lm/network/custom.h"

pli_status defined_read_settings(pli_model *model, const model_files *files) {
    settings_file *file = &model->config_file;
    const char *path = folder_path(&model->memory, files->folder, MODEL_CONFIG);
    if (!path) return PLI_ERROR_MEMORY;
    TRY(model_files_have(files, path) ? model_files_settings(files, path, file)
                                      : settings_parse(file, path, "{}", 2));
    pli_optional_int eos = custom_definition(&model->config)->eos;
    if (eos.set && json_object_set_new(file->root, "eos_token_id", json_integer(eos.value)) != 0)
        return mem_fail(sizeof(json_t));
    return PLI_OK;
}

pli_status defined_add_eos(pli_model *model) {
    pli_optional_int eos = custom_definition(&model->config)->eos;
    return eos.set ? end_tokens_add(model, &(int32_t){(int32_t)eos.value}, 1) : PLI_OK;
}
