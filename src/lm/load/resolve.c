/* From a model's name to a folder or a GGUF file: which files make a model, and when the cache will
 * do. */
#include "lm/load/resolve.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "lm/common/gguf_names.h"
#include "lm/common/held_error.h"
#include "lm/hub/gguf_choice.h"
#include "lm/hub/repo.h"
#include "lm/load/adapter_files.h"
#include "lm/load/aux_files.h"
#include "lm/load/gguf/gguf_model.h"
#include "lm/load/sentence_files.h"
#include "lm/load/weight_files.h"
#include "lm/text/tokenizer/loading.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define TOOL_TEMPLATE TEMPLATE_FOLDER "/tool_use.jinja"

typedef struct {
    hub_repo *repo;
    commit_id commit;
    bool may_download;
    bool ignores_adapter;
    const commit_id *fallback; /* a commit that the cache has a usable copy of, or NULL */
    const char *tag;           /* what follows the colon in ORG/NAME:TAG, or NULL */
    bool is_listed;
    file_list files;  /* the hub's list, or the cache's if downloads are off */
    const char *gguf; /* the one of them that is the model, or NULL for the folder */
} snapshot;

static bool is_in_cache(const snapshot *model, const char *file) {
    return cache_has_file(&model->repo->cache, &model->commit, file);
}

static absence absence_of(const snapshot *model, const char *file) {
    return cache_absence(&model->repo->cache, &model->commit, file);
}

static bool is_cached_already(const snapshot *model) {
    return model->fallback && strcmp(model->fallback->digits, model->commit.digits) == 0;
}

static pli_status fetch(const snapshot *model, const char *file, bool *found) {
    *found = is_in_cache(model, file);
    if (*found || !model->may_download || absence_of(model, file) == ABSENCE_CERTAIN) return PLI_OK;
    return repo_fetch(model->repo, &model->commit, file, is_cached_already(model), found);
}

static pli_status fetch_optional(const snapshot *model, const char *file) {
    return fetch(model, file, &(bool){false});
}

static pli_status lacks(const snapshot *model, const char *what) {
    return FAIL(PLI_ERROR_IO, "the %s has no %s", model->may_download ? "model" : "cached copy",
                what);
}

/* Asks the hub even if the cache has noted the file as absent, since the alternative is to fail. */
static pli_status fetch_required(const snapshot *model, const char *file) {
    bool found = is_in_cache(model, file);
    if (!found && model->may_download)
        TRY(repo_fetch(model->repo, &model->commit, file, false, &found));
    return found ? PLI_OK : lacks(model, file);
}

static pli_status list_files(snapshot *model, const char *revision, bool fail_fast) {
    if (model->is_listed) return PLI_OK;
    TRY(model->may_download
            ? repo_list(model->repo, revision, fail_fast, &model->commit, &model->files)
            : cache_list(&model->repo->cache, &model->commit, &model->files));
    model->is_listed = true;
    return PLI_OK;
}

/* ---- A model's folder ---- */

static pli_status fetch_listed_shards(const snapshot *model, const char *index,
                                      json_t *weight_map) {
    if (json_object_size(weight_map) == 0)
        return FAIL(PLI_ERROR_FORMAT, "%s has no weight_map", index);
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || !path_stays_inside(shard))
            return FAIL(PLI_ERROR_FORMAT, "%s puts %s in %s, which is not a file of the model",
                        index, tensor, shard ? shard : "something");
    }
    json_object_foreach(weight_map, tensor, value) {
        TRY(fetch_required(model, json_string_value(value)));
    }
    return PLI_OK;
}

static pli_status fetch_shards(const snapshot *model, const char *name) {
    char path[PATH_MAX];
    TRY(cache_file_path(&model->repo->cache, &model->commit, name, path));
    settings_file index;
    pli_status status = settings_open(&index, path);
    if (status == PLI_OK)
        status = fetch_listed_shards(model, name, json_object_get(index.root, "weight_map"));
    settings_close(&index);
    return status;
}

static pli_status fetch_weights_for(const snapshot *model, const json_t *config) {
    const char *named;
    bool found, is_index;
    TRY(weight_files_named_by(config, &named, &is_index));
    if (named) {
        TRY(fetch_required(model, named));
        return is_index ? fetch_shards(model, named) : PLI_OK;
    }
    TRY(fetch(model, WEIGHTS_SINGLE, &found));
    if (found) return PLI_OK;
    TRY(fetch(model, WEIGHTS_INDEX, &found));
    if (found) return fetch_shards(model, WEIGHTS_INDEX);
    if (!model->may_download) return lacks(model, WEIGHTS_SINGLE);
    return FAIL(PLI_ERROR_UNSUPPORTED, "the model has no safetensors weights (" WEIGHTS_SINGLE
                                       " or " WEIGHTS_INDEX "). To convert .bin weights, "
                                       "load the model in transformers and call save_pretrained");
}

/* A config.json that cannot be parsed is left for loading to explain. */
static pli_status fetch_weights(const snapshot *model) {
    char path[PATH_MAX];
    TRY(cache_file_path(&model->repo->cache, &model->commit, MODEL_CONFIG, path));
    settings_file config;
    pli_status status = settings_open(&config, path);
    if (status != PLI_ERROR_MEMORY) status = fetch_weights_for(model, config.root);
    settings_close(&config);
    return status;
}

/* Only a listing shows all the extra chat templates, and a mirror may offer no listing. The
 * template for tools is asked for by name, and last, so a cached answer about it means that the
 * listing has been tried. */
static pli_status fetch_templates(snapshot *model) {
    if (!model->may_download || is_in_cache(model, TOOL_TEMPLATE)) return PLI_OK;
    if (absence_of(model, TOOL_TEMPLATE) == ABSENCE_UNKNOWN &&
        list_files(model, model->commit.digits, true) == PLI_ERROR_MEMORY)
        return PLI_ERROR_MEMORY;
    for (int i = 0; i < model->files.names.count; i++) {
        const char *name = model->files.names.items[i];
        if (strchr(name, '/') && aux_files_use_name(name) && strcmp(name, TOOL_TEMPLATE) != 0)
            TRY(fetch_optional(model, name));
    }
    return fetch_optional(model, TOOL_TEMPLATE);
}

static pli_status fetch_for_sentence(const void *model, const char *file, bool *found) {
    return fetch(model, file, found);
}

static pli_status fetch_sentence_files(const snapshot *model) {
    char folder[PATH_MAX];
    TRY(cache_snapshot_path(&model->repo->cache, &model->commit, folder));
    return sentence_files_fetch(folder, !model->repo->options.skip_weights, fetch_for_sentence,
                                model);
}

/* The base model is fetched when the adapter is loaded. If the adapter has no tokenizer.json, the
 * files of its slow tokenizer show whether the base's tokenizer fits. */
static pli_status fetch_adapter(const snapshot *model) {
    TRY(fetch_optional(model, ADAPTER_LABELS));
    if (!is_in_cache(model, TOKENIZER_FILE)) {
        TRY(fetch_optional(model, "vocab.json"));
        TRY(fetch_optional(model, "tokenizer.model"));
    }
    return model->repo->options.skip_weights ? PLI_OK : fetch_required(model, ADAPTER_WEIGHTS);
}

/* Weights come last, so that a snapshot that has them is not missing a small file. */
static pli_status fetch_folder(snapshot *model) {
    static const char *const optional[] = {GENERATION_CONFIG,         TOKENIZER_CONFIG,
                                           "special_tokens_map.json", "added_tokens.json",
                                           "chat_template.jinja",     TOKENIZER_FILE};
    bool skip_weights = model->repo->options.skip_weights, is_adapter = false;
    if (!model->ignores_adapter) TRY(fetch(model, ADAPTER_CONFIG, &is_adapter));
    TRY((skip_weights || is_adapter ? fetch_optional : fetch_required)(model, MODEL_CONFIG));
    for (int i = 0; i < COUNT_OF(optional); i++) TRY(fetch_optional(model, optional[i]));
    if (!is_in_cache(model, TOKENIZER_FILE)) TRY(fetch_optional(model, VOCAB_LINES_FILE));
    TRY(fetch_sentence_files(model));
    TRY(fetch_templates(model));
    if (is_adapter) return fetch_adapter(model);
    if (!skip_weights) return fetch_weights(model);
    return is_in_cache(model, TOKENIZER_FILE) ||
                   (absence_of(model, TOKENIZER_FILE) && is_in_cache(model, MODEL_CONFIG))
               ? PLI_OK
               : lacks(model, TOKENIZER_FILE);
}

/* ---- GGUF files ---- */

static pli_status fetch_gguf(snapshot *model) {
    TRY(list_files(model, model->commit.digits, false));
    TRY(gguf_choose(&model->files, model->tag, model->may_download ? "model" : "cached copy",
                    &model->gguf));
    int parts = gguf_name_parse(model->gguf).parts;
    if (!parts) return fetch_required(model, model->gguf);
    for (int part = 1; part <= parts; part++) {
        const char *name = gguf_name_of_part(&model->files.memory, model->gguf, part);
        TRY(name ? fetch_required(model, name) : PLI_ERROR_MEMORY);
    }
    return PLI_OK;
}

/* Whether the commit is known not to be a model's folder. Files that merely were not downloaded
 * must not make a cached GGUF file stand for it. */
static bool lacks_folder(const snapshot *model) {
    return absence_of(model, MODEL_CONFIG) ||
           (absence_of(model, WEIGHTS_SINGLE) && absence_of(model, WEIGHTS_INDEX));
}

/* Follows a failed search for a model's folder. If there are no GGUF files, that failure stands. */
static pli_status look_for_gguf(snapshot *model, const char *revision, bool fail_fast) {
    held_error no_folder;
    held_error_keep(&no_folder, pli_last_status());
    pli_status status = list_files(model, revision, fail_fast);
    if (status == PLI_ERROR_MEMORY) return status;
    return status == PLI_OK && gguf_is_among(&model->files) ? PLI_OK : held_error_raise(&no_folder);
}

/* ---- Finding the model ---- */

static pli_status fetch_model(snapshot *model) {
    if (!model->tag) {
        pli_status status = fetch_folder(model);
        if (status == PLI_OK || status == PLI_ERROR_MEMORY || !lacks_folder(model)) return status;
        TRY(look_for_gguf(model, model->commit.digits, false));
    }
    return fetch_gguf(model);
}

static pli_status find_in_cache(snapshot *model) {
    const hub_repo *repo = model->repo;
    if (commit_parse(repo->options.revision, &model->commit) ||
        cache_read_ref(&repo->cache, repo->options.revision, &model->commit))
        return fetch_model(model);
    return FAIL(PLI_ERROR_IO, "there is no such folder, and %s has no copy of revision %s",
                repo->settings.cache, repo->options.revision);
}

static pli_status find_commit(snapshot *model, bool fail_fast) {
    hub_repo *repo = model->repo;
    if (model->tag) return list_files(model, repo->options.revision, fail_fast);
    bool found = false;
    if (repo->options.skip_weights)
        TRY(repo_find_commit(repo, TOKENIZER_FILE, fail_fast, &model->commit, &found));
    if (!found) TRY(repo_find_commit(repo, MODEL_CONFIG, fail_fast, &model->commit, &found));
    if (!found) TRY(repo_find_commit(repo, ADAPTER_CONFIG, fail_fast, &model->commit, &found));
    if (found) return PLI_OK;
    pli_fail(PLI_ERROR_IO,
             "there is no such folder, and the hub has no such model with a " MODEL_CONFIG
             " at revision %s",
             repo->options.revision);
    return look_for_gguf(model, repo->options.revision, fail_fast);
}

static pli_status find_on_hub(snapshot *model, bool fail_fast) {
    const hub_repo *repo = model->repo;
    if (commit_parse(repo->options.revision, &model->commit)) return fetch_model(model);
    TRY(find_commit(model, fail_fast));
    TRY(fetch_model(model));
    /* The ref moves last, so that an interrupted update leaves the old snapshot in use. */
    return cache_write_ref(&repo->cache, repo->options.revision, &model->commit);
}

static pli_status path_of(const snapshot *model, char path[static PATH_MAX]) {
    const repo_cache *cache = &model->repo->cache;
    return model->gguf ? cache_file_path(cache, &model->commit, model->gguf, path)
                       : cache_snapshot_path(cache, &model->commit, path);
}

/* Whether the cached copy may be used after a request has failed. A model that the hub has
 * replaced, withdrawn or closed to this user must not run. */
static bool may_fall_back(const snapshot *latest) {
    if (*latest->commit.digits) return is_cached_already(latest) && !latest->repo->download_failed;
    return !latest->repo->was_refused;
}

static pli_status choose_snapshot(snapshot *cached, snapshot *latest, char path[static PATH_MAX]) {
    const hub_repo *repo = cached->repo;
    bool is_cached = find_in_cache(cached) == PLI_OK;
    bool is_pinned = commit_parse(repo->options.revision, &latest->commit);
    if (repo->settings.offline) {
        if (!is_cached)
            return FAIL(pli_last_status(), "%s; %s forbids downloads", pli_last_error(),
                        host_settings().no_disk_writes ? "the application" : "HF_HUB_OFFLINE");
    } else if (!(is_cached && is_pinned && cached->tag)) {
        latest->fallback = is_cached ? &cached->commit : NULL;
        pli_status status = find_on_hub(latest, is_cached);
        if (status == PLI_OK) return path_of(latest, path);
        if (!is_cached || status == PLI_ERROR_MEMORY) return status;
        if (!may_fall_back(latest))
            return FAIL(status, "%s; HF_HUB_OFFLINE=1 runs the cached copy", pli_last_error());
        pli_report(PLI_LOG_WARNING, "%s: %s; using the cached copy", repo->name, pli_last_error());
    }
    return path_of(cached, path);
}

static pli_status find_snapshot(const char *name, const char *tag, const pli_hub_options *options,
                                bool as_base, char path[static PATH_MAX]) {
    hub_repo *repo = repo_open(name, options);
    if (!repo) return pli_last_status();
    snapshot cached = {.repo = repo, .tag = tag, .ignores_adapter = as_base};
    snapshot latest = {.repo = repo, .tag = tag, .ignores_adapter = as_base, .may_download = true};
    pli_status status = choose_snapshot(&cached, &latest, path);
    arena_free(&cached.files.memory);
    arena_free(&latest.files.memory);
    repo_close(repo);
    return status;
}

static pli_status find_folder(const char *name, const pli_hub_options *options, bool as_base,
                              char folder[static PATH_MAX]) {
    if (!name || !name[0]) return FAIL(PLI_ERROR_ARGUMENT, "the model's name is empty");
    struct stat found;
    if (stat(name, &found) == 0)
        return S_ISDIR(found.st_mode) || gguf_model_recognize(&(model_files){.folder = name})
                   ? path_print(folder, "%s", name)
                   : FAIL(PLI_ERROR_ARGUMENT,
                          "%s is a file, but not a GGUF file; give the model's folder, which "
                          "holds " MODEL_CONFIG,
                          name);
    if (strstr(name, "://"))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "%s is an address; give a folder, or a hub name such as OWNER/MODEL", name);
    int cause = errno;
    char repo[PATH_MAX];
    TRY(path_print(repo, "%s", name));
    char *tag = repo;
    strsep(&tag, ":");
    /* NAME.gguf alone is a mistyped path far more often than a repository without an owner. */
    if (!is_repo_name(repo) || (tag && !*tag) || (gguf_name_has_suffix(repo) && !strchr(repo, '/')))
        return FAIL(PLI_ERROR_IO, "cannot open the model %s%s: %s",
                    gguf_name_has_suffix(name) ? "" : "folder ", name, strerror(cause));
    pli_status status = find_snapshot(repo, tag, options, as_base, folder);
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", name, pli_last_error());
}

pli_status hub_resolve_base(const char *name, const pli_hub_options *options,
                            char path[static PATH_MAX]) {
    return find_folder(name, options, true, path);
}

char *pli_hub_resolve(const char *name, const pli_hub_options *options) {
    char folder[PATH_MAX];
    return find_folder(name, options, false, folder) == PLI_OK ? mem_copy_string(folder) : NULL;
}
