/* Telling a model's earlier output from other files in a folder. */
#include "lm/save/save_folder.h"

#include "base/file.h"
#include "base/host.h"
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/base_model.h"
#include "lm/load/weight_files.h"
#include "lm/models/adapter.h"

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
    return is_weights(name) || aux_files_use_name(name) || strcmp(name, ADAPTER_CONFIG) == 0 ||
           strcmp(name, BASE_MODEL_HINT) == 0 || strcmp(name, TEMPLATE_FOLDER) == 0;
}

static bool is_folder(const char *path, const struct stat *folder) {
    struct stat about;
    return path && stat(path, &about) == 0 && file_is_same(&about, folder);
}

pli_status save_make_folder(const pli_model *model, const char *folder) {
    if (!folder || !*folder) return FAIL(PLI_ERROR_ARGUMENT, "the folder to save in has no name");
    if (!model->folder)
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

/* The latest come first, since a run saves in one folder again and again. */
static bool is_own_file(const pli_model *model, const char *path) {
    file_stamp stamp = stamp_of(path);
    for (int i = model->own_files.count - 1; i >= 0; i--)
        if (memcmp(&model->own_files.items[i], &stamp, sizeof stamp) == 0) return true;
    return false;
}

typedef struct {
    const char *name, *path;
    bool is_own;
} occupant;

typedef struct {
    arena memory;
    VEC(occupant) files;
} occupants;

static pli_status list_within(occupants *list, const pli_model *model, const char *folder,
                              const char *inner) {
    const char *place = folder_path(&list->memory, folder, inner);
    if (!place) return PLI_ERROR_MEMORY;
    DIR *listing = opendir(place);
    if (!listing) return file_fail("open", place);
    pli_status status = PLI_OK;
    for (const struct dirent *entry; status == PLI_OK && (entry = readdir(listing));) {
        occupant file = {folder_path(&list->memory, inner, entry->d_name),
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

/* Settings that were edited or added since the model saved its weights there do not make the
 * folder another's. An adapter must not land beside weights that have been trained since. */
static const occupant *find_obstacle(const pli_model *model, const char *folder,
                                     const occupants *list) {
    struct stat target = {0};
    stat(folder, &target);
    bool adapter = adapter_is_present(model), has_own_weights = false;
    bool came_from_here = adapter && file_is_same(&model->adapter_folder, &target);
    bool holds_base = !model->changed || is_folder(model->base.path, &target);
    const occupant *foreign = NULL;
    for (const occupant *file = list->files.items; file < list->files.items + list->files.count;
         file++) {
        bool is_whole = weight_files_use_name(file->name);
        bool is_own = file->is_own || (came_from_here && !is_whole);
        bool is_rival = !adapter && strcmp(file->name, ADAPTER_CONFIG) == 0;
        if (!is_own && (is_weights(file->name) || is_rival)) return file;
        if (adapter && is_whole && !holds_base) return file;
        has_own_weights |= is_weights(file->name);
        if (!is_own) foreign = file;
    }
    return has_own_weights ? NULL : foreign;
}

pli_status save_check_folder(const pli_model *model, const char *folder) {
    occupants list = {0};
    pli_status status = list_within(&list, model, folder, "");
    const occupant *obstacle = status == PLI_OK ? find_obstacle(model, folder, &list) : NULL;
    if (obstacle)
        status = FAIL(PLI_ERROR_ARGUMENT,
                      "%s already holds %s, which is not this model's; save to another folder, or "
                      "remove that one first",
                      folder, obstacle->name);
    arena_free(&list.memory);
    return status;
}

pli_status save_adopt_folder(pli_model *model, const char *folder) {
    occupants list = {0};
    pli_status status = list_within(&list, model, folder, "");
    for (int i = 0; status == PLI_OK && i < list.files.count; i++)
        if (!aux_files_use_name(list.files.items[i].name) &&
            (status = save_reserve_note(model)) == PLI_OK)
            save_note_file(model, list.files.items[i].path);
    arena_free(&list.memory);
    return status;
}

/* Weights that an adapter is saved beside are its model, and stay. */
static bool is_stale(const pli_model *model, const char *name, const aux_files *written) {
    if (aux_files_find(written, name)) return false;
    if (adapter_is_present(model)) return !is_weights(name) && strcmp(name, MODEL_CONFIG) != 0;
    return !weight_files_use_name(name);
}

pli_status save_remove_stale(const pli_model *model, const char *folder, const aux_files *written) {
    occupants list = {0};
    pli_status status = list_within(&list, model, folder, "");
    for (int i = 0; status == PLI_OK && i < list.files.count; i++) {
        const occupant *file = &list.files.items[i];
        if (file->is_own && is_stale(model, file->name, written) && unlink(file->path) != 0)
            status = file_fail("remove", file->path);
    }
    arena_free(&list.memory);
    return status;
}
