/* The folder that a training run saves in, held for that run alone. */
#ifndef PLIANT_LM_TRAIN_RUN_FOLDER_H
#define PLIANT_LM_TRAIN_RUN_FOLDER_H

#include "lm/models/model.h"

#include <dirent.h>
#include <limits.h>

/* Starts as {0}. */
typedef struct {
    DIR *listing; /* holds the lock */
    char checkpoint_path[PATH_MAX];
    char former_path[PATH_MAX]; /* where the first release put it */
} run_folder;

/* To resume, the folder must have a checkpoint. */
pli_status run_folder_find(run_folder *folder, const char *path, bool resume);

/* The checkpoint to resume from. */
static inline const char *run_folder_resumed(const run_folder *folder) {
    return path_exists(folder->checkpoint_path) ? folder->checkpoint_path : folder->former_path;
}

/* Locks the folder, after run_folder_find. Refuses a folder that cannot be written or is another
 * run's, and unless resuming, one with anything that saving would replace. Close it even after a
 * failure. */
pli_status run_folder_open(run_folder *folder, const pli_model *model, const char *path,
                           bool resume);
void run_folder_close(run_folder *folder);

/* Before each save: makes the checkpoint's folder, and moves one there from the former place. */
pli_status run_folder_prepare_save(const run_folder *folder);

#endif
