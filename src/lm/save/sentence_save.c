/* The files go back as they were read, but for the place of the model itself. */
#include "lm/save/sentence_save.h"

#include "base/memory.h"
#include "lm/load/aux_files.h"
#include "lm/load/sentence_files.h"

#include <string.h>

/* The model is saved at the top of the folder, wherever it was. */
static pli_status put_modules(aux_files *set, const pli_file *file) {
    json_t *modules = json_loadb(file->bytes, file->length, 0, NULL);
    json_t *trunk = json_array_get(modules, 0);
    if (json_string_length(json_object_get(trunk, "path")) == 0) {
        json_decref(modules);
        return VEC_PUSH(&set->memory, &set->files, *file) ? PLI_OK : PLI_ERROR_MEMORY;
    }
    if (json_object_set_new(trunk, "path", json_string("")) == 0)
        return aux_files_put_json(set, file->name, modules);
    json_decref(modules);
    return mem_fail(sizeof(json_t));
}

pli_status sentence_save_gather(const pli_model *model, aux_files *set) {
    for (int i = 0; i < model->sentence.files.count; i++) {
        const pli_file *file = &model->sentence.files.items[i];
        if (strcmp(file->name, SENTENCE_MODULES) == 0)
            TRY(put_modules(set, file));
        else if (!VEC_PUSH(&set->memory, &set->files, *file))
            return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

const sentence_module *sentence_module_of(const sentence_config *sentence, const char *weight) {
    for (int i = 0; i < sentence->modules.count; i++) {
        const sentence_module *module = &sentence->modules.items[i];
        size_t length = strlen(module->folder);
        if (strncmp(weight, module->folder, length) == 0 && weight[length] == '.') return module;
    }
    return NULL;
}
