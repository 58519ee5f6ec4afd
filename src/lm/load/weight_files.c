/* Finding and opening a model's weights. */
#include "lm/load/weight_files.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/common/paths.h"
#include "lm/common/settings.h"
#include "lm/load/aux_files.h"
#include "lm/load/packed_file.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static pli_tensor_file *open_file(weight_files *source, const model_files *files,
                                  const char *path) {
    pli_tensor_file *file = path ? model_files_tensors(files, path) : NULL;
    if (!file || VEC_PUSH(&source->memory, &source->files, file)) return file;
    pli_tensor_file_free(file);
    return NULL;
}

static pli_status add_tensor(weight_files *source, const file_tensor *where, const char *name) {
    file_tensor *earlier = weight_files_find(source, name);
    if (earlier) {
        const char *kept = earlier->name;
        *earlier = *where;
        earlier->name = kept;
        return PLI_OK;
    }
    file_tensor *tensor = arena_copy(&source->memory, where, sizeof *where);
    if (!tensor) return PLI_ERROR_MEMORY;
    tensor->name = arena_string(&source->memory, name);
    bool added = tensor->name && VEC_PUSH(&source->memory, &source->tensors, tensor) &&
                 map_put(&source->by_name, &source->memory, name, strlen(name), tensor);
    return added ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status open_single(weight_files *source, const char *name) {
    const char *path = folder_path(&source->memory, source->folder, name);
    file_tensor where = {.path = path, .file = open_file(source, source->model, path)};
    if (!where.file) return pli_last_status();
    for (int i = 0; i < pli_tensor_file_count(where.file); i++)
        TRY(add_tensor(source, &where, pli_tensor_file_name(where.file, i)));
    return PLI_OK;
}

pli_status weight_files_add_module(weight_files *source, const model_files *files,
                                   const char *folder) {
    char name[PATH_MAX];
    TRY(path_print(name, "%s/" WEIGHTS_SINGLE, folder));
    const char *path = folder_path(&source->memory, files->folder, name);
    file_tensor where = {
        .path = path, .prefix = strlen(folder) + 1, .file = open_file(source, files, path)};
    if (!where.file) return pli_last_status();
    for (int i = 0; i < pli_tensor_file_count(where.file); i++) {
        TRY(path_print(name, "%s.%s", folder, pli_tensor_file_name(where.file, i)));
        TRY(add_tensor(source, &where, name));
    }
    return PLI_OK;
}

static int by_name(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* As in transformers, the index only names the files. All their tensors count, and of two with one
 * name the one in the later file. */
static pli_status open_shards(weight_files *source, const settings_file *index) {
    json_t *weight_map = json_object_get(index->root, "weight_map"), *value;
    if (json_object_size(weight_map) == 0)
        return FAIL(PLI_ERROR_FORMAT, "%s: weight_map is missing", index->path);
    const char **shards = ARENA_NEW(&source->memory, const char *, json_object_size(weight_map));
    if (!shards) return PLI_ERROR_MEMORY;
    size_t count = 0;
    const char *name;
    json_object_foreach(weight_map, name, value) {
        const char *shard = json_is_string(value) ? json_string_value(value) : "";
        if (!path_stays_inside(shard))
            return FAIL(PLI_ERROR_FORMAT, "%s: the shard \"%s\" of %s is not a file in the folder",
                        index->path, shard, name);
        shards[count++] = shard;
    }
    qsort(shards, count, sizeof *shards, by_name);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(shards[i], shards[i - 1]) != 0) TRY(open_single(source, shards[i]));
    return PLI_OK;
}

static pli_status open_index(weight_files *source, const char *name) {
    settings_file index;
    pli_status status = model_files_settings(
        source->model, folder_path(&source->memory, source->folder, name), &index);
    if (status == PLI_OK) status = open_shards(source, &index);
    settings_close(&index);
    return status;
}

static pli_status open_packed(weight_files *source) {
    source->packed = true;
    for (int number = 1, parts = 1; number <= parts; number++) {
        char name[64];
        snprintf(name, sizeof name, PACKED_PART, number);
        file_tensor where = {.path = folder_path(&source->memory, source->folder, name)};
        where.file = open_file(source, source->model, where.path);
        if (!where.file) return pli_last_status();
        TRY(packed_file_check(where.file, where.path, &parts));
        for (int i = 0; i < pli_tensor_file_count(where.file); i++) {
            const char *tensor = pli_tensor_file_name(where.file, i);
            if (packed_file_is_weight(tensor)) TRY(add_tensor(source, &where, tensor));
        }
    }
    return PLI_OK;
}

static pli_status open_gguf(weight_files *source) {
    for (int i = 0; i < gguf_model_weight_count(source->gguf); i++) {
        const gguf_weight *weight = gguf_model_weight(source->gguf, i);
        TRY(add_tensor(source, &(file_tensor){.path = weight->path, .index = i}, weight->name));
    }
    return PLI_OK;
}

static bool folder_has(const char *folder, const char *pattern) {
    DIR *listing = opendir(folder);
    if (!listing) return false;
    const struct dirent *entry = readdir(listing);
    while (entry && fnmatch(pattern, entry->d_name, 0) != 0) entry = readdir(listing);
    bool found = entry != NULL;
    closedir(listing);
    return found;
}

static pli_status explain_missing_weights(const model_files *model) {
    const char *folder = model->folder;
    static const struct {
        const char *pattern;
        pli_status status;
        const char *advice;
    } others[] = {
        {"model-*-of-*.safetensors", PLI_ERROR_IO,
         "its shards need model.safetensors.index.json, which is missing"},
        {"packed-*.safetensors", PLI_ERROR_IO,
         "its parts need " PACKED_FIRST_PART ", which is missing"},
        {"*model*.bin", PLI_ERROR_UNSUPPORTED,
         "Pliant does not read .bin weights: load the model in transformers, and write it again "
         "with save_pretrained"},
        {"*.gguf", PLI_ERROR_UNSUPPORTED,
         "for a GGUF model, give the path of the .gguf file itself"},
    };
    for (int i = 0; !model->held && i < COUNT_OF(others); i++)
        if (folder_has(folder, others[i].pattern))
            return FAIL(others[i].status, "%s has no %s; %s", folder, WEIGHTS_SINGLE,
                        others[i].advice);
    return FAIL(PLI_ERROR_IO, "%s has neither %s nor %s", folder, WEIGHTS_SINGLE, WEIGHTS_INDEX);
}

static const char *const weight_patterns[] = {
    "model.safetensors",    "model.safetensors.index.json", "model-*.safetensors",
    "packed-*.safetensors", "pytorch_model*.bin",           "pytorch_model.bin.index.json"};

bool weight_files_use_name(const char *name) {
    for (int i = 0; i < COUNT_OF(weight_patterns); i++)
        if (fnmatch(weight_patterns[i], name, 0) == 0) return true;
    return false;
}

bool weight_files_are_in(const char *folder) {
    char path[PATH_MAX];
    if (path_print(path, "%s/" MODEL_CONFIG, folder) != PLI_OK || !path_exists(path)) return false;
    for (int i = 0; i < COUNT_OF(weight_patterns); i++)
        if (folder_has(folder, weight_patterns[i])) return true;
    /* A file that cannot be read is left for loading to explain. */
    settings_file config;
    bool names_weights =
        settings_open(&config, path) != PLI_OK || settings_value(config.root, WEIGHTS_NAME_KEY);
    settings_close(&config);
    return names_weights;
}

pli_status weight_files_named_by(const json_t *config, const char **name, bool *is_index) {
    const json_t *value = settings_value(config, WEIGHTS_NAME_KEY);
    *name = json_string_value(value);
    *is_index = *name && fnmatch("*.safetensors.index.json", *name, 0) == 0;
    if (!value || (*name && path_stays_inside(*name) &&
                   (*is_index || fnmatch("*.safetensors", *name, 0) == 0)))
        return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                MODEL_CONFIG ": " WEIGHTS_NAME_KEY
                             " must be a safetensors file or index in the folder, not %s",
                json_text_describe(value).text);
}

/* A broken link counts only if there are no other weights, so that the error then names it. */
static bool has_file(const weight_files *source, const char *name, bool even_broken) {
    char path[PATH_MAX];
    return path_print(path, "%s/%s", source->folder, name) == PLI_OK &&
           model_files_have(source->model, path) &&
           (even_broken || source->model->held || access(path, F_OK) == 0);
}

pli_status weight_files_open(weight_files *source, const folder_view *given, const json_t *config) {
    *source =
        (weight_files){.model = &given->files, .gguf = given->gguf, .folder = given->files.folder};
    if (source->gguf) return open_gguf(source);
    const char *named;
    bool is_index;
    pli_status status = weight_files_named_by(config, &named, &is_index);
    if (status != PLI_OK) return FAIL(status, "%s/%s", source->folder, pli_last_error());
    if (named) return is_index ? open_index(source, named) : open_single(source, named);
    bool has_index = has_file(source, WEIGHTS_INDEX, true);
    if (has_file(source, WEIGHTS_SINGLE, !has_index)) return open_single(source, WEIGHTS_SINGLE);
    if (has_index) return open_index(source, WEIGHTS_INDEX);
    return has_file(source, PACKED_FIRST_PART, true) ? open_packed(source)
                                                     : explain_missing_weights(source->model);
}

void weight_files_close(weight_files *source) {
    for (int i = 0; i < source->files.count; i++) pli_tensor_file_free(source->files.items[i]);
    arena_free(&source->memory);
    *source = (weight_files){0};
}

file_tensor *weight_files_find(const weight_files *source, const char *name) {
    return map_get(&source->by_name, name, strlen(name));
}

pli_status weight_files_describe(const weight_files *source, file_tensor *tensor,
                                 weight_values *values) {
    if (source->packed)
        return packed_file_describe(tensor->file, tensor->path, tensor->name, tensor->shape,
                                    values);
    if (source->gguf) {
        const gguf_weight *weight = gguf_model_weight(source->gguf, tensor->index);
        *values =
            (weight_values){.tensor = {NULL, weight->dtype, weight->rank, weight->shape, NULL},
                            .bytes = weight->bytes,
                            .quantization = weight->quantization};
        return PLI_OK;
    }
    pli_tensor view;
    TRY(pli_tensor_file_get(tensor->file, tensor->name + tensor->prefix, &view));
    *values = weight_values_of(view);
    return PLI_OK;
}

pli_status weight_files_read(const weight_files *source, file_tensor *tensor,
                             weight_values *values) {
    TRY(weight_files_describe(source, tensor, values));
    if (source->packed) return packed_file_verify(tensor->file, tensor->path, tensor->name, values);
    if (!source->gguf) return PLI_OK;
    const void *data;
    TRY(gguf_model_read(source->gguf, tensor->index, &data));
    values->tensor.data = (void *)data;
    return PLI_OK;
}

void weight_files_evict(const weight_files *source, const file_tensor *tensor) {
    if (source->gguf)
        gguf_model_evict(source->gguf, tensor->index);
    else
        pli_tensor_file_evict(tensor->file, tensor->name + tensor->prefix);
}
