/* Lists, trims and clears the program cache. An entry's modification time is when it was last used.
 * Other processes may add and remove files at any moment. */
#include "compile/cache.h"

#include "base/error.h"
#include "base/file.h"
#include "base/host.h"
#include "base/memory.h"
#include "base/options.h"
#include "runtime/cuda/module.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { ABANDONED_AFTER_SECONDS = 600 };

typedef struct {
    const char *name;
    int64_t bytes;
    struct timespec used;
    bool is_partial;
} cache_file;

typedef struct {
    arena memory;
    VEC(cache_file) files; /* most recently used first */
} listing;

static int latest_first(const void *left, const void *right) {
    const struct timespec *a = &((const cache_file *)left)->used,
                          *b = &((const cache_file *)right)->used;
    if (a->tv_sec != b->tv_sec) return a->tv_sec < b->tv_sec ? 1 : -1;
    return (a->tv_nsec < b->tv_nsec) - (a->tv_nsec > b->tv_nsec);
}

static bool add_if_ours(listing *all, int folder, const char *name) {
    if (strspn(name, "0123456789abcdef") != CACHE_KEY_DIGITS) return true;
    bool is_partial = fnmatch(".*.partial", name + CACHE_KEY_DIGITS, 0) == 0;
    struct stat status;
    if ((name[CACHE_KEY_DIGITS] && !is_partial) ||
        fstatat(folder, name, &status, AT_SYMLINK_NOFOLLOW) != 0 || !S_ISREG(status.st_mode))
        return true;
    cache_file file = {arena_string(&all->memory, name), status.st_size, status.st_mtim,
                       is_partial};
    return file.name && VEC_PUSH(&all->memory, &all->files, file);
}

static pli_status list_files(const cache_folder *folder, listing *all) {
    if (folder->descriptor < 0) return PLI_OK;
    int own = openat(folder->descriptor, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    DIR *stream = own < 0 ? NULL : fdopendir(own);
    if (!stream) {
        file_fail("read", folder->path);
        if (own >= 0) close(own);
        return PLI_ERROR_IO;
    }
    bool added = true;
    for (const struct dirent *entry; added && (entry = readdir(stream));)
        added = add_if_ours(all, own, entry->d_name);
    closedir(stream);
    if (all->files.count)
        qsort(all->files.items, (size_t)all->files.count, sizeof(cache_file), latest_first);
    return added ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status remove_file(const cache_folder *folder, const cache_file *file, void *context) {
    (void)context;
    TRY(host_allow_write("remove a file from", folder->path));
    return unlinkat(folder->descriptor, file->name, 0) == 0 || errno == ENOENT
               ? PLI_OK
               : file_fail("remove a file from", folder->path);
}

pli_status cache_folder_trim(const cache_folder *folder) {
    listing all = {0};
    pli_status status = list_files(folder, &all);
    int64_t total = 0;
    for (int i = 0; status == PLI_OK && i < all.files.count; i++) {
        const cache_file *file = &all.files.items[i];
        if (file->is_partial ? time(NULL) - file->used.tv_sec <= ABANDONED_AFTER_SECONDS
                             : (total += file->bytes) <= folder->limit)
            continue;
        status = remove_file(folder, file, NULL);
    }
    arena_free(&all.memory);
    return status;
}

/* ---- The public functions ---- */

typedef pli_status file_visitor(const cache_folder *folder, const cache_file *file, void *context);

static pli_status visit_files(cache_folder *folder, file_visitor *visit, void *context) {
    listing all = {0};
    TRY(cache_folder_find(folder));
    TRY(cache_folder_open(folder, false));
    pli_status status = list_files(folder, &all);
    for (int i = 0; status == PLI_OK && i < all.files.count; i++)
        status = visit(folder, &all.files.items[i], context);
    arena_free(&all.memory);
    cache_folder_close(folder);
    return status;
}

typedef struct {
    void (*each)(void *context, const pli_cache_entry *entry);
    void *context;
} entry_reader;

static pli_status show_entry(const cache_folder *folder, const cache_file *file, void *context) {
    if (file->is_partial) return PLI_OK;
    text_buffer library = {0}, signature = {0};
    pli_program *plan = cache_folder_read(folder, file->name, &library)
                            ? (is_bundle(library.bytes, library.length)
                                   ? bundle_inspect
                                   : library_inspect)(file->name, library.bytes, library.length)
                            : NULL;
    if (plan) plan_print_signature(&signature, plan);
    pli_status status = library.failed || signature.failed ? mem_fail(library.length) : PLI_OK;
    const entry_reader *reader = context;
    if (status == PLI_OK)
        reader->each(reader->context, &(pli_cache_entry){file->name, signature.bytes, file->bytes,
                                                         file->used.tv_sec});
    pli_program_free(plan);
    text_free(&library);
    text_free(&signature);
    return status;
}

pli_status pli_program_cache_list(void (*each)(void *context, const pli_cache_entry *entry),
                                  void *context) {
    if (!each) return FAIL(PLI_ERROR_ARGUMENT, "pli_program_cache_list: the callback is NULL");
    cache_folder folder;
    return visit_files(&folder, show_entry, &(entry_reader){each, context});
}

pli_status pli_program_cache_clear(void) {
    cache_folder folder;
    return visit_files(&folder, remove_file, NULL);
}

static pli_status count_file(const cache_folder *folder, const cache_file *file, void *context) {
    (void)folder;
    pli_program_cache_info *info = context;
    info->entries += !file->is_partial;
    info->bytes += file->bytes;
    return PLI_OK;
}

pli_status pli_program_cache_get_info(pli_program_cache_info *info) {
    cache_folder folder;
    pli_program_cache_info known = {0};
    TRY(visit_files(&folder, count_file, &known));
    known.limit = folder.limit;
    cache_count_lookups(&known.hits, &known.misses);
    return options_write(info, &known, sizeof known, "pli_program_cache_info");
}

char *pli_program_cache_folder(void) {
    cache_folder folder;
    return cache_folder_find(&folder) == PLI_OK ? mem_copy_string(folder.path) : NULL;
}
