/* Gathering the files beside a model's weights, and laying an adapter's over its model's. */
#include "lm/load/aux_files.h"

#include "base/file.h"
#include "base/memory.h"
#include "lm/common/json_text.h"
#include "lm/common/paths.h"
#include "lm/load/folder_view.h"
#include "lm/text/tokenizer/loading.h"

#include <dirent.h>
#include <fnmatch.h>
#include <math.h>
#include <string.h>

enum { LARGEST_MIB = 512 };

/* The files of one kind describe one thing together, so they come from one folder. */
typedef enum { SETTINGS, VOCABULARY, TOKENS, TEMPLATES, KINDS } file_kind;

static const struct {
    const char *pattern;
    file_kind kind;
} known[] = {
    {MODEL_CONFIG, SETTINGS},
    {GENERATION_CONFIG, SETTINGS},
    {TOKENIZER_FILE, VOCABULARY},
    {"vocab.json", VOCABULARY},
    {"merges.txt", VOCABULARY},
    {"tokenizer.model", VOCABULARY},
    {VOCAB_LINES_FILE, VOCABULARY},
    {TOKENIZER_CONFIG, TOKENS},
    {"special_tokens_map.json", TOKENS},
    {"added_tokens.json", TOKENS},
    {"chat_template.jinja", TEMPLATES},
    {"chat_template.json", TEMPLATES},
    {TEMPLATE_FOLDER "/*.jinja", TEMPLATES},
};

/* Gives KINDS for a name that is no auxiliary file's. */
static file_kind kind_of(const char *name) {
    for (int i = 0; i < COUNT_OF(known); i++)
        if (fnmatch(known[i].pattern, name, FNM_PATHNAME) == 0) return known[i].kind;
    return KINDS;
}

bool aux_files_use_name(const char *name) { return kind_of(name) != KINDS; }

const pli_file *aux_files_find(const aux_files *set, const char *name) {
    for (int i = 0; i < set->files.count; i++)
        if (strcmp(set->files.items[i].name, name) == 0) return &set->files.items[i];
    return NULL;
}

static pli_status put(aux_files *set, const char *name, const void *bytes, size_t length) {
    char *copy = ARENA_NEW(&set->memory, char, length + 1);
    pli_file file = {arena_string(&set->memory, name), copy, length};
    if (!copy || !file.name) return PLI_ERROR_MEMORY;
    if (length) memcpy(copy, bytes, length);
    pli_file *old = (pli_file *)aux_files_find(set, name);
    if (old) *old = file;
    return old || VEC_PUSH(&set->memory, &set->files, file) ? PLI_OK : PLI_ERROR_MEMORY;
}

void aux_files_free(aux_files *set) {
    arena_free(&set->memory);
    *set = (aux_files){0};
}

/* ---- Reading ---- */

static pli_status read_file(aux_files *set, const char *name) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/%s", set->folder, name));
    if (!path_exists(path)) return PLI_OK;
    text_buffer text = {0};
    pli_status status = file_read_within(path, LARGEST_MIB, &text);
    if (status == PLI_OK) status = put(set, name, text.bytes, text.length);
    text_free(&text);
    return status;
}

static pli_status read_templates(aux_files *set) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/" TEMPLATE_FOLDER, set->folder));
    DIR *listing = opendir(path);
    if (!listing) return errno == ENOENT || errno == ENOTDIR ? PLI_OK : file_fail("open", path);
    pli_status status = PLI_OK;
    for (const struct dirent *entry; status == PLI_OK && (entry = readdir(listing));) {
        status = path_print(path, TEMPLATE_FOLDER "/%s", entry->d_name);
        if (status == PLI_OK && aux_files_use_name(path)) status = read_file(set, path);
    }
    closedir(listing);
    return status;
}

static pli_status read_files(aux_files *set, const model_files *files, bool with_config) {
    set->folder = arena_string(&set->memory, files->folder);
    if (!set->folder) return PLI_ERROR_MEMORY;
    for (int i = 0; i < files->held_count; i++)
        TRY(put(set, files->held[i].name, files->held[i].bytes, files->held[i].length));
    if (files->held) return PLI_OK;
    for (int i = 0; i < COUNT_OF(known); i++) {
        const char *name = known[i].pattern;
        if (!strchr(name, '*') && (with_config || strcmp(name, MODEL_CONFIG) != 0))
            TRY(read_file(set, name));
    }
    return read_templates(set);
}

pli_status aux_files_read(aux_files *set, const char *path) {
    folder_view view;
    pli_status status = folder_view_open(&view, &(model_files){.folder = path});
    if (status == PLI_OK) status = read_files(set, &view.files, true);
    folder_view_close(&view);
    return status;
}

pli_status aux_files_read_adapter(aux_files *set, const char *folder) {
    return read_files(set, &(model_files){.folder = folder}, false);
}

/* ---- Editing ---- */

static bool restore_integers(json_t *container);

/* Gives a new reference, or NULL if memory ran out. */
static json_t *restored(json_t *value) {
    double real = json_real_value(value);
    if (json_is_real(value) && real == rint(real) && fabs(real) <= 0x1p53)
        return json_integer((json_int_t)real);
    return restore_integers(value) ? json_incref(value) : NULL;
}

static bool restore_integers(json_t *container) {
    for (size_t i = 0; i < json_array_size(container); i++)
        if (json_array_set_new(container, i, restored(json_array_get(container, i))) != 0)
            return false;
    for (void *at = json_object_iter(container); at; at = json_object_iter_next(container, at))
        if (json_object_iter_set_new(container, at, restored(json_object_iter_value(at))) != 0)
            return false;
    return true;
}

pli_status aux_files_get_json(const aux_files *set, const char *name, json_t **object) {
    const pli_file *file = aux_files_find(set, name);
    const char *text = file ? file->bytes : "{}";
    size_t length = file ? file->length : strlen(text), mark = json_text_mark_bytes(text, length);
    json_error_t error;
    *object = json_parse(text + mark, length - mark, 0, &error);
    if (json_is_object(*object)) return PLI_OK;
    if (!*object) TRY(json_had_memory(&error));
    json_decref(*object);
    *object = NULL;

    /* The text is wrong, or has an integer such as the 31 digits of an unset model_max_length. */
    char path[PATH_MAX];
    TRY(path_print(path, "%s/%s", set->folder, name));
    settings_file reals;
    pli_status status = settings_parse(&reals, path, text, length);
    if (status == PLI_OK && !(*object = restored(reals.root))) status = mem_fail(sizeof(json_t));
    settings_close(&reals);
    return status;
}

pli_status aux_files_put_json(aux_files *set, const char *name, json_t *object) {
    text_buffer text = {0};
    json_text_print(&text, object, JSON_INDENT(2));
    text_add(&text, "\n");
    pli_status status =
        text.failed ? mem_fail(text.length) : put(set, name, text.bytes, text.length);
    text_free(&text);
    json_decref(object);
    return status;
}

/* ---- An adapter's files over its model's ---- */

static bool are_equal(const pli_file *a, const pli_file *b) {
    return a && b && a->length == b->length && memcmp(a->bytes, b->bytes, a->length) == 0;
}

/* Whether the set has files of this kind that the other lacks, or holds with other contents. */
static bool adds_to(const aux_files *set, const aux_files *other, file_kind kind) {
    for (const pli_file *file = set->files.items; file < set->files.items + set->files.count;
         file++)
        if (kind_of(file->name) == kind && !are_equal(file, aux_files_find(other, file->name)))
            return true;
    return false;
}

bool aux_files_tokenize_alike(const aux_files *a, const aux_files *b) {
    for (file_kind kind = VOCABULARY; kind < KINDS; kind++)
        if (adds_to(a, b, kind) || adds_to(b, a, kind)) return false;
    return true;
}

/* An adapter may have only the files of a slow tokenizer. The model's tokenizer.json then serves,
 * unless they show another vocabulary. */
static pli_status has_own_vocabulary(const aux_files *set, const aux_files *base, bool *own) {
    const pli_file *ours = aux_files_find(set, "tokenizer.model"),
                   *theirs = aux_files_find(base, "tokenizer.model");
    const pli_file *lines = aux_files_find(set, VOCAB_LINES_FILE);
    *own = aux_files_find(set, TOKENIZER_FILE) || (ours && theirs && !are_equal(ours, theirs)) ||
           (lines && !are_equal(lines, aux_files_find(base, VOCAB_LINES_FILE)));
    if (*own || !aux_files_find(set, "vocab.json")) return PLI_OK;
    json_t *tokens = NULL, *tokenizer = NULL;
    pli_status status = aux_files_get_json(set, "vocab.json", &tokens);
    if (status == PLI_OK) status = aux_files_get_json(base, TOKENIZER_FILE, &tokenizer);
    *own = !json_equal(tokens, json_object_get(json_object_get(tokenizer, "model"), "vocab"));
    json_decref(tokens);
    json_decref(tokenizer);
    return status;
}

/* An adapter that uses its base's vocabulary inherits the tokenizer settings that it lacks. An
 * adapter that uses its base's template inherits the key chat_template. */
static pli_status inherit_keys(aux_files *set, const aux_files *base, json_t *settings,
                               const bool own[static KINDS]) {
    if (!own[TOKENS] || (own[VOCABULARY] && own[TEMPLATES])) return PLI_OK;
    json_t *theirs, *value;
    TRY(aux_files_get_json(base, TOKENIZER_CONFIG, &theirs));
    bool changed = false, whole = true;
    const char *key;
    json_object_foreach(theirs, key, value) {
        bool is_template = strcmp(key, "chat_template") == 0;
        if (is_template ? own[TEMPLATES] || json_is_null(value)
                        : own[VOCABULARY] || json_object_get(settings, key))
            continue;
        whole = whole && json_object_set(settings, key, value) == 0;
        changed = true;
    }
    json_decref(theirs);
    if (!changed) return PLI_OK;
    return aux_files_put_json(set, TOKENIZER_CONFIG, whole ? json_incref(settings) : NULL);
}

pli_status aux_files_inherit(aux_files *set, const aux_files *base) {
    bool own[KINDS] = {[TOKENS] = aux_files_find(set, TOKENIZER_CONFIG) != NULL};
    TRY(has_own_vocabulary(set, base, &own[VOCABULARY]));
    json_t *settings;
    TRY(aux_files_get_json(set, TOKENIZER_CONFIG, &settings));
    own[TEMPLATES] = settings_value(settings, "chat_template") ||
                     aux_files_find(set, "chat_template.jinja") ||
                     aux_files_find(set, TEMPLATE_FOLDER "/default.jinja");
    pli_status status = inherit_keys(set, base, settings, own);
    json_decref(settings);
    for (int i = 0; status == PLI_OK && i < base->files.count; i++) {
        const pli_file *file = &base->files.items[i];
        if (!own[kind_of(file->name)] && !aux_files_find(set, file->name))
            status = put(set, file->name, file->bytes, file->length);
    }
    return status;
}
