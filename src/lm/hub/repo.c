/* The hub's protocol: URLs, what its headers say about a file, and what its refusals mean. */
#include "lm/hub/repo.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/options.h"
#include "base/text.h"
#include "lm/common/settings.h"
#include "lm/hub/download.h"

#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static pli_status set_up(hub_repo *repo, const pli_hub_options *options) {
    TRY(options_read(&repo->options, sizeof repo->options, options, "pli_hub_options"));
    if (!repo->options.revision) repo->options.revision = "main";
    if (!path_stays_inside(repo->options.revision))
        return FAIL(PLI_ERROR_ARGUMENT, "\"%s\" is not a branch, tag or commit",
                    repo->options.revision);
    TRY(hub_settings_read(&repo->settings));
    repo->client.settings = &repo->settings;
    return cache_locate(&repo->cache, &repo->settings, repo->name);
}

hub_repo *repo_open(const char *name, const pli_hub_options *options) {
    hub_repo *repo = mem_zeroed(1, sizeof *repo);
    if (!repo) return NULL;
    repo->name = name;
    if (set_up(repo, options) == PLI_OK) return repo;
    repo_close(repo);
    return NULL;
}

void repo_close(hub_repo *repo) {
    if (repo) http_close(&repo->client);
    mem_free(repo);
}

static void add_escaped(text_buffer *url, const char *text, const char *kept) {
    for (; *text; text++)
        if (is_plain_word((char[]){*text, '\0'}) || strchr(kept, *text))
            text_append(url, text, 1);
        else
            text_printf(url, "%%%02X", (unsigned char)*text);
}

static char *file_url(const hub_repo *repo, const char *revision, const char *file) {
    text_buffer url = {0};
    text_printf(&url, "%s/%s/resolve/", repo->settings.endpoint, repo->name);
    add_escaped(&url, revision, ".");
    text_add(&url, "/");
    add_escaped(&url, file, "./");
    return text_take(&url);
}

static bool has_code(const http_reply *reply, const char *code) {
    return strcmp(reply->error_code, code) == 0;
}

static bool means_no_such_file(const http_reply *reply) {
    return reply->status == 404 && (has_code(reply, "EntryNotFound") || !reply->error_code[0]);
}

static bool rejects_token(const hub_repo *repo, const http_reply *reply) {
    return repo->settings.token[0] && reply->status == 401 &&
           (!reply->error_code[0] || strcasestr(reply->error_message, "expired") ||
            strcasestr(reply->error_message, "invalid credentials"));
}

static pli_status explain_refusal(hub_repo *repo, const http_reply *reply) {
    int status = reply->status;
    const char *said = reply->error_message, *colon = *said ? ": " : "";
    repo->was_refused =
        status == 401 || ((status == 403 || status == 404) && (reply->error_code[0] || *said));
    if (rejects_token(repo, reply))
        return FAIL(PLI_ERROR_IO,
                    "the hub rejects the token in %s as invalid or expired (HTTP status 401%s%s): "
                    "log in again with `hf auth login`, or put a new token in HF_TOKEN",
                    repo->settings.token_source, colon, said);
    const char *advice = repo->settings.token[0] ? "check that your token is valid and may read it"
                                                 : "put an access token in HF_TOKEN";
    if (has_code(reply, "GatedRepo"))
        return FAIL(PLI_ERROR_IO, "the model is gated: accept its terms on its page, and %s",
                    advice);
    if (has_code(reply, "RevisionNotFound"))
        return FAIL(PLI_ERROR_IO, "the model has no revision %s", repo->options.revision);
    /* The hub answers 401 for a missing model too, so as not to reveal private ones. */
    if (has_code(reply, "RepoNotFound") || status == 401)
        return FAIL(PLI_ERROR_IO,
                    "there is no such folder, and no such model on the hub (HTTP status %d); if it "
                    "is private, %s",
                    status, advice);
    if (status == 403)
        return FAIL(PLI_ERROR_IO, "%s forbids access (HTTP status 403%s%s); %s",
                    repo->client.origin, colon, said,
                    repo->was_refused ? advice : "is a proxy in the way?");
    return *said ? FAIL(pli_last_status(), "%s: %s", pli_last_error(), said) : pli_last_status();
}

/* Sends a HEAD request until it has an answer. That the file is missing counts as one. */
static pli_status ask(hub_repo *repo, const http_request *request, http_reply *reply) {
    for (int failures = 0;;) {
        if (http_send(&repo->client, request, reply) == PLI_OK || means_no_such_file(reply))
            return PLI_OK;
        if (!http_wait_to_retry(reply, &failures)) return explain_refusal(repo, reply);
    }
}

pli_status repo_find_commit(hub_repo *repo, const char *file, bool fail_fast, commit_id *commit,
                            bool *found) {
    char *url = file_url(repo, repo->options.revision, file);
    if (!url) return PLI_ERROR_MEMORY;
    http_reply reply;
    pli_status status =
        ask(repo, &(http_request){.purpose = HTTP_ASK_COMMIT, .url = url, .fail_fast = fail_fast},
            &reply);
    mem_free(url);
    TRY(status);
    *found = commit_parse(reply.commit, commit);
    if (*found || means_no_such_file(&reply)) return PLI_OK;
    return FAIL(PLI_ERROR_IO,
                "the reply from %s names no commit; is a proxy or a login page in the way?",
                repo->client.origin);
}

static pli_status receive_listing(void *text, const http_reply *reply, const char *bytes,
                                  size_t length) {
    (void)reply;
    text_buffer *listing = text;
    if (listing->length + length > (size_t)SETTINGS_LIMIT_MIB << 20)
        return FAIL(PLI_ERROR_UNSUPPORTED, "the list of the model's files is larger than %d MiB",
                    SETTINGS_LIMIT_MIB);
    text_append(listing, bytes, length);
    return listing->failed ? mem_fail(length) : PLI_OK;
}

static pli_status download_listing(hub_repo *repo, const char *url, bool fail_fast,
                                   text_buffer *listing) {
    http_request request = {.purpose = HTTP_DOWNLOAD,
                            .url = url,
                            .fail_fast = fail_fast,
                            .receive = receive_listing,
                            .context = listing};
    http_reply reply;
    for (int failures = 0; http_send(&repo->client, &request, &reply) != PLI_OK;) {
        if (means_no_such_file(&reply))
            return FAIL(PLI_ERROR_IO, "there is no such folder, and %s lists no such model",
                        repo->client.origin);
        if (!http_wait_to_retry(&reply, &failures)) return explain_refusal(repo, &reply);
        text_truncate(listing, 0);
    }
    return PLI_OK;
}

static pli_status read_listing(settings_file *listing, commit_id *commit, file_list *files) {
    const json_t *entries = json_object_get(listing->root, "siblings");
    if (!commit_parse(settings_string(listing, listing->root, "sha", NULL), commit) ||
        !json_is_array(entries))
        settings_fail(listing, PLI_ERROR_FORMAT, "it lacks a commit or the files");
    for (size_t i = 0; i < json_array_size(entries); i++) {
        const char *name = settings_string(listing, json_array_get(entries, i), "rfilename", NULL);
        if (path_stays_inside(name)) TRY(file_list_add(files, name)); /* it becomes a path */
    }
    return listing->status;
}

pli_status repo_list(hub_repo *repo, const char *revision, bool fail_fast, commit_id *commit,
                     file_list *files) {
    text_buffer url = {0}, text = {0};
    settings_file listing = {0};
    text_printf(&url, "%s/api/models/%s/revision/", repo->settings.endpoint, repo->name);
    add_escaped(&url, revision, ".");
    pli_status status =
        url.failed ? mem_fail(url.length) : download_listing(repo, url.bytes, fail_fast, &text);
    if (status == PLI_OK)
        status =
            settings_parse(&listing, "the hub's list of files", text_string(&text), text.length);
    if (status == PLI_OK) status = read_listing(&listing, commit, files);
    settings_close(&listing);
    text_free(&text);
    text_free(&url);
    return status;
}

static pli_status read_metadata(const http_reply *reply, remote_file *file) {
    const char *etag = reply->linked_etag[0] ? reply->linked_etag : reply->etag;
    if (strncmp(etag, "W/", 2) == 0) etag += 2;
    if (etag[0] == '"') etag++;
    snprintf(file->etag, sizeof file->etag, "%.*s", (int)strcspn(etag, "\""), etag);
    if (!is_plain_word(file->etag)) /* it becomes a file name */
        return FAIL(PLI_ERROR_FORMAT, "the hub gave no usable ETag");
    file->size =
        reply->linked_size >= 0 || reply->status != 200 ? reply->linked_size : reply->length;
    return file->size >= 0 ? PLI_OK : FAIL(PLI_ERROR_FORMAT, "the hub gave no size");
}

static pli_status store(hub_repo *repo, const commit_id *commit, const remote_file *file) {
    char blob[PATH_MAX];
    TRY(cache_blob_path(&repo->cache, file->etag, blob));
    int lock;
    TRY(cache_lock_blob(&repo->cache, file->etag, &lock));
    /* An earlier commit may have brought the blob, or whoever held the lock. */
    struct stat existing;
    bool have_blob = stat(blob, &existing) == 0 && existing.st_size == file->size;
    pli_status status =
        have_blob ? PLI_OK : download_file(&repo->client, file, blob, &repo->options);
    if (status == PLI_OK) status = cache_link_blob(&repo->cache, file->etag, commit, file->name);
    flock(lock, LOCK_UN); /* a child forked meanwhile would keep it past the close */
    close(lock);
    return status;
}

static pli_status fetch(hub_repo *repo, const commit_id *commit, remote_file *file, bool fail_fast,
                        bool *found) {
    http_reply reply;
    TRY(ask(repo,
            &(http_request){.purpose = HTTP_ASK_METADATA, .url = file->url, .fail_fast = fail_fast},
            &reply));
    *found = !means_no_such_file(&reply);
    if (!*found) {
        cache_note_absence(&repo->cache, commit, file->name,
                           has_code(&reply, "EntryNotFound") ? ABSENCE_CERTAIN : ABSENCE_LIKELY);
        return PLI_OK;
    }
    pli_status status = read_metadata(&reply, file);
    if (status == PLI_OK) status = store(repo, commit, file);
    repo->download_failed = status != PLI_OK;
    return status;
}

pli_status repo_fetch(hub_repo *repo, const commit_id *commit, const char *file, bool fail_fast,
                      bool *found) {
    char *url = file_url(repo, commit->digits, file);
    if (!url) return PLI_ERROR_MEMORY;
    pli_status status =
        fetch(repo, commit, &(remote_file){.name = file, .url = url}, fail_fast, found);
    mem_free(url);
    return status == PLI_OK ? PLI_OK : FAIL(status, "%s: %s", file, pli_last_error());
}
