/* Reading modules.json, and fetching the files that it calls for. */
#include "lm/load/module_list.h"

#include "base/error.h"
#include "lm/common/json_text.h"
#include "lm/common/paths.h"
#include "lm/common/words.h"

enum { MOST_MODULES = 64, LONGEST_FOLDER = 48 };

bool sentence_files_use_name(const char *name) {
    return span_among(span_of(name),
                      SENTENCE_MODULES " " SENTENCE_MODEL_CONFIG " " SENTENCE_TRUNK_CONFIG);
}

const char *const sentence_trunk_configs[TRUNK_CONFIG_NAMES] = {
    SENTENCE_TRUNK_CONFIG, "sentence_roberta_config.json", "sentence_distilbert_config.json",
    "sentence_camembert_config.json", "sentence_xlm-roberta_config.json"};

/* ---- modules.json ---- */

const char *python_class_name(const char *path, const char *package) {
    return span_starts_with(span_of(path), span_of(package)) ? strrchr(path, '.') + 1 : path;
}

static void list_module(settings_file *file, const json_t *entry, arena *memory,
                        module_list *modules) {
    const char *type = settings_string(file, entry, "type", NULL);
    const char *folder = settings_string(file, entry, "path", NULL);
    if (*folder && (!is_plain_word(folder) || strlen(folder) > LONGEST_FOLDER))
        settings_fail(
            file, PLI_ERROR_UNSUPPORTED,
            "the path \"%.100s\" must be one folder, of up to %d letters, digits, - and _", folder,
            LONGEST_FOLDER);
    for (int i = 0; i < modules->count; i++)
        if (*folder && strcmp(modules->items[i].folder, folder) == 0)
            settings_fail(file, PLI_ERROR_FORMAT, "two modules have the path \"%s\"", folder);
    listed_module module = {arena_string(memory, python_class_name(type, "sentence_transformers.")),
                            arena_string(memory, folder)};
    if (!module.type || !module.folder || !VEC_PUSH(memory, modules, module))
        settings_fail(file, PLI_ERROR_MEMORY, "out of memory");
}

static pli_status parse_list(const char *path, span text, arena *memory, module_list *modules) {
    json_error_t error;
    settings_file file = {json_text_parse(text.bytes, text.length, 0, &error), path, PLI_OK};
    if (!file.root) TRY(json_had_memory(&error));
    if (!file.root)
        return FAIL(PLI_ERROR_FORMAT, "%s:%d: not valid JSON: %s", path, error.line, error.text);
    size_t count = json_array_size(file.root);
    if (count == 0 || count > MOST_MODULES)
        settings_fail(&file, PLI_ERROR_FORMAT, "it must be a list of 1 to %d modules",
                      MOST_MODULES);
    for (size_t i = 0; i < count && file.status == PLI_OK; i++)
        list_module(&file, json_array_get(file.root, i), memory, modules);
    settings_close(&file);
    return file.status;
}

pli_status sentence_files_list(const model_files *files, arena *memory, module_list *modules) {
    *modules = (module_list){0};
    const char *path = folder_path(memory, files->folder, SENTENCE_MODULES);
    if (!path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, path)) return PLI_OK;
    text_buffer text = {0};
    pli_status status = model_files_read(files, path, &text);
    if (status == PLI_OK) status = parse_list(path, buffer_span(&text), memory, modules);
    text_free(&text);
    return status;
}

/* ---- Downloading ---- */

static pli_status fetch_module(listed_module listed, bool with_weights, file_fetcher *fetch,
                               const void *context) {
    char name[PATH_MAX];
    bool found = false;
    if (!*listed.folder) return PLI_OK;
    TRY(path_print(name, "%s/config.json", listed.folder));
    TRY(fetch(context, name, &found));
    if (!with_weights || !span_among(span_of(listed.type), "Dense LayerNorm")) return PLI_OK;
    TRY(path_print(name, "%s/model.safetensors", listed.folder));
    return fetch(context, name, &found);
}

pli_status sentence_files_fetch(const char *folder, bool with_weights, file_fetcher *fetch,
                                const void *context) {
    bool found = false;
    TRY(fetch(context, SENTENCE_MODULES, &found));
    if (!found) return PLI_OK;
    TRY(fetch(context, SENTENCE_MODEL_CONFIG, &found));
    found = false;
    for (int i = 0; !found && i < TRUNK_CONFIG_NAMES; i++)
        TRY(fetch(context, sentence_trunk_configs[i], &found));
    arena memory = {0};
    module_list modules;
    pli_status status = sentence_files_list(&(model_files){.folder = folder}, &memory, &modules);
    if (status != PLI_OK && status != PLI_ERROR_MEMORY) status = PLI_OK, modules.count = 0;
    for (int i = 1; status == PLI_OK && i < modules.count; i++)
        status = fetch_module(modules.items[i], with_weights, fetch, context);
    arena_free(&memory);
    return status;
}
