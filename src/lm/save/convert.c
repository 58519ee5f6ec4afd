/* Loading a model and saving it as it is then held, in a folder that appears whole or not at all.
 */
#include "base/file.h"
#include "base/host.h"
#include "base/options.h"
#include "lm/common/paths.h"
#include "lm/load/adapter_files.h"
#include "lm/load/aux_files.h"
#include "lm/models/adapter.h"
#include "lm/save/save.h"

#include <dirent.h>
#include <errno.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* A missing folder is written under another name and renamed. An empty one may be a mount point or
 * a shell's current folder, so it stays, and gets the files from a folder within it. */
typedef struct {
    char target[PATH_MAX];
    char holder[PATH_MAX]; /* has a unique name, and only its owner may enter it */
    char draft[PATH_MAX];  /* within the holder, with the usual permissions */
    bool exists;
} folder_draft;

static const char *next_name(DIR *listing) {
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            return entry->d_name;
    return NULL;
}

/* `own` is the one name that does not count, or NULL. */
static pli_status check_vacant(folder_draft *folder, const char *own) {
    DIR *listing = opendir(folder->target);
    folder->exists = listing != NULL;
    if (!listing)
        return errno == ENOENT && !path_exists(folder->target)
                   ? PLI_OK
                   : file_fail("save in", folder->target);
    const char *name = next_name(listing);
    if (name && own && strcmp(name, own) == 0) name = next_name(listing);
    pli_status status = PLI_OK;
    if (name)
        status = FAIL(PLI_ERROR_ARGUMENT, "%s already holds %s; give a new or empty folder",
                      folder->target, name);
    closedir(listing);
    return status;
}

static pli_status choose_folder(folder_draft *folder, const char *path) {
    if (!path || !*path) return FAIL(PLI_ERROR_ARGUMENT, "the folder to save in has no name");
    TRY(host_allow_write("save in", path));
    TRY(path_print(folder->target, "%s", path));
    for (size_t end = strlen(path); end > 1 && path[end - 1] == '/'; end--)
        folder->target[end - 1] = '\0';
    return check_vacant(folder, NULL);
}

static pli_status begin_draft(folder_draft *folder) {
    char holder[PATH_MAX];
    TRY(path_make_parents(folder->target));
    TRY(path_print(holder, "%s%spartial-XXXXXX", folder->target, folder->exists ? "/" : "."));
    if (!mkdtemp(holder)) return file_fail("save in", folder->target);
    memcpy(folder->holder, holder, sizeof holder);
    TRY(path_print(folder->draft, "%s/model", holder));
    return mkdir(folder->draft, 0777) == 0 ? PLI_OK : file_fail("create", folder->draft);
}

static pli_status move_file(const folder_draft *folder, const char *name) {
    char from[PATH_MAX], to[PATH_MAX];
    TRY(path_print(from, "%s/%s", folder->draft, name));
    TRY(path_print(to, "%s/%s", folder->target, name));
    return rename(from, to) == 0 ? PLI_OK : file_fail("write", to);
}

static pli_status commit_draft(folder_draft *folder) {
    /* Renaming fails if another process has put anything there meanwhile. */
    if (!folder->exists)
        return rename(folder->draft, folder->target) == 0 ? PLI_OK
                                                          : file_fail("create", folder->target);
    TRY(check_vacant(folder, strrchr(folder->holder, '/') + 1));
    DIR *listing = opendir(folder->draft);
    if (!listing) return file_fail("open", folder->draft);
    pli_status status = PLI_OK;
    for (const char *name; status == PLI_OK && (name = next_name(listing));)
        if (strcmp(name, MODEL_CONFIG) != 0) status = move_file(folder, name);
    closedir(listing);
    /* config.json goes last, since no folder is a model without it. */
    return status == PLI_OK ? move_file(folder, MODEL_CONFIG) : status;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place) {
    (void)about, (void)kind, (void)place;
    return remove(path);
}

static pli_status write_model(folder_draft *folder, pli_model *model) {
    pli_status status = begin_draft(folder);
    if (status == PLI_OK) status = save_as_held(model, folder->draft);
    if (status == PLI_OK) status = commit_draft(folder);
    if (*folder->holder) nftw(folder->holder, remove_entry, 1, FTW_DEPTH | FTW_PHYS);
    return status;
}

pli_status pli_convert(const char *source, const char *folder, const pli_model_options *options) {
    if (!source) return FAIL(PLI_ERROR_ARGUMENT, "pli_convert: the source is NULL");
    folder_draft out = {0};
    TRY(choose_folder(&out, folder));
    if (folder_holds(source, ADAPTER_CONFIG))
        return FAIL(PLI_ERROR_UNSUPPORTED,
                    "%s is an adapter, or has one; convert its model, or merge the two", source);
    pli_model *model = pli_model_load(source, options);
    if (!model) return pli_last_status();
    pli_status status = write_model(&out, model);
    pli_model_free(model);
    return status;
}

static pli_status merge(pli_model *model, const char *source, const char *adapter,
                        const pli_model_options *wanted) {
    if (adapter) TRY(pli_model_load_adapter(model, adapter));
    if (adapter_is_present(model)) return adapter_merge_as(model, wanted);
    return FAIL(PLI_ERROR_ARGUMENT, "%s is a model with no adapter; name the adapter to merge",
                source);
}

pli_status pli_merge(const char *source, const char *adapter, const char *folder,
                     const pli_model_options *options) {
    if (!source) return FAIL(PLI_ERROR_ARGUMENT, "pli_merge: the source is NULL");
    pli_model_options wanted;
    TRY(options_read(&wanted, sizeof wanted, options, "pli_model_options"));
    TRY(model_check_formats(&wanted));
    folder_draft out = {0};
    TRY(choose_folder(&out, folder));
    /* The weights load as they are stored, so that only the sums are rounded. */
    pli_model_options loading = wanted;
    loading.size = sizeof loading;
    loading.weights = PLI_NO_DTYPE;
    loading.quantization = PLI_QUANTIZATION_NONE;
    pli_model *model = pli_model_load(source, &loading);
    if (!model) return pli_last_status();
    pli_status status = merge(model, source, adapter, &wanted);
    if (status == PLI_OK) status = write_model(&out, model);
    pli_model_free(model);
    return status;
}
