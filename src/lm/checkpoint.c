/* Finding and opening a model's weights. */
#include "lm/checkpoint.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/hub/paths.h"
#include "lm/packed_file.h"
#include "lm/settings.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

static const char single_name[] = "model.safetensors";
static const char index_name[] = "model.safetensors.index.json";

static pli_tensor_file *open_file(checkpoint *source, const char *path) {
    pli_tensor_file *file = model_files_tensors(source->origin, path);
    if (!file || VEC_PUSH(&source->memory, &source->files, file)) return file;
    pli_tensor_file_free(file);
    return NULL;
}

static pli_status add_tensor(checkpoint *source, const checkpoint_tensor *where, const char *name) {
    checkpoint_tensor *tensor = arena_copy(&source->memory, where, sizeof *where);
    if (!tensor) return PLI_ERROR_MEMORY;
    tensor->name = arena_string(&source->memory, name);
    bool added = tensor->name && VEC_PUSH(&source->memory, &source->tensors, tensor) &&
                 map_put(&source->by_name, &source->memory, name, strlen(name), tensor);
    return added ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status open_single(checkpoint *source, const char *path) {
    checkpoint_tensor where = {.path = path, .file = open_file(source, path)};
    if (!where.file) return pli_last_status();
    for (int i = 0; i < pli_tensor_file_count(where.file); i++)
        TRY(add_tensor(source, &where, pli_tensor_file_name(where.file, i)));
    return PLI_OK;
}

/* The path and file of a shard, opened once however many tensors it holds. */
static const checkpoint_tensor *open_shard(checkpoint *source, map *shards, const char *name) {
    checkpoint_tensor *shard = map_get(shards, name, strlen(name));
    if (shard) return shard;
    shard = ARENA_NEW(&source->memory, checkpoint_tensor, 1);
    if (!shard) return NULL;
    shard->path = folder_path(&source->memory, source->folder, name);
    shard->file = shard->path ? open_file(source, shard->path) : NULL;
    return shard->file && map_put(shards, &source->memory, name, strlen(name), shard) ? shard
                                                                                      : NULL;
}

static pli_status open_shards(checkpoint *source, const settings_file *index) {
    json_t *weight_map = json_object_get(index->root, "weight_map"), *value;
    if (!json_is_object(weight_map))
        return FAIL(PLI_ERROR_FORMAT, "%s: weight_map is missing", index->path);
    map shards = {0};
    const char *name;
    json_object_foreach(weight_map, name, value) {
        const char *shard_name = json_is_string(value) ? json_string_value(value) : "";
        if (!path_stays_inside(shard_name))
            return FAIL(PLI_ERROR_FORMAT, "%s: the shard \"%s\" of %s is not a file in the folder",
                        index->path, shard_name, name);
        const checkpoint_tensor *shard = open_shard(source, &shards, shard_name);
        if (!shard) return pli_last_status();
        if (!pli_tensor_file_has(shard->file, name))
            return FAIL(PLI_ERROR_FORMAT, "%s lacks the tensor %s, which %s puts there",
                        shard->path, name, index_name);
        TRY(add_tensor(source, shard, name));
    }
    return PLI_OK;
}

static pli_status open_packed(checkpoint *source) {
    source->packed = true;
    for (int number = 1, parts = 1; number <= parts; number++) {
        char name[64];
        snprintf(name, sizeof name, PACKED_PART, number);
        checkpoint_tensor where = {.path = folder_path(&source->memory, source->folder, name)};
        where.file = where.path ? open_file(source, where.path) : NULL;
        if (!where.file) return pli_last_status();
        TRY(packed_file_check(where.file, where.path, &parts));
        for (int i = 0; i < pli_tensor_file_count(where.file); i++) {
            const char *tensor = pli_tensor_file_name(where.file, i);
            if (packed_file_is_weight(tensor)) TRY(add_tensor(source, &where, tensor));
        }
    }
    return PLI_OK;
}

static pli_status open_gguf(checkpoint *source) {
    for (int i = 0; i < gguf_model_weight_count(source->gguf); i++) {
        const gguf_weight *weight = gguf_model_weight(source->gguf, i);
        TRY(add_tensor(source, &(checkpoint_tensor){.path = weight->path, .index = i},
                       weight->name));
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

static pli_status explain_missing_weights(const model_files *origin) {
    const char *folder = origin->folder;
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
    for (int i = 0; !origin->held && i < COUNT_OF(others); i++)
        if (folder_has(folder, others[i].pattern))
            return FAIL(others[i].status, "%s has no %s; %s", folder, single_name,
                        others[i].advice);
    return FAIL(PLI_ERROR_IO, "%s has neither %s nor %s", folder, single_name, index_name);
}

pli_status checkpoint_open(checkpoint *source, const model_origin *given) {
    const model_files *origin = &given->files;
    const char *folder = origin->folder;
    *source = (checkpoint){.origin = origin, .gguf = given->gguf, .folder = folder};
    if (source->gguf) return open_gguf(source);
    const char *index_path = folder_path(&source->memory, folder, index_name);
    const char *single_path = folder_path(&source->memory, folder, single_name);
    const char *packed_path = folder_path(&source->memory, folder, PACKED_FIRST_PART);
    if (!index_path || !single_path || !packed_path) return PLI_ERROR_MEMORY;
    if (!model_files_have(origin, index_path))
        return model_files_have(origin, single_path)   ? open_single(source, single_path)
               : model_files_have(origin, packed_path) ? open_packed(source)
                                                       : explain_missing_weights(origin);
    settings_file index;
    pli_status status = model_files_settings(origin, index_path, &index);
    if (status == PLI_OK) status = open_shards(source, &index);
    settings_close(&index);
    return status;
}

void checkpoint_close(checkpoint *source) {
    for (int i = 0; i < source->files.count; i++) pli_tensor_file_free(source->files.items[i]);
    arena_free(&source->memory);
    *source = (checkpoint){0};
}

checkpoint_tensor *checkpoint_find(const checkpoint *source, const char *name) {
    return map_get(&source->by_name, name, strlen(name));
}

pli_status checkpoint_describe(const checkpoint *source, checkpoint_tensor *tensor,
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
    TRY(pli_tensor_file_get(tensor->file, tensor->name, &view));
    *values = weight_values_of(view);
    return PLI_OK;
}

pli_status checkpoint_read(const checkpoint *source, checkpoint_tensor *tensor,
                           weight_values *values) {
    TRY(checkpoint_describe(source, tensor, values));
    if (source->packed) return packed_file_verify(tensor->file, tensor->path, tensor->name, values);
    if (!source->gguf) return PLI_OK;
    const void *data;
    TRY(gguf_model_read(source->gguf, tensor->index, &data));
    values->tensor.data = (void *)data;
    return PLI_OK;
}

void checkpoint_evict(const checkpoint *source, const checkpoint_tensor *tensor) {
    if (source->gguf)
        gguf_model_evict(source->gguf, tensor->index);
    else
        pli_tensor_file_evict(tensor->file, tensor->name);
}
