/* One repository on the hub: which commit a revision is, and its files, brought into the cache. */
#ifndef PLIANT_LM_HUB_REPO_H
#define PLIANT_LM_HUB_REPO_H

#include "lm/hub/cache.h"
#include "lm/hub/http.h"
#include "pliant_lm.h"

typedef struct {
    const char *name;
    pli_hub_options options; /* with the revision filled in */
    hub_settings settings;
    repo_cache cache;
    http_client client;
    bool was_refused;     /* the hub itself said no, so this is not an outage */
    bool download_failed; /* the hub has the file, but fetching it failed */
} hub_repo;

/* `name` and the revision must outlive it. Sends no request. */
hub_repo *repo_open(const char *name, const pli_hub_options *options);
void repo_close(hub_repo *repo);

/* Asks the hub about `file` at the revision. A mirror names no commit for a file that it lacks,
 * and then *found is false. */
pli_status repo_find_commit(hub_repo *repo, const char *file, bool fail_fast, commit_id *commit,
                            bool *found);

/* Asks the hub which commit the revision is, and which files that has. */
pli_status repo_list(hub_repo *repo, const char *revision, bool fail_fast, commit_id *commit,
                     file_list *files);

/* Puts a file in the commit's snapshot. If the hub has none, notes that and clears *found. */
pli_status repo_fetch(hub_repo *repo, const commit_id *commit, const char *file, bool fail_fast,
                      bool *found);

#endif
