/* From a model's name to a folder or a GGUF file: which files make a model, and when the cache will
 * do. */
#include "lm/hub/resolve.h"

#include "base/error.h"
#include "base/host.h"
#include "base/memory.h"
#include "lm/gguf/gguf_model.h"
#include "lm/gguf/names.h"
#include "lm/held_error.h"
#include "lm/hub/gguf_choice.h"
#include "lm/hub/repo.h"
#include "lm/settings.h"

#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#define CONFIG "config.json"
#define TOKENIZER "tokenizer.json"
#define WEIGHTS "model.safetensors"
#define WEIGHTS_INDEX WEIGHTS ".index.json"

typedef struct {
    hub_repo *repo;
    commit_id commit;
    bool may_download;
    const char *tag; /* what follows the colon in ORG/NAME:TAG, or NULL */
    bool is_listed;
    file_list files;  /* the hub's, or if it may not download the cache's */
    const char *gguf; /* the one of them that is the model, or NULL for the folder */
} snapshot;

static bool holds(const snapshot *model, const char *file) {
    return cache_has_file(&model->repo->cache, &model->commit, file);
}

static pli_status obtain(const snapshot *model, const char *file, bool *found) {
    *found = holds(model, file);
    return *found || !model->may_download ? PLI_OK
                                          : repo_fetch(model->repo, &model->commit, file, found);
}

static pli_status obtain_optional(const snapshot *model, const char *file) {
    bool found;
    return cache_knows_absence(&model->repo->cache, &model->commit, file)
               ? PLI_OK
               : obtain(model, file, &found);
}

static pli_status lacks(const snapshot *model, const char *what) {
    return FAIL(PLI_ERROR_IO, "the %s has no %s", model->may_download ? "model" : "cached copy",
                what);
}

static pli_status obtain_required(const snapshot *model, const char *file) {
    bool found;
    TRY(obtain(model, file, &found));
    return found ? PLI_OK : lacks(model, file);
}

/* ---- A model's folder ---- */

static pli_status obtain_listed_shards(const snapshot *model, json_t *weight_map) {
    if (json_object_size(weight_map) == 0)
        return FAIL(PLI_ERROR_FORMAT, WEIGHTS_INDEX " has no weight_map");
    const char *tensor;
    json_t *value;
    json_object_foreach(weight_map, tensor, value) {
        const char *shard = json_string_value(value);
        if (!shard || !path_stays_inside(shard))
            return FAIL(PLI_ERROR_FORMAT,
                        WEIGHTS_INDEX " puts %s in %s, which is not a file of the model", tensor,
                        shard ? shard : "something");
    }
    json_object_foreach(weight_map, tensor, value) {
        TRY(obtain_required(model, json_string_value(value)));
    }
    return PLI_OK;
}

static pli_status obtain_shards(const snapshot *model) {
    char path[PATH_MAX];
    TRY(cache_file_path(&model->repo->cache, &model->commit, WEIGHTS_INDEX, path));
    settings_file index;
    pli_status status = settings_open(&index, path);
    if (status == PLI_OK)
        status = obtain_listed_shards(model, json_object_get(index.root, "weight_map"));
    settings_close(&index);
    return status;
}

static pli_status obtain_weights(const snapshot *model) {
    bool found = holds(model, WEIGHTS);
    if (!found && !holds(model, WEIGHTS_INDEX)) TRY(obtain(model, WEIGHTS, &found));
    if (found) return PLI_OK;
    TRY(obtain(model, WEIGHTS_INDEX, &found));
    if (found) return obtain_shards(model);
    if (!model->may_download) return lacks(model, WEIGHTS);
    return FAIL(PLI_ERROR_UNSUPPORTED, "the model has no safetensors weights (" WEIGHTS
                                       " or " WEIGHTS_INDEX "). To convert .bin weights, "
                                       "load the model in transformers and call save_pretrained");
}

/* Weights come last, so that a snapshot that has them is not missing a small file. */
static pli_status obtain_folder(const snapshot *model) {
    static const char *const optional[] = {"generation_config.json", "tokenizer_config.json",
                                           "special_tokens_map.json", "chat_template.jinja",
                                           TOKENIZER};
    bool skip_weights = model->repo->options.skip_weights;
    TRY(skip_weights ? obtain_optional(model, CONFIG) : obtain_required(model, CONFIG));
    for (int i = 0; i < COUNT_OF(optional); i++) TRY(obtain_optional(model, optional[i]));
    if (!skip_weights) return obtain_weights(model);
    bool has_no_tokenizer = cache_knows_absence(&model->repo->cache, &model->commit, TOKENIZER);
    return holds(model, TOKENIZER) || (has_no_tokenizer && holds(model, CONFIG))
               ? PLI_OK
               : lacks(model, TOKENIZER);
}

/* ---- GGUF files ---- */

static pli_status list_files(snapshot *model, const char *revision, bool in_haste) {
    if (model->is_listed) return PLI_OK;
    TRY(model->may_download
            ? repo_list(model->repo, revision, in_haste, &model->commit, &model->files)
            : cache_list(&model->repo->cache, &model->commit, &model->files));
    model->is_listed = true;
    return PLI_OK;
}

static pli_status obtain_gguf(snapshot *model) {
    TRY(list_files(model, model->commit.digits, false));
    TRY(gguf_choose(&model->files, model->tag, model->may_download ? "model" : "cached copy",
                    &model->gguf));
    int parts = gguf_name_parse(model->gguf).parts;
    if (!parts) return obtain_required(model, model->gguf);
    for (int part = 1; part <= parts; part++) {
        const char *name = gguf_name_of_part(&model->files.memory, model->gguf, part);
        TRY(name ? obtain_required(model, name) : PLI_ERROR_MEMORY);
    }
    return PLI_OK;
}

/* Whether the commit is known not to be a model's folder. Files that merely were not downloaded
 * must not make a cached GGUF file stand for it. */
static bool lacks_folder(const snapshot *model) {
    const repo_cache *cache = &model->repo->cache;
    return cache_knows_absence(cache, &model->commit, CONFIG) ||
           (cache_knows_absence(cache, &model->commit, WEIGHTS) &&
            cache_knows_absence(cache, &model->commit, WEIGHTS_INDEX));
}

/* After the search for a folder has failed. If there are no GGUF files, that failure stands. */
static pli_status look_for_gguf(snapshot *model, const char *revision, bool in_haste) {
    held_error no_folder;
    held_error_keep(&no_folder, pli_last_status());
    pli_status status = list_files(model, revision, in_haste);
    if (status == PLI_ERROR_MEMORY) return status;
    return status == PLI_OK && gguf_is_among(&model->files) ? PLI_OK : held_error_raise(&no_folder);
}

/* ---- Finding the model ---- */

static pli_status obtain_model(snapshot *model) {
    if (!model->tag) {
        pli_status status = obtain_folder(model);
        if (status == PLI_OK || status == PLI_ERROR_MEMORY || !lacks_folder(model)) return status;
        TRY(look_for_gguf(model, model->commit.digits, false));
    }
    return obtain_gguf(model);
}

static pli_status find_in_cache(snapshot *model) {
    const hub_repo *repo = model->repo;
    if (commit_parse(repo->options.revision, &model->commit) ||
        cache_read_ref(&repo->cache, repo->options.revision, &model->commit))
        return obtain_model(model);
    return FAIL(PLI_ERROR_IO, "there is no such folder, and %s has no copy of revision %s",
                repo->settings.cache, repo->options.revision);
}

static pli_status find_commit(snapshot *model, bool in_haste) {
    hub_repo *repo = model->repo;
    if (model->tag) return list_files(model, repo->options.revision, in_haste);
    bool found = false;
    if (repo->options.skip_weights)
        TRY(repo_find_commit(repo, TOKENIZER, in_haste, &model->commit, &found));
    if (!found) TRY(repo_find_commit(repo, CONFIG, in_haste, &model->commit, &found));
    if (found) return PLI_OK;
    pli_fail(PLI_ERROR_IO,
             "there is no such folder, and the hub has no such model with a " CONFIG
             " at revision %s",
             repo->options.revision);
    return look_for_gguf(model, repo->options.revision, in_haste);
}

static pli_status find_on_hub(snapshot *model, bool in_haste) {
    const hub_repo *repo = model->repo;
    if (commit_parse(repo->options.revision, &model->commit)) return obtain_model(model);
    TRY(find_commit(model, in_haste));
    TRY(obtain_model(model));
    /* The ref moves last, so that an interrupted update leaves the old snapshot in use. */
    return cache_write_ref(&repo->cache, repo->options.revision, &model->commit);
}

static pli_status path_of(const snapshot *model, char path[static PATH_MAX]) {
    const repo_cache *cache = &model->repo->cache;
    return model->gguf ? cache_file_path(cache, &model->commit, model->gguf, path)
                       : cache_snapshot_path(cache, &model->commit, path);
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
        pli_status status = find_on_hub(latest, is_cached);
        if (status == PLI_OK) return path_of(latest, path);
        if (!is_cached || status == PLI_ERROR_MEMORY) return status;
        pli_report(PLI_LOG_WARNING, "%s: %s; using the cached copy", repo->name, pli_last_error());
    }
    return path_of(cached, path);
}

static pli_status find_snapshot(const char *name, const char *tag, const pli_hub_options *options,
                                char path[static PATH_MAX]) {
    hub_repo *repo = repo_open(name, options);
    if (!repo) return pli_last_status();
    snapshot cached = {.repo = repo, .tag = tag};
    snapshot latest = {.repo = repo, .tag = tag, .may_download = true};
    pli_status status = choose_snapshot(&cached, &latest, path);
    arena_free(&cached.files.memory);
    arena_free(&latest.files.memory);
    repo_close(repo);
    return status;
}

static pli_status find_folder(const char *name, const pli_hub_options *options,
                              char folder[static PATH_MAX]) {
    if (!name || !name[0]) return FAIL(PLI_ERROR_ARGUMENT, "the model's name is empty");
    struct stat found;
    if (stat(name, &found) == 0)
        return S_ISDIR(found.st_mode) || gguf_model_recognize(&(model_files){.folder = name})
                   ? path_print(folder, "%s", name)
                   : FAIL(PLI_ERROR_ARGUMENT,
                          "%s is a file, but not a GGUF file; give the model's folder, which "
                          "holds " CONFIG,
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
    pli_status status = find_snapshot(repo, tag, options, folder);
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", name, pli_last_error());
}

pli_status hub_resolve_base(const char *name, const pli_hub_options *options,
                            char path[static PATH_MAX]) {
    return find_folder(name, options, path);
}

char *pli_hub_resolve(const char *name, const pli_hub_options *options) {
    char folder[PATH_MAX];
    return find_folder(name, options, folder) == PLI_OK ? mem_copy_string(folder) : NULL;
}
