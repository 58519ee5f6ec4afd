/* Whether a path is one of a model's files, so that no output is written over it. */
#include "base/file.h"
#include "lm/common/gguf_names.h"
#include "lm/load/base_model.h"
#include "lm/save/save_folder.h"

#include <fnmatch.h>
#include <fts.h>
#include <string.h>

/* Shards, templates, modules and a run's checkpoint may be one folder down. */
enum { DEEPEST_LEVEL = 2 };

static bool leads_to(const char *path, const struct stat *file) {
    struct stat about;
    return path && stat(path, &about) == 0 && file_is_same(&about, file);
}

/* An index or config.json may give weights any name. */
static bool is_model_name(const char *name) {
    return save_uses_name(name) || fnmatch("*.safetensors", name, 0) == 0 ||
           fnmatch("*.safetensors.index.json", name, 0) == 0 ||
           fnmatch("*/" MODEL_CONFIG, name, 0) == 0 || fnmatch("checkpoint/*", name, 0) == 0;
}

/* A file that is not there yet would be read the next time, or be written by a save. */
static bool would_join(arena *memory, const char *folder, const char *path) {
    const char *slash = strrchr(path, '/'), *name = slash ? slash + 1 : path;
    char *parent = arena_string(memory, path);
    if (parent) parent[name - path] = '\0';
    struct stat place;
    return parent && is_model_name(name) && stat(*parent ? parent : ".", &place) == 0 &&
           leads_to(folder, &place);
}

static bool is_in_folder(const char *folder, const struct stat *file) {
    FTS *walk = fts_open((char *[]){(char *)folder, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    bool found = false;
    for (FTSENT *entry; walk && !found && (entry = fts_read(walk));) {
        if (entry->fts_level == DEEPEST_LEVEL) fts_set(walk, entry, FTS_SKIP);
        const char *name = entry->fts_path + strlen(folder);
        found = entry->fts_info == FTS_F && file_is_same(entry->fts_statp, file) &&
                is_model_name(name + strspn(name, "/"));
    }
    if (walk) fts_close(walk);
    return found;
}

static bool is_part(arena *memory, const char *gguf, const struct stat *file) {
    for (int part = gguf_name_parse(gguf).parts; part > 0; part--)
        if (leads_to(gguf_name_of_part(memory, gguf, part), file)) return true;
    return leads_to(gguf, file);
}

bool pli_model_has_file(const char *model, const char *path, bool with_base) {
    if (!model || !*model || !path) return false;
    arena memory = {0};
    struct stat file;
    base_model base;
    bool found = would_join(&memory, model, path);
    if (!found && stat(path, &file) == 0)
        found = is_part(&memory, model, &file) || is_in_folder(model, &file) ||
                (with_base && base_model_is_elsewhere(model) &&
                 base_model_find(&base, &memory, model, true) == PLI_OK &&
                 pli_model_has_file(base.path, path, false));
    arena_free(&memory);
    return found;
}
