/* One model's part of the cache that the Python client also uses:
 *
 *   models--OWNER--NAME/blobs/ETAG               the bytes of a file
 *                       snapshots/COMMIT/FILE    a relative link to them
 *                       refs/REVISION            the commit of a branch or tag
 *                       .no_exist/COMMIT/FILE    an empty file: the commit has no FILE
 *                       .not_served/COMMIT/FILE  Pliant's own: a mirror or a proxy had no FILE
 *   .locks/models--OWNER--NAME/ETAG.lock         held while a blob is written */
#ifndef PLIANT_LM_HUB_CACHE_H
#define PLIANT_LM_HUB_CACHE_H

#include "base/arena.h"
#include "lm/hub/settings.h"

typedef struct {
    char digits[COMMIT_DIGITS + 1];
} commit_id;

typedef struct {
    char folder[PATH_MAX], locks[PATH_MAX];
} repo_cache;

/* Paths within a repository. Starts as {0}. */
typedef struct {
    arena memory;
    VEC(const char *) names;
} file_list;

pli_status file_list_add(file_list *files, const char *name);

/* False unless `text` is a whole commit hash. */
bool commit_parse(const char *text, commit_id *commit);

/* Creates nothing. */
pli_status cache_locate(repo_cache *cache, const hub_settings *settings, const char *repo);

bool cache_read_ref(const repo_cache *cache, const char *revision, commit_id *commit);
pli_status cache_write_ref(const repo_cache *cache, const char *revision, const commit_id *commit);

pli_status cache_snapshot_path(const repo_cache *cache, const commit_id *commit,
                               char path[static PATH_MAX]);
pli_status cache_file_path(const repo_cache *cache, const commit_id *commit, const char *file,
                           char path[static PATH_MAX]);
pli_status cache_blob_path(const repo_cache *cache, const char *etag, char path[static PATH_MAX]);
bool cache_has_file(const repo_cache *cache, const commit_id *commit, const char *file);

/* Adds the files that the commit's snapshot holds. */
pli_status cache_list(const repo_cache *cache, const commit_id *commit, file_list *files);

/* Only the hub can say that a commit lacks a file. A bare 404 may be a passing fault of a mirror or
 * a proxy, so that file is asked for again. */
typedef enum { ABSENCE_UNKNOWN, ABSENCE_LIKELY, ABSENCE_CERTAIN } absence;

void cache_note_absence(const repo_cache *cache, const commit_id *commit, const char *file,
                        absence kind);
absence cache_absence(const repo_cache *cache, const commit_id *commit, const char *file);

/* Waits for the blob's lock. Closing the descriptor releases it, and so does dying. */
pli_status cache_lock_blob(const repo_cache *cache, const char *etag, int *descriptor);

/* Puts a blob in a snapshot. The caller holds its lock. */
pli_status cache_link_blob(const repo_cache *cache, const char *etag, const commit_id *commit,
                           const char *file);

#endif
