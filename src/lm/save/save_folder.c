/* Telling a model's earlier output from other files in a folder. */
#include "lm/save/save_folder.h"

#include "base/file.h"
#include "base/host.h"
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/load/sentence_files.h"
#include "lm/load/weight_files.h"
#include "lm/models/adapter.h"
#include "lm/network/custom.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool is_weights(const char *name) {
    return weight_files_use_name(name) || fnmatch("adapter_model.*", name, 0) == 0;
}

bool save_uses_name(const char *name) {
    if (fnmatch("*.partial", name, 0) == 0) return false;
    return is_weights(name) || aux_files_use_name(name) || sentence_files_use_name(name) ||
           strcmp(name, ADAPTER_CONFIG) == 0 || strcmp(name, BASE_MODEL_HINT) == 0 ||
           strcmp(name, ADAPTER_LABELS) == 0 || strcmp(name, TEMPLATE_FOLDER) == 0;
}

static bool is_folder(const char *path, const struct stat *folder) {
    struct stat about;
    return path && stat(path, &about) == 0 && file_is_same(&about, folder);
}

pli_status save_make_folder(const pli_model *model, const char *folder) {
    if (!folder || !*folder) return FAIL(PLI_ERROR_ARGUMENT, "the folder to save in has no name");
    if (!model->folder && !custom_definition(&model->config))
        return FAIL(PLI_ERROR_UNSUPPORTED, "a model that was loaded from memory cannot be saved");
    TRY(host_allow_write("save in", folder));
    char inside[PATH_MAX], absolute[PATH_MAX];
    TRY(path_print(inside, "%s/", folder));
    TRY(path_make_parents(inside));
    struct stat target;
    if (stat(inside, &target) != 0 || !realpath(inside, absolute))
        return file_fail("save in", folder);
    if (is_folder(model->folder, &target))
        return FAIL(PLI_ERROR_ARGUMENT, "%s is the model's own folder; save to another", folder);
    snapshot_name on_hub;
    if (snapshot_name_read(absolute, &on_hub))
        return FAIL(PLI_ERROR_ARGUMENT, "%s is in the hub's copy of %s; save to another folder",
                    folder, on_hub.repo);
    return PLI_OK;
}

/* ---- The model's own files ---- */

static file_stamp stamp_of(const char *path) {
    struct stat about;
    if (lstat(path, &about) != 0) return (file_stamp){0};
    return (file_stamp){(int64_t)about.st_dev, (int64_t)about.st_ino, about.st_size,
                        about.st_mtim.tv_sec, about.st_mtim.tv_nsec};
}

pli_status save_reserve_note(pli_model *model) {
    if (!VEC_PUSH(&model->memory, &model->own_files, (file_stamp){0})) return PLI_ERROR_MEMORY;
    model->own_files.count--;
    return PLI_OK;
}

void save_note_file(pli_model *model, const char *path) {
    model->own_files.items[model->own_files.count++] = stamp_of(path);
}

/* The search starts with the latest files, since a run saves in one folder again and again. */
static bool is_own_file(const pli_model *model, const char *path) {
    file_stamp stamp = stamp_of(path);
    for (int i = model->own_files.count - 1; i >= 0; i--)
        if (memcmp(&model->own_files.items[i], &stamp, sizeof stamp) == 0) return true;
    return false;
}

typedef struct {
    const char *name, *path;
    bool is_own;
} folder_file;

typedef struct {
    arena memory;
    VEC(folder_file) files;
} folder_listing;

static pli_status list_within(folder_listing *list, const pli_model *model, const char *folder,
                              const char *inner) {
    const char *place = folder_path(&list->memory, folder, inner);
    if (!place) return PLI_ERROR_MEMORY;
    DIR *listing = opendir(place);
    if (!listing) return file_fail("open", place);
    pli_status status = PLI_OK;
    for (const struct dirent *entry; status == PLI_OK && (entry = readdir(listing));) {
        folder_file file = {folder_path(&list->memory, inner, entry->d_name),
                            folder_path(&list->memory, place, entry->d_name), false};
        if (!file.name || !file.path) {
            status = PLI_ERROR_MEMORY;
        } else if (strcmp(file.name, TEMPLATE_FOLDER) == 0) {
            status = list_within(list, model, folder, TEMPLATE_FOLDER);
        } else if (save_uses_name(file.name)) {
            file.is_own = is_own_file(model, file.path);
            if (!VEC_PUSH(&list->memory, &list->files, file)) status = PLI_ERROR_MEMORY;
        }
    }
    closedir(listing);
    return status;
}

/* Whether the folder's own weights are those that the model's adapter goes on. */
static bool may_hold_base(const pli_model *model, const struct stat *folder) {
    return !model->changed || is_folder(model->base.path, folder);
}

/* Whether this is a file that every save of this kind writes. */
static bool is_main_file(const char *name, bool as_adapter) {
    if (!as_adapter) return strcmp(name, WEIGHTS_SINGLE) == 0;
    return strcmp(name, ADAPTER_WEIGHTS) == 0 || strcmp(name, ADAPTER_CONFIG) == 0;
}

/* Settings that were edited or added since the model saved its weights there do not make the
 * folder another's. An adapter must not land beside weights that have been trained since. */
static const folder_file *find_obstacle(const pli_model *model, const char *folder,
                                        const folder_listing *list, bool as_adapter) {
    struct stat target = {0};
    stat(folder, &target);
    bool came_from_here = as_adapter && file_is_same(&model->adapter_folder, &target);
    bool is_runs = file_is_same(&model->run_folder, &target), is_ours = is_runs;
    const folder_file *foreign = NULL;
    for (int i = 0; i < list->files.count; i++) {
        const folder_file *file = &list->files.items[i];
        bool is_whole = weight_files_use_name(file->name);
        bool is_own = file->is_own || (came_from_here && !is_whole) ||
                      (is_runs && is_main_file(file->name, as_adapter));
        bool would_apply = !as_adapter && strcmp(file->name, ADAPTER_CONFIG) == 0;
        if (!is_own && (is_weights(file->name) || would_apply)) return file;
        if (as_adapter && is_whole && !may_hold_base(model, &target)) return file;
        is_ours |= is_weights(file->name);
        if (!is_own) foreign = file;
    }
    return is_ours ? NULL : foreign;
}

pli_status save_check_folder(const pli_model *model, const char *folder, bool as_adapter) {
    folder_listing list = {0};
    pli_status status = list_within(&list, model, folder, "");
    const folder_file *obstacle =
        status == PLI_OK ? find_obstacle(model, folder, &list, as_adapter) : NULL;
    if (obstacle)
        status = FAIL(PLI_ERROR_ARGUMENT, "%s already holds %s, which is not this model's", folder,
                      obstacle->name);
    arena_free(&list.memory);
    return status;
}

/* The weights that an adapter goes on stay beside it, and so does a config.json with no weights,
 * which may be any program's. */
static bool keeps_whole_model(const pli_model *model, const char *folder,
                              const folder_listing *list) {
    struct stat target = {0};
    stat(folder, &target);
    for (int i = 0; i < list->files.count; i++) {
        const folder_file *file = &list->files.items[i];
        if (weight_files_use_name(file->name) && !(file->is_own && may_hold_base(model, &target)))
            return false;
    }
    return true;
}

pli_status save_remove_stale(const pli_model *model, const char *folder, const aux_files *written,
                             bool foreign_too) {
    folder_listing list = {0};
    pli_status status = list_within(&list, model, folder, "");
    bool adapter = adapter_is_present(model);
    bool keeps_whole = adapter && keeps_whole_model(model, folder, &list);
    for (int i = 0; status == PLI_OK && i < list.files.count; i++) {
        const folder_file *file = &list.files.items[i];
        bool is_whole = weight_files_use_name(file->name) || strcmp(file->name, MODEL_CONFIG) == 0;
        bool stays = is_whole && adapter
                         ? keeps_whole
                         : aux_files_find(written, file->name) || is_main_file(file->name, adapter);
        if (!stays && (file->is_own || foreign_too) && unlink(file->path) != 0)
            status = file_fail("remove", file->path);
    }
    arena_free(&list.memory);
    return status;
}
