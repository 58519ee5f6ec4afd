/* Finding out before the first step, and not after the last, whether saving is safe. */
#include "lm/train/run_folder.h"

#include "base/file.h"
#include "lm/common/paths.h"
#include "lm/save/save.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

/* Some loaders take every *.safetensors for weights, even in the folders below the model's. */
#define CHECKPOINT_FOLDER "checkpoint"
#define CHECKPOINT_NAME "run.state"
#define CHECKPOINT CHECKPOINT_FOLDER "/" CHECKPOINT_NAME
#define FORMER_CHECKPOINT "checkpoint.safetensors"

/* What a save that was killed leaves behind: NAME.PID-COUNT.partial. */
static bool is_abandoned_draft(const char *name) {
    if (fnmatch("*.[0-9]*-[0-9]*.partial", name, 0) != 0) return false;
    char target[NAME_MAX + 1];
    snprintf(target, sizeof target, "%s", name);
    for (int part = 0; part < 2; part++) *strrchr(target, '.') = '\0';
    return strcmp(target, CHECKPOINT_NAME) == 0 || strcmp(target, FORMER_CHECKPOINT) == 0 ||
           save_uses_name(target);
}

static void remove_drafts(const char *path) {
    DIR *listing = opendir(path);
    for (const struct dirent *entry; listing && (entry = readdir(listing));)
        if (is_abandoned_draft(entry->d_name)) unlinkat(dirfd(listing), entry->d_name, 0);
    if (listing) closedir(listing);
}

static pli_status refuse_leftovers(const run_folder *folder, const char *path) {
    if (path_exists(run_folder_resumed(folder)))
        return FAIL(PLI_ERROR_ARGUMENT, "%s exists: resume that run, or save to another folder",
                    run_folder_resumed(folder));
    for (const struct dirent *entry; (entry = readdir(folder->listing));)
        if (save_uses_name(entry->d_name))
            return FAIL(PLI_ERROR_ARGUMENT, "%s already holds %s; save to another folder", path,
                        entry->d_name);
    return PLI_OK;
}

static pli_status try_writing(const char *path) {
    file_draft trial;
    TRY(file_draft_open(&trial, path));
    file_draft_abandon(&trial);
    return PLI_OK;
}

static pli_status check_and_clean(const run_folder *folder, const char *path, bool resume) {
    char inner[PATH_MAX];
    TRY(path_print(inner, "%s/" CHECKPOINT_FOLDER, path));
    if (!resume) TRY(refuse_leftovers(folder, path));
    remove_drafts(path);
    remove_drafts(inner);
    if (path_exists(inner)) TRY(try_writing(folder->checkpoint_path));
    return try_writing(folder->former_path); /* which stands for the model's files */
}

pli_status run_folder_find(run_folder *folder, const char *path, bool resume) {
    TRY(path_print(folder->checkpoint_path, "%s/" CHECKPOINT, path));
    TRY(path_print(folder->former_path, "%s/" FORMER_CHECKPOINT, path));
    if (!resume || path_exists(run_folder_resumed(folder))) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "%s has no " CHECKPOINT " to resume from", path);
}

/* Moving it keeps its permissions, and leaves one whole checkpoint at every moment. */
pli_status run_folder_prepare_save(const run_folder *folder) {
    TRY(path_make_parents(folder->checkpoint_path));
    if (!path_exists(folder->former_path)) return PLI_OK;
    bool failed = path_exists(folder->checkpoint_path)
                      ? unlink(folder->former_path)
                      : rename(folder->former_path, folder->checkpoint_path);
    return failed ? file_fail("move", folder->former_path) : PLI_OK;
}

pli_status run_folder_open(run_folder *folder, const pli_model *model, const char *path,
                           bool resume) {
    TRY(save_make_folder(model, path));
    folder->listing = opendir(path);
    if (!folder->listing) return file_fail("open", path);
    /* Some file systems have no locks, which is no reason not to train. */
    if (flock(dirfd(folder->listing), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(PLI_ERROR_IO, "another run is saving to %s", path);
    return check_and_clean(folder, path, resume);
}

void run_folder_close(run_folder *folder) {
    if (!folder->listing) return;
    flock(dirfd(folder->listing), LOCK_UN); /* a child forked meanwhile would keep it */
    closedir(folder->listing);
    folder->listing = NULL;
}
