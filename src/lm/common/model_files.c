/* Opening a model's files, wherever they are. */
#include "lm/common/model_files.h"

#include "base/error.h"
#include "base/file.h"
#include "base/memory.h"

#include <string.h>

/* Finds a file in memory. Returns NULL, with an error, if the caller did not supply it. */
static const pli_file *find(const model_files *files, const char *path) {
    const char *name = path + strlen(files->folder);
    name += *name == '/';
    for (int i = 0; i < files->held_count; i++)
        if (strcmp(files->held[i].name, name) == 0) return &files->held[i];
    pli_fail(PLI_ERROR_IO, "%s is not among the files in memory", path);
    return NULL;
}

bool model_files_have(const model_files *files, const char *path) {
    return files->held ? find(files, path) != NULL : path_exists(path);
}

pli_status model_files_read(const model_files *files, const char *path, text_buffer *contents) {
    if (!files->held) return file_read_within(path, SETTINGS_LIMIT_MIB, contents);
    const pli_file *held = find(files, path);
    if (!held) return PLI_ERROR_IO;
    text_append(contents, held->bytes, held->length);
    return contents->failed ? mem_fail(held->length) : PLI_OK;
}

pli_status model_files_settings(const model_files *files, const char *path, settings_file *file) {
    if (!files->held || !path) return settings_open(file, path);
    const pli_file *held = find(files, path);
    *file = (settings_file){.path = path, .status = PLI_ERROR_IO};
    return held ? settings_parse(file, path, held->bytes, held->length) : file->status;
}

pli_tensor_file *model_files_tensors(const model_files *files, const char *path) {
    if (!files->held) return pli_tensor_file_open(path);
    const pli_file *held = find(files, path);
    return held ? pli_tensor_file_open_bytes(path, held->bytes, held->length) : NULL;
}

pli_status model_files_check(const model_files *files) {
    if (files->held_count < 0 || (files->held_count > 0 && !files->held))
        return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: file_count is %d, with %s files",
                    files->held_count, files->held ? "some" : "no");
    for (int i = 0; i < files->held_count; i++)
        if (!files->held[i].name || !files->held[i].bytes)
            return FAIL(PLI_ERROR_ARGUMENT, "pli_model_options: file %d has no name or no bytes",
                        i);
    return PLI_OK;
}
