/* Reading a tokenizer's settings, and adding the tokens that they name to its added_tokens. In that
 * list a later entry replaces an earlier one of the same text, and keeps its id. */
#include "lm/text/tokenizer/configure.h"

#include "base/map.h"
#include "lm/common/json_text.h"
#include "lm/fields/fields.h"
#include "lm/text/tokenizer/added.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    arena memory;
    settings_file settings, tokens_map, added, config;
    const tokenizer_class *class;
    json_t *list;               /* the document's added_tokens */
    map by_text;                /* each text's latest entry */
    map file_ids, file_texts;   /* the entries that tokenizer.json came with */
    json_t *defaults;           /* the class's tokens */
    json_t *named;              /* each role's token, as a string or an object */
    const json_t *extra_tokens; /* special tokens with no role */
} configuration;

static void check_memory(configuration *work, bool had_memory) {
    if (!had_memory) settings_fail(&work->settings, PLI_ERROR_MEMORY, "out of memory");
}

/* A token is written as its text, or as an object with that and its flags. */
static json_t *text_of(const json_t *token) {
    json_t *text = json_is_object(token) ? json_object_get(token, "content") : (json_t *)token;
    return json_is_string(text) ? text : NULL;
}

static json_t *look_up(const map *by_text, const json_t *token) {
    const json_t *text = text_of(token);
    return text ? map_get(by_text, json_string_value(text), json_string_length(text)) : NULL;
}

static void index_token(configuration *work, map *by_text, json_t *token) {
    const json_t *text = text_of(token);
    if (text)
        check_memory(work, map_put(by_text, &work->memory, json_string_value(text),
                                   json_string_length(text), token));
}

/* Appends a token to added_tokens. It is special if it says so or `special` is set, and by default
 * only other tokens are normalized. A negative `id` means that it has none. */
static void add_entry(configuration *work, settings_file *source, const char *key,
                      const json_t *token, bool special, json_int_t id) {
    static const char *const flags[] = {"single_word", "lstrip", "rstrip", "normalized"};
    if (!text_of(token)) {
        settings_fail(source, PLI_ERROR_FORMAT, "%s has %s, which is not a token", key,
                      json_text_describe(token).text);
        return;
    }
    special |= settings_flag(source, token, "special", false);
    json_t *entry = json_pack("{sO sb sb sI sb}", "content", text_of(token), "special", special,
                              "normalized", !special, "id", id < 0 ? 0 : id, ANY_ID, id < 0);
    int failed = json_array_append_new(work->list, entry);
    for (int i = 0; !failed && i < COUNT_OF(flags); i++)
        if (settings_value(token, flags[i]))
            failed = json_object_set(entry, flags[i],
                                     json_boolean(settings_flag(source, token, flags[i], false)));
    check_memory(work, !failed);
    if (!failed) index_token(work, &work->by_text, entry);
}

/* ---- Special tokens that the settings name ---- */

static void name_tokens(configuration *work, const json_t *source, bool any_key) {
    const char *key;
    json_t *token;
    json_object_foreach((json_t *)source, key, token) {
        if ((any_key || fnmatch("*_token", key, 0) == 0) && (text_of(token) || json_is_null(token)))
            check_memory(work, json_object_set(work->named, key, token) == 0);
    }
}

static const json_t *list_of(const json_t *source, const char *key) {
    const json_t *list = json_object_get(source, key);
    return json_array_size(list) ? list : NULL;
}

/* New tokens get their ids in the order of their roles. */
static void gather_named(configuration *work) {
    static const char roles[] =
        "{\"bos_token\": null, \"eos_token\": null, \"unk_token\": null, \"sep_token\": null, "
        "\"pad_token\": null, \"cls_token\": null, \"mask_token\": null}";
    work->defaults = json_loads(work->class->special_tokens, 0, NULL);
    work->named = json_loads(roles, 0, NULL);
    check_memory(work, json_object_update(work->named, work->defaults) == 0);
    const json_t *sources[] = {work->settings.root, work->tokens_map.root};
    for (int i = 0; i < COUNT_OF(sources); i++) {
        name_tokens(work, sources[i], false);
        name_tokens(work, json_object_get(sources[i], "extra_special_tokens"), true);
        name_tokens(work, json_object_get(sources[i], "model_specific_special_tokens"), true);
        if (!work->extra_tokens) work->extra_tokens = list_of(sources[i], "extra_special_tokens");
        if (!work->extra_tokens)
            work->extra_tokens = list_of(sources[i], "additional_special_tokens");
    }
}

static void add_special(configuration *work, settings_file *source, const char *key,
                        const json_t *token, bool has_role) {
    if (json_is_null(token)) return;
    json_t *entry = look_up(&work->by_text, token);
    if (work->class->resets_special || !entry) {
        /* A token saved as an AddedToken object, with "__type", has its own "special" flag. */
        bool special = work->class->resets_special || !json_object_get(token, "__type");
        const json_t *text = work->class->resets_special && text_of(token) ? text_of(token) : token;
        add_entry(work, source, key, text, special, -1);
        entry = look_up(&work->by_text, token);
    }
    if (!has_role || !entry || json_is_true(json_object_get(entry, "special"))) return;
    /* Unless a class rebuilds the tokenizer, an entry of tokenizer.json keeps its flags. */
    if (!work->class->stages && entry == look_up(&work->file_texts, token)) return;
    if (!spec_get(entry, "normalized"))
        check_memory(work, json_object_set(entry, "normalized", json_true()) == 0);
    check_memory(work, json_object_set(entry, "special", json_true()) == 0);
}

/* The file to name in a message about the value of `key`. */
static settings_file *source_of(configuration *work, const char *key, const json_t *value) {
    bool in_map = value == json_object_get(work->tokens_map.root, key);
    return in_map ? &work->tokens_map : &work->settings;
}

static void add_special_list(configuration *work, const json_t *list) {
    settings_file *source = source_of(work, "extra_special_tokens", list);
    if (source == &work->settings) source = source_of(work, "additional_special_tokens", list);
    for (size_t i = 0; i < json_array_size(list); i++)
        add_special(work, source, "the list of special tokens", json_array_get(list, i), false);
}

/* T5's sentinel tokens stand in for a list of special tokens. */
static void add_extra_ids(configuration *work) {
    enum { MAX_EXTRA_IDS = 1 << 16 };
    const char *key = "extra_ids";
    int count = settings_int(&work->settings, work->settings.root, key, work->class->extra_ids, 0);
    if (count > MAX_EXTRA_IDS)
        settings_fail(&work->settings, PLI_ERROR_UNSUPPORTED, "%s is above %d", key, MAX_EXTRA_IDS);
    for (int i = 0; i < count && work->settings.status == PLI_OK; i++) {
        char name[sizeof "<extra_id_2147483647>"];
        snprintf(name, sizeof name, "<extra_id_%d>", i);
        json_t *token = json_string(name);
        check_memory(work, token);
        if (token) add_special(work, &work->settings, key, token, false);
        json_decref(token);
    }
}

static void add_named(configuration *work) {
    const char *key;
    json_t *token;
    json_object_foreach(work->named, key, token) {
        add_special(work, source_of(work, key, token), key, token, true);
    }
    add_special_list(work, work->extra_tokens);
    if (work->class->extra_ids && !work->extra_tokens) add_extra_ids(work);
    add_special_list(work, list_of(work->tokens_map.root, "extra_special_tokens"));
}

/* ---- Tokens that the settings number ---- */

typedef struct {
    int32_t id;
    const char *key;
    const json_t *value;
} numbered_token;

static int compare_ids(const void *left, const void *right) {
    const numbered_token *a = left, *b = right;
    return (a->id > b->id) - (a->id < b->id);
}

/* Sorts an object's entries by id, where either the keys or the values are ids. The list ends with
 * a NULL key. */
static numbered_token *sort_by_id(configuration *work, settings_file *source, const json_t *object,
                                  bool ids_are_keys) {
    numbered_token *tokens = ARENA_NEW(&work->memory, numbered_token, json_object_size(object) + 1);
    check_memory(work, tokens);
    if (!tokens) return NULL;
    size_t count = 0;
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)object, key, value) {
        char *end;
        int32_t number;
        long id = strtol(key, &end, 10);
        if (ids_are_keys ? end == key || *end : !json_text_int32(value, &number))
            id = -1;
        else if (!ids_are_keys)
            id = number;
        if (id < 0 || id > MAX_TOKEN_ID) {
            settings_fail(source, PLI_ERROR_FORMAT,
                          "the added token \"%.100s\" needs an id from 0 to %d", key, MAX_TOKEN_ID);
            return NULL;
        }
        tokens[count++] = (numbered_token){(int32_t)id, key, value};
    }
    qsort(tokens, count, sizeof *tokens, compare_ids);
    return tokens;
}

static bool has_same_flags(const json_t *a, const json_t *b) {
    static const char *const flags[] = {"special", "normalized", "single_word", "lstrip", "rstrip"};
    for (int i = 0; i < COUNT_OF(flags); i++)
        if (!json_equal(json_object_get(a, flags[i]), json_object_get(b, flags[i]))) return false;
    return true;
}

static void add_tokens_by_id(configuration *work, const json_t *decoder) {
    const char *key = "added_tokens_decoder";
    if (!json_is_object(decoder))
        settings_fail(&work->settings, PLI_ERROR_FORMAT, "%s must be an object, not %s", key,
                      json_text_describe(decoder).text);
    const numbered_token *token = sort_by_id(work, &work->settings, decoder, true);
    for (; token && token->key; token++)
        if (!has_same_flags(look_up(&work->by_text, token->value), token->value))
            add_entry(work, &work->settings, key, token->value, false, token->id);
}

/* added_tokens.json has only texts and ids. An entry is skipped if tokenizer.json has either. */
static void add_plain_tokens(configuration *work) {
    map special = {0};
    const char *key;
    json_t *named;
    json_object_foreach(work->named, key, named) index_token(work, &special, named);
    for (size_t i = 0; i < json_array_size(work->extra_tokens); i++)
        index_token(work, &special, json_array_get(work->extra_tokens, i));
    const numbered_token *token = sort_by_id(work, &work->added, work->added.root, false);
    for (; token && token->key; token++) {
        json_t *text = json_string(token->key);
        check_memory(work, text);
        if (text && !look_up(&work->by_text, text) &&
            !map_get(&work->file_ids, &token->id, sizeof token->id))
            add_entry(work, &work->added, token->key, text, look_up(&special, text), token->id);
        json_decref(text);
    }
}

/* ---- The files ---- */

static pli_status open_optional(configuration *work, const model_files *files, const char *name,
                                settings_file *file) {
    file->path = folder_path(&work->memory, files->folder, name);
    if (!file->path) return PLI_ERROR_MEMORY;
    if (!model_files_have(files, file->path)) return PLI_OK;
    TRY(model_files_settings(files, file->path, file));
    return spec_within(file->path, fields_check(&tokenizer_fields, NULL, file->root));
}

/* A tokenizer works without config.json, so only running out of memory is an error here. Loading
 * the model reports the others. */
static pli_status open_config(configuration *work, const model_files *files) {
    const char *path = folder_path(&work->memory, files->folder, "config.json");
    if (!path || (model_files_have(files, path) &&
                  model_files_settings(files, path, &work->config) == PLI_ERROR_MEMORY))
        return PLI_ERROR_MEMORY;
    return PLI_OK;
}

static void index_file(configuration *work, json_t *root) {
    if (!spec_get(root, "added_tokens"))
        check_memory(work, json_object_set_new(root, "added_tokens", json_array()) == 0);
    work->list = json_object_get(root, "added_tokens");
    for (size_t i = 0; i < json_array_size(work->list); i++) {
        json_t *entry = json_array_get(work->list, i);
        int32_t id;
        if (!json_text_int32(json_object_get(entry, "id"), &id)) continue;
        index_token(work, &work->by_text, entry);
        index_token(work, &work->file_texts, entry);
        check_memory(work, map_put(&work->file_ids, &work->memory, &id, sizeof id, entry));
    }
}

static void note_extras(configuration *work, tokenizer_extras *extras) {
    extras->named_tokens = json_object();
    check_memory(work, extras->named_tokens);
    const char *key;
    json_t *token;
    json_object_foreach(work->named, key, token) {
        /* If the file lacks the class's default EOS, the model does not know that token, so it must
         * not be used to end a text, unless the class itself closes each text with a token. */
        bool foreign = strcmp(key, "eos_token") == 0 && !work->class->closing &&
                       token == json_object_get(work->defaults, key) &&
                       !look_up(&work->file_texts, token);
        if (text_of(token) && !foreign)
            check_memory(work, json_object_set(extras->named_tokens, key, text_of(token)) == 0);
    }
    extras->split_special =
        settings_flag(&work->settings, work->settings.root, "split_special_tokens", false);
    extras->cleans_up =
        json_is_true(settings_value(work->settings.root, "clean_up_tokenization_spaces"));
    extras->class = work->class;
}

/* Notes what a model's input has, and how it is cut. */
static void note_inputs(settings_file *settings, tokenizer_extras *extras) {
    const json_t *names = settings_value(settings->root, "model_input_names");
    extras->hides_types = names || !extras->class->gives_types;
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        if (name && strcmp(name, "token_type_ids") == 0) extras->hides_types = false;
    }
    const char *key = "truncation_side";
    const char *side =
        settings_string(settings, settings->root, key, extras->truncates_left ? "left" : "right");
    extras->truncates_left = strcmp(side, "left") == 0;
    if (!extras->truncates_left && strcmp(side, "right") != 0)
        settings_fail(settings, PLI_ERROR_FORMAT,
                      "%s must be \"left\" or \"right\", not \"%.100s\"", key, side);
    /* transformers writes 1e30 for no limit. */
    const json_t *limit = json_object_get(settings->root, "model_max_length");
    int32_t length;
    if (json_text_int32(limit ? limit : json_object_get(settings->root, "max_len"), &length) &&
        length > 0)
        extras->max_length = (size_t)length;
}

/* The class's model and post-processor are built from the named tokens. */
static void apply_named(configuration *work, json_t *root) {
    const tokenizer_class *class = work->class;
    const char *unknown = class->model == MODEL_WORDPIECE ? "unk_token" : NULL;
    const char *needed[] = {unknown, class->closing, class->closing ? class->opening : NULL};
    for (int i = 0; i < COUNT_OF(needed); i++)
        if (needed[i] && !json_string_length(text_of(json_object_get(work->named, needed[i]))))
            settings_fail(&work->settings, PLI_ERROR_UNSUPPORTED, "%s is empty, and %s needs it",
                          needed[i], class->name);
    if (unknown)
        check_memory(work, json_object_set(json_object_get(root, "model"), unknown,
                                           text_of(json_object_get(work->named, unknown))) == 0);
    if (class->shape) json_object_del(root, "post_processor");
}

/* With no settings, a BPE file is used as it is. Any other gets the class of its model_type. */
static bool has_class(const configuration *work, const tokenizer_document *document) {
    if (work->settings.root || work->tokens_map.root || work->added.root || document->lacks_stages)
        return true;
    token_model_type type;
    return work->config.root && token_model_type_of(document, &type) == PLI_OK && type != MODEL_BPE;
}

static pli_status configure(configuration *work, tokenizer_document *document,
                            const model_files *files, tokenizer_extras *extras) {
    TRY(open_optional(work, files, "tokenizer_config.json", &work->settings));
    /* With added_tokens_decoder, transformers reads neither of the two older files. */
    const json_t *decoder = settings_value(work->settings.root, "added_tokens_decoder");
    if (!decoder) TRY(open_optional(work, files, "special_tokens_map.json", &work->tokens_map));
    if (!decoder) TRY(open_optional(work, files, "added_tokens.json", &work->added));
    TRY(open_config(work, files));
    if (!has_class(work, document)) return PLI_OK;

    json_t *root = document->root;
    index_file(work, root);
    if (!json_is_array(work->list)) return work->settings.status; /* loading refuses it later */
    work->class = tokenizer_class_apply(document, &work->settings, work->config.root);
    gather_named(work);
    apply_named(work, root);
    TRY(work->settings.status);
    if (decoder) add_tokens_by_id(work, decoder);
    add_plain_tokens(work);
    TRY(work->added.status);
    add_named(work);
    TRY(work->tokens_map.status);
    note_extras(work, extras);
    note_inputs(&work->settings, extras);
    return work->settings.status;
}

pli_status tokenizer_configure(tokenizer_document *document, const model_files *files,
                               tokenizer_extras *extras) {
    configuration work = {0};
    pli_status status = configure(&work, document, files, extras);
    json_decref(work.named);
    json_decref(work.defaults);
    settings_close(&work.settings);
    settings_close(&work.tokens_map);
    settings_close(&work.added);
    settings_close(&work.config);
    arena_free(&work.memory);
    return status;
}
