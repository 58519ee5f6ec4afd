/* The files of a model being loaded: those of a folder, or those that the caller holds in memory.
 */
#ifndef PLIANT_LM_COMMON_MODEL_FILES_H
#define PLIANT_LM_COMMON_MODEL_FILES_H

#include "base/text.h"
#include "lm/common/settings.h"
#include "pliant_lm.h"

typedef struct {
    const char *folder; /* for files in memory, only a name in messages */
    const pli_file *held;
    int held_count;
} model_files;

/* Each `path` is one that folder_path made from the folder. */
bool model_files_have(const model_files *files, const char *path);
pli_status model_files_read(const model_files *files, const char *path, text_buffer *contents);
pli_status model_files_settings(const model_files *files, const char *path, settings_file *file);
pli_tensor_file *model_files_tensors(const model_files *files, const char *path);

/* Refuses a list of files in memory if a name or its bytes are missing. */
pli_status model_files_check(const model_files *files);

#endif
