/* Finding out before the first step, and not after the last, whether saving is safe. */
#include "lm/train/run_folder.h"

#include "base/file.h"
#include "lm/hub/paths.h"
#include "lm/save.h"

#include <errno.h>
#include <fnmatch.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#define CHECKPOINT "checkpoint.safetensors"

/* What a save that was killed leaves behind: NAME.PID-COUNT.partial. */
static bool is_abandoned_draft(const char *name) {
    if (fnmatch("*.[0-9]*-[0-9]*.partial", name, 0) != 0) return false;
    char target[NAME_MAX + 1];
    snprintf(target, sizeof target, "%s", name);
    for (int part = 0; part < 2; part++) *strrchr(target, '.') = '\0';
    return strcmp(target, CHECKPOINT) == 0 || save_uses_name(target);
}

static pli_status survey(const run_folder *folder, const char *path, bool resume) {
    if (!resume && path_exists(folder->checkpoint_path))
        return FAIL(PLI_ERROR_ARGUMENT, "%s exists: resume that run, or save to another folder",
                    folder->checkpoint_path);
    for (const struct dirent *entry; (entry = readdir(folder->listing));) {
        if (!resume && save_uses_name(entry->d_name))
            return FAIL(PLI_ERROR_ARGUMENT, "%s already holds %s; save to another folder", path,
                        entry->d_name);
        if (is_abandoned_draft(entry->d_name)) unlinkat(dirfd(folder->listing), entry->d_name, 0);
    }
    file_draft trial;
    TRY(file_draft_open(&trial, folder->checkpoint_path));
    file_draft_abandon(&trial);
    return PLI_OK;
}

pli_status run_folder_find(run_folder *folder, const char *path, bool resume) {
    TRY(path_print(folder->checkpoint_path, "%s/" CHECKPOINT, path));
    if (!resume || path_exists(folder->checkpoint_path)) return PLI_OK;
    return FAIL(PLI_ERROR_IO, "%s has no " CHECKPOINT " to resume from", path);
}

pli_status run_folder_open(run_folder *folder, const pli_model *model, const char *path,
                           bool resume) {
    TRY(save_make_folder(model, path));
    folder->listing = opendir(path);
    if (!folder->listing) return file_fail("open", path);
    /* Some file systems have no locks, which is no reason not to train. */
    if (flock(dirfd(folder->listing), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK)
        return FAIL(PLI_ERROR_IO, "another run is saving to %s", path);
    return survey(folder, path, resume);
}

void run_folder_close(run_folder *folder) {
    if (folder->listing) closedir(folder->listing);
    folder->listing = NULL;
}
