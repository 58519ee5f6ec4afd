/* Adding end tokens to a model. They go in generation_config.json: where a folder has that file,
 * transformers reads no setting of generation from config.json, not even one that the file lacks.
 */
#include "lm/load/end_tokens.h"

#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/fields/fields.h"
#include "lm/load/aux_files.h"

#define KEY "eos_token_id"

static bool lists(const json_t *value, int32_t id) {
    int32_t listed;
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_text_int32(json_array_get(value, i), &listed) && listed == id) return true;
    return json_text_int32(value, &listed) && listed == id;
}

/* Takes the list, and gives it back, or NULL if memory ran out. */
static json_t *with_id(json_t *list, int32_t id) {
    if (lists(list, id) || json_array_append_new(list, json_integer(id)) == 0) return list;
    json_decref(list);
    return NULL;
}

/* The tokens at which the model stops now, as integers. */
static json_t *list_present(const pli_model *model) {
    const json_t *value = json_object_get(model->generation_file.root, KEY);
    if (!value) value = json_object_get(model->config_file.root, KEY);
    int32_t id = model->config.family->absent.eos;
    json_t *list = json_array();
    if (value ? json_text_int32(value, &id) : id != 0) list = with_id(list, id);
    for (size_t i = 0; i < json_array_size(value); i++)
        if (json_text_int32(json_array_get(value, i), &id)) list = with_id(list, id);
    return list;
}

static bool is_for_generation(const char *key) {
    static const char *const scopes[] = {"greedy", "sampling", "beams"};
    for (int i = 0; i < COUNT_OF(scopes); i++)
        if (fields_find(&generation_fields, scopes[i], key)) return true;
    return false;
}

/* A copy of the generation settings, or else those that the configuration has, with these end
 * tokens. Takes the list. NULL if memory ran out. */
static json_t *settings_with(json_t *generation, json_t *config, json_t *list) {
    json_t *settings = json_object(), *value;
    bool failed = false;
    const char *key;
    json_object_foreach(generation ? generation : config, key, value) {
        if (generation || is_for_generation(key))
            failed |= json_object_set(settings, key, value) != 0;
    }
    /* With this key, version 4 of transformers would go back to config.json. */
    json_object_del(settings, "_from_model_config");
    if (json_object_set_new(settings, KEY, list) == 0 && !failed) return settings;
    json_decref(settings);
    return NULL;
}

pli_status end_tokens_add(pli_model *model, const int32_t *ids, int count) {
    settings_file *file = &model->generation_file;
    const json_t *named = json_object_get(file->root ? file->root : model->config_file.root, KEY);
    bool has_all = true;
    for (int i = 0; i < count; i++) has_all &= lists(named, ids[i]);
    if (has_all) return PLI_OK;

    json_t *list = list_present(model);
    for (int i = 0; i < count; i++) list = with_id(list, ids[i]);
    json_t *settings = settings_with(file->root, model->config_file.root, list);
    if (!settings) return mem_fail(sizeof *settings);
    if (!file->root) file->path = model->config_file.path;
    json_decref(file->root);
    file->root = settings;
    model->has_new_end_tokens = true;
    return PLI_OK;
}

/* The files are parsed anew, since the model's own copy has every integer as a real. */
pli_status end_tokens_write(const pli_model *model, aux_files *files) {
    if (!model->has_new_end_tokens) return PLI_OK;
    bool has_file = aux_files_find(files, GENERATION_CONFIG) != NULL;
    json_t *source;
    TRY(aux_files_get_json(files, has_file ? GENERATION_CONFIG : MODEL_CONFIG, &source));
    json_t *settings = settings_with(has_file ? source : NULL, source, list_present(model));
    json_decref(source);
    return aux_files_put_json(files, GENERATION_CONFIG, settings);
}
