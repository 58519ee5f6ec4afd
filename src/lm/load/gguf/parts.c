/* Finding the parts of a split file, and checking that they belong together. */
#include "lm/load/gguf/parts.h"

#include "base/error.h"
#include "lm/common/gguf_names.h"

static pli_status open_file(gguf_parts *parts, const model_files *origin, const char *name,
                            gguf_file *file) {
    file->path = origin->held ? folder_path(&parts->memory, origin->folder, name)
                              : arena_string(&parts->memory, name);
    if (!file->path) return PLI_ERROR_MEMORY;
    if (!origin->held) TRY(mapping_open(&file->contents, file->path));
    for (int i = 0; origin->held && i < origin->held_count; i++)
        if (strcmp(origin->held[i].name, name) == 0)
            file->contents = (mapping){origin->held[i].bytes, origin->held[i].length, false};
    if (file->contents.bytes) return gguf_file_parse(file, &parts->memory);
    return FAIL(PLI_ERROR_IO, "%s is not among the files in memory", file->path);
}

/* Chooses the path, or the name of a file in memory. All GGUF files in memory must be parts of one
 * model. */
static pli_status choose_name(const model_files *origin, const char **name) {
    *name = origin->held ? NULL : origin->folder;
    for (int i = 0; origin->held && i < origin->held_count; i++) {
        const char *other = origin->held[i].name;
        if (!gguf_name_has_suffix(other)) continue;
        if (!*name) *name = other;
        gguf_name a = gguf_name_parse(*name), b = gguf_name_parse(other);
        if (a.parts != b.parts || a.stem_length != b.stem_length ||
            memcmp(*name, other, a.stem_length) != 0)
            return FAIL(PLI_ERROR_ARGUMENT, "the files in memory are of two models: %s and %s",
                        *name, other);
    }
    return *name ? PLI_OK : FAIL(PLI_ERROR_ARGUMENT, "no file in memory is named *.gguf");
}

typedef struct {
    int part, parts, tensors;
} split_keys;

static pli_status read_split_keys(gguf_file *file, split_keys *keys) {
    settings_file *metadata = &file->metadata;
    *keys = (split_keys){1, 1, file->tensor_count};
    int parts = settings_int(metadata, metadata->root, "split.count", 0, 0);
    if (parts > GGUF_MAX_PARTS)
        settings_fail(metadata, PLI_ERROR_UNSUPPORTED, "split.count is %d, and the limit is %d",
                      parts, GGUF_MAX_PARTS);
    if (parts <= 1) return metadata->status;
    int before = settings_int(metadata, metadata->root, "split.no", -1, 0);
    if (before >= parts)
        settings_fail(metadata, PLI_ERROR_FORMAT, "split.no is %d, but split.count is %d", before,
                      parts);
    int tensors = settings_int(metadata, metadata->root, "split.tensors.count", -1, 0);
    TRY(metadata->status);
    *keys = (split_keys){before + 1, parts, tensors};
    return PLI_OK;
}

static pli_status open_other_part(gguf_parts *parts, const model_files *origin, const char *given,
                                  split_keys wanted) {
    const char *name = gguf_name_of_part(&parts->memory, given, wanted.part);
    gguf_file *file = parts->files[wanted.part - 1] = ARENA_NEW(&parts->memory, gguf_file, 1);
    if (!name || !file) return PLI_ERROR_MEMORY;
    pli_status status = open_file(parts, origin, name, file);
    if (status != PLI_OK)
        return FAIL(status, "the model needs part %d of %d: %s", wanted.part, wanted.parts,
                    pli_last_error());
    split_keys found;
    TRY(read_split_keys(file, &found));
    if (memcmp(&found, &wanted, sizeof found) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "%s does not belong with %s: it is part %d of %d of a model of %d tensors, not "
                "part %d of %d of one of %d",
                file->path, parts->path, found.part, found.parts, found.tensors, wanted.part,
                wanted.parts, wanted.tensors);
}

static pli_status index_tensors(gguf_parts *parts, gguf_file *file) {
    for (gguf_tensor *tensor = file->tensors; tensor < file->tensors + file->tensor_count;
         tensor++) {
        const gguf_tensor *twin = gguf_parts_find(parts, tensor->name);
        if (twin && twin->file == file)
            return FAIL(PLI_ERROR_FORMAT, "%s is damaged: it has the tensor %s twice", file->path,
                        tensor->name);
        if (twin)
            return FAIL(PLI_ERROR_FORMAT, "%s and %s both have the tensor %s", twin->file->path,
                        file->path, tensor->name);
        if (!map_put(&parts->tensors, &parts->memory, tensor->name, strlen(tensor->name), tensor))
            return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

pli_status gguf_parts_open(gguf_parts *parts, const model_files *origin) {
    *parts = (gguf_parts){0};
    const char *name;
    split_keys keys;
    TRY(choose_name(origin, &name));
    TRY(open_file(parts, origin, name, &parts->given));
    parts->path = parts->given.path;
    TRY(read_split_keys(&parts->given, &keys));
    gguf_name named = gguf_name_parse(name);
    if (keys.parts > 1 && (named.part != keys.part || named.parts != keys.parts))
        return FAIL(PLI_ERROR_FORMAT,
                    "%s is part %d of %d, so its name must end in -%05d-of-%05d.gguf for the other "
                    "parts to be found",
                    parts->path, keys.part, keys.parts, keys.part, keys.parts);
    parts->files = ARENA_NEW(&parts->memory, gguf_file *, keys.parts);
    if (!parts->files) return PLI_ERROR_MEMORY;
    parts->count = keys.parts;
    parts->files[keys.part - 1] = &parts->given;
    for (int i = 0; i < parts->count; i++) {
        if (!parts->files[i])
            TRY(open_other_part(parts, origin, name,
                                (split_keys){i + 1, keys.parts, keys.tensors}));
        TRY(index_tensors(parts, parts->files[i]));
    }
    if (parts->tensors.count == (size_t)keys.tensors) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "%s: split.tensors.count is %d, but the %d parts have %zu tensors", parts->path,
                keys.tensors, keys.parts, parts->tensors.count);
}

void gguf_parts_close(gguf_parts *parts) {
    for (int i = 0; i < parts->count; i++)
        if (parts->files[i]) gguf_file_close(parts->files[i]);
    gguf_file_close(&parts->given); /* in case it was not listed yet */
    arena_free(&parts->memory);
    *parts = (gguf_parts){0};
}
