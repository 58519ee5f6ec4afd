/* Reads and writes the cache's refs, links, notes and locks. */
#include "lm/hub/cache.h"

#include "base/error.h"
#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <fts.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

pli_status file_list_add(file_list *files, const char *name) {
    const char *copy = arena_string(&files->memory, name);
    return copy && VEC_PUSH(&files->memory, &files->names, copy) ? PLI_OK : PLI_ERROR_MEMORY;
}

bool commit_parse(const char *text, commit_id *commit) {
    if (!is_hex(text, COMMIT_DIGITS)) return false;
    memcpy(commit->digits, text, sizeof commit->digits);
    return true;
}

pli_status cache_locate(repo_cache *cache, const hub_settings *settings, const char *repo) {
    char name[PATH_MAX];
    const char *slash = strchr(repo, '/');
    TRY(slash ? path_print(name, "models--%.*s--%s", (int)(slash - repo), repo, slash + 1)
              : path_print(name, "models--%s", repo));
    TRY(path_print(cache->folder, "%s/%s", settings->cache, name));
    return path_print(cache->locks, "%s/.locks/%s", settings->cache, name);
}

static pli_status ref_path(const repo_cache *cache, const char *revision,
                           char path[static PATH_MAX]) {
    return path_print(path, "%s/refs/%s", cache->folder, revision);
}

bool cache_read_ref(const repo_cache *cache, const char *revision, commit_id *commit) {
    char path[PATH_MAX], line[2 * COMMIT_DIGITS];
    FILE *stream = ref_path(cache, revision, path) == PLI_OK ? fopen(path, "re") : NULL;
    if (!stream) return false;
    bool has_line = fgets(line, sizeof line, stream) != NULL;
    fclose(stream);
    if (has_line) line[strcspn(line, "\r\n")] = '\0';
    return has_line && commit_parse(line, commit);
}

pli_status cache_write_ref(const repo_cache *cache, const char *revision, const commit_id *commit) {
    commit_id old;
    if (cache_read_ref(cache, revision, &old) && strcmp(old.digits, commit->digits) == 0)
        return PLI_OK;
    char path[PATH_MAX];
    TRY(ref_path(cache, revision, path));
    TRY(path_make_parents(path));
    file_draft draft;
    TRY(file_draft_open(&draft, path));
    fputs(commit->digits, draft.stream); /* Python would take a newline as part of the commit */
    return file_draft_commit(&draft);
}

pli_status cache_snapshot_path(const repo_cache *cache, const commit_id *commit,
                               char path[static PATH_MAX]) {
    return path_print(path, "%s/snapshots/%s", cache->folder, commit->digits);
}

pli_status cache_file_path(const repo_cache *cache, const commit_id *commit, const char *file,
                           char path[static PATH_MAX]) {
    return path_print(path, "%s/snapshots/%s/%s", cache->folder, commit->digits, file);
}

pli_status cache_blob_path(const repo_cache *cache, const char *etag, char path[static PATH_MAX]) {
    return path_print(path, "%s/blobs/%s", cache->folder, etag);
}

static bool is_file(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISREG(status.st_mode);
}

bool cache_has_file(const repo_cache *cache, const commit_id *commit, const char *file) {
    char path[PATH_MAX];
    return cache_file_path(cache, commit, file, path) == PLI_OK && is_file(path);
}

pli_status cache_list(const repo_cache *cache, const commit_id *commit, file_list *files) {
    char folder[PATH_MAX];
    TRY(cache_snapshot_path(cache, commit, folder));
    FTS *walk = fts_open((char *[]){folder, NULL}, FTS_LOGICAL | FTS_NOCHDIR, NULL);
    if (!walk) return file_fail("read", folder);
    pli_status status = PLI_OK;
    for (const FTSENT *entry; status == PLI_OK && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F && entry->fts_level > 0)
            status = file_list_add(files, entry->fts_path + strlen(folder) + 1);
    fts_close(walk);
    return status;
}

static pli_status absence_path(const repo_cache *cache, const commit_id *commit, const char *file,
                               absence kind, char path[static PATH_MAX]) {
    return path_print(path, "%s/%s/%s/%s", cache->folder,
                      kind == ABSENCE_CERTAIN ? ".no_exist" : ".not_served", commit->digits, file);
}

void cache_note_absence(const repo_cache *cache, const commit_id *commit, const char *file,
                        absence kind) {
    char path[PATH_MAX];
    /* The note only saves a request, so a read-only cache does without. */
    if (absence_path(cache, commit, file, kind, path) != PLI_OK ||
        path_make_parents(path) != PLI_OK)
        return;
    int descriptor = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor >= 0) close(descriptor);
}

absence cache_absence(const repo_cache *cache, const commit_id *commit, const char *file) {
    if (cache_has_file(cache, commit, file)) return ABSENCE_UNKNOWN;
    char path[PATH_MAX];
    for (absence kind = ABSENCE_CERTAIN; kind > ABSENCE_UNKNOWN; kind--)
        if (absence_path(cache, commit, file, kind, path) == PLI_OK && is_file(path)) return kind;
    return ABSENCE_UNKNOWN;
}

pli_status cache_lock_blob(const repo_cache *cache, const char *etag, int *descriptor) {
    char path[PATH_MAX];
    TRY(path_print(path, "%s/%s.lock", cache->locks, etag));
    TRY(path_make_parents(path));
    *descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (*descriptor < 0) return file_fail("create", path);
    if (flock(*descriptor, LOCK_EX | LOCK_NB) == 0) return PLI_OK;
    if (errno == EWOULDBLOCK)
        pli_report(PLI_LOG_WARNING, "waiting for another download, which holds %s", path);
    do {
        if (flock(*descriptor, LOCK_EX) == 0) return PLI_OK;
    } while (errno == EINTR);
    file_fail("lock", path);
    close(*descriptor);
    return PLI_ERROR_IO;
}

pli_status cache_link_blob(const repo_cache *cache, const char *etag, const commit_id *commit,
                           const char *file) {
    char path[PATH_MAX], blob[PATH_MAX];
    TRY(cache_file_path(cache, commit, file, path));
    if (is_file(path)) return PLI_OK;
    TRY(cache_blob_path(cache, etag, blob));
    TRY(path_make_parents(path));
    text_buffer relative = {0};
    for (const char *slash = file; (slash = strchr(slash, '/')); slash++)
        text_add(&relative, "../");
    text_printf(&relative, "../../blobs/%s", etag);
    pli_status status = relative.failed ? PLI_ERROR_MEMORY : PLI_OK;
    unlink(path); /* a link whose blob was deleted */
    if (status == PLI_OK && symlink(relative.bytes, path) != 0 && errno != EEXIST) {
        bool lacks_links = errno == EPERM || errno == EOPNOTSUPP; /* FAT, and some shares */
        if (!lacks_links || rename(blob, path) != 0) status = file_fail("create", path);
    }
    text_free(&relative);
    return status;
}
