/* The folder that a training run saves in, held for that run alone. */
#ifndef PLIANT_LM_TRAIN_RUN_FOLDER_H
#define PLIANT_LM_TRAIN_RUN_FOLDER_H

#include "lm/model.h"

#include <dirent.h>
#include <limits.h>

/* Starts as {0}. */
typedef struct {
    DIR *listing; /* holds the lock */
    char checkpoint_path[PATH_MAX];
} run_folder;

/* To resume, the folder must have a checkpoint. */
pli_status run_folder_find(run_folder *folder, const char *path, bool resume);

/* Then, to save: refuses a folder that cannot be written or is another run's, and unless resuming,
 * one with anything that saving would replace. Close it even after a failure. */
pli_status run_folder_open(run_folder *folder, const pli_model *model, const char *path,
                           bool resume);
void run_folder_close(run_folder *folder);

#endif
