/* Finding an adapter's base model, and recording it when the adapter is saved. */
#include "lm/load/base_model.h"

#include "base/file.h"
#include "lm/common/unicode.h"
#include "lm/load/adapter_files.h"
#include "lm/load/resolve.h"
#include "lm/load/weight_files.h"

#include <stdlib.h>
#include <string.h>

#define NAME_KEY "base_model_name_or_path"

enum { HINT_VERSION = 1 };

/* A GGUF file keeps its own name even if it is a link, since its other parts are found by that. */
pli_status base_model_at(base_model *base, arena *memory, const char *path) {
    struct stat about;
    if (stat(path, &about) != 0) return file_fail("open", path);
    bool is_file = !S_ISDIR(about.st_mode);
    const char *slash = strrchr(path, '/'), *file = !is_file ? "" : slash ? slash + 1 : path;
    char folder[PATH_MAX], absolute[PATH_MAX];
    TRY(path_print(folder, "%.*s./", (int)(strlen(path) - strlen(file)), path));
    if (!realpath(is_file ? folder : path, absolute)) return file_fail("open", path);
    base_model found = {arena_string(memory, path), is_file ? folder_path(memory, absolute, file)
                                                            : arena_string(memory, absolute)};
    if (!found.name || !found.path) return PLI_ERROR_MEMORY;
    *base = found;
    return PLI_OK;
}

/* ---- Finding ---- */

/* As in transformers, an adapter on the hub goes on the model that it names even if its repository
 * has weights, which are then as a rule the two merged. */
bool base_model_is_elsewhere(const char *folder) {
    if (!folder_holds(folder, ADAPTER_CONFIG)) return false;
    char absolute[PATH_MAX];
    snapshot_name on_hub;
    return !weight_files_are_in(folder) ||
           (realpath(folder, absolute) && snapshot_name_read(absolute, &on_hub) && !*on_hub.file);
}

/* Leaves `found` empty unless the hint is about this name, and leads somewhere. */
static pli_status follow_hint(const char *folder, const char *name, char found[static PATH_MAX]) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" BASE_MODEL_HINT, folder));
    if (!path_exists(path)) return PLI_OK;
    settings_file hint;
    settings_open(&hint, path);
    int version = settings_int(&hint, hint.root, "version", 0, 1);
    if (version > HINT_VERSION)
        settings_fail(&hint, PLI_ERROR_UNSUPPORTED,
                      "it is version %d, and Pliant " PLI_VERSION " reads up to version %d",
                      version, HINT_VERSION);
    const char *way = settings_string(&hint, hint.root, "path", NULL);
    bool applies = strcmp(settings_string(&hint, hint.root, "name", NULL), name) == 0;
    pli_status status = hint.status;
    if (status == PLI_OK && applies) status = path_print(found, "%s/%s", folder, way);
    if (!path_exists(found)) *found = '\0';
    settings_close(&hint);
    return status;
}

static pli_status find_named(base_model *base, arena *memory, const char *folder,
                             settings_file *config, bool skip_weights) {
    const char *name = settings_string(config, config->root, NAME_KEY, "");
    pli_hub_options options = {.size = sizeof options,
                               .revision =
                                   settings_string(config, config->root, "revision", "main"),
                               .skip_weights = skip_weights};
    TRY(config->status);
    char path[PATH_MAX] = "";
    TRY(follow_hint(folder, name, path));
    pli_status status = !*name  ? FAIL(PLI_ERROR_IO, "it names no model")
                        : *path ? PLI_OK
                                : hub_resolve_base(name, &options, path);
    if (status == PLI_ERROR_MEMORY) return status;
    if (status != PLI_OK)
        return FAIL(status, "%s: " NAME_KEY ": %s; or load the model, and then this adapter on it",
                    config->path, pli_last_error());
    TRY(base_model_at(base, memory, path));
    return (base->name = arena_string(memory, name)) ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status base_model_find(base_model *base, arena *memory, const char *adapter_folder,
                           bool skip_weights) {
    settings_file config;
    pli_status status = settings_open(&config, folder_path(memory, adapter_folder, ADAPTER_CONFIG));
    if (status == PLI_OK) status = find_named(base, memory, adapter_folder, &config, skip_weights);
    settings_close(&config);
    return status;
}

/* ---- Naming ---- */

static bool is_text(const char *name) {
    return name && utf8_valid_length(span_of(name)) == strlen(name);
}

/* What is in the hub's cache goes by its name on the hub, which means the same on other machines.
 */
static bool is_on_hub(const base_model *base, snapshot_name *on_hub) {
    return is_text(base->path) && snapshot_name_read(base->path, on_hub) &&
           (!*on_hub->file || gguf_model_recognize(&(model_files){.folder = base->path}));
}

bool base_model_describe(const base_model *base, json_t *config) {
    snapshot_name on_hub;
    if (!is_on_hub(base, &on_hub))
        return json_object_set_new(config, NAME_KEY,
                                   is_text(base->name) ? json_string(base->name) : json_null()) ==
               0;
    json_t *name = json_sprintf("%s%s%s", on_hub.repo, *on_hub.file ? ":" : "", on_hub.file);
    return json_object_set_new(config, NAME_KEY, name) == 0 &&
           json_object_set_new(config, "revision", json_string(on_hub.commit)) == 0;
}

static const char *skip_dots(const char *path) {
    for (size_t dots; (dots = strspn(path, ".")) > 0 && dots <= 2 && strchr("/", path[dots]);)
        path += dots + strspn(path + dots, "/");
    return path;
}

/* A relative name holds only in the current folder. The hint is that name after some "../", and
 * never any other path, since an adapter is published with all its files. */
pli_status base_model_leave_hint(const base_model *base, const char *folder, aux_files *set) {
    struct stat wanted, found;
    snapshot_name on_hub;
    char absolute[PATH_MAX], way[PATH_MAX], next[PATH_MAX];
    if (!is_text(base->name) || *base->name == '/' || is_on_hub(base, &on_hub) ||
        stat(base->path, &wanted) != 0 || !realpath(folder, absolute))
        return PLI_OK;
    TRY(path_print(way, "%s", skip_dots(base->name)));
    for (const char *level = absolute;; level = strchr(level + 1, '/')) {
        TRY(path_print(next, "%s/%s", absolute, way));
        if (stat(next, &found) == 0 && file_is_same(&found, &wanted)) break;
        if (!level) return PLI_OK;
        TRY(path_print(next, "../%s", way));
        memcpy(way, next, sizeof way);
    }
    return aux_files_put_json(
        set, BASE_MODEL_HINT,
        json_pack("{si ss ss}", "version", HINT_VERSION, "name", base->name, "path", way));
}
