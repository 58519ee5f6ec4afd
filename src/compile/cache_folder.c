/* Finds the cache's folder, checks who may write to it, and reads and writes its files. Files are
 * opened relative to the folder's descriptor, so the folder that was checked is the one that is
 * used. */
#include "compile/cache.h"

#include "base/error.h"
#include "base/file.h"
#include "base/host.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { DEFAULT_LIMIT = 256 << 20 };

static const char *setting(const char *name) {
    const char *value = secure_getenv(name);
    return value && *value ? value : NULL;
}

static pli_status find_limit(int64_t *limit) {
    const char *text = setting("PLIANT_CACHE_SIZE");
    int64_t chosen = host_settings().cache_bytes;
    *limit = chosen ? int_max(chosen, 0) : DEFAULT_LIMIT;
    if (chosen || !text) return PLI_OK;
    static const char units[] = "KMG";
    char *end;
    *limit = strtoll(text, &end, 10);
    const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;
    int shift = unit ? 10 * (int)(unit - units + 1) : 0;
    if (end == text || end[unit != NULL] || *limit < 0 || *limit > INT64_MAX >> shift)
        return FAIL(PLI_ERROR_ARGUMENT, "PLIANT_CACHE_SIZE is \"%s\", not a size such as 500M",
                    text);
    *limit <<= shift;
    return PLI_OK;
}

pli_status cache_folder_find(cache_folder *folder) {
    folder->descriptor = -1;
    TRY(find_limit(&folder->limit));
    const char *const choices[][2] = {{host_settings().cache_folder, ""},
                                      {setting("PLIANT_CACHE_DIR"), ""},
                                      {setting("XDG_CACHE_HOME"), "/pliant"},
                                      {setting("HOME"), "/.cache/pliant"}};
    for (size_t i = 0; i < sizeof choices / sizeof *choices; i++) {
        const char *root = choices[i][0], *rest = choices[i][1];
        if (!root || (*rest && *root != '/')) continue;
        if (snprintf(folder->path, PATH_MAX, "%s%s/programs", root, rest) < PATH_MAX) return PLI_OK;
        return FAIL(PLI_ERROR_ARGUMENT, "the path of the program cache is too long");
    }
    *folder->path = '\0';
    return folder->limit ? FAIL(PLI_ERROR_IO, "neither PLIANT_CACHE_DIR nor HOME is set") : PLI_OK;
}

/* Returns 0 or an errno. */
static int make_folders(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        int error = mkdir(path, 0700) == 0 ? 0 : errno;
        *slash = '/';
        if (error && error != EEXIST) return error;
    }
    return mkdir(path, 0700) == 0 || errno == EEXIST ? 0 : errno;
}

static bool is_private(int descriptor, struct stat *status) {
    return fstat(descriptor, status) == 0 && (status->st_uid == geteuid() || status->st_uid == 0) &&
           !(status->st_mode & (S_IWGRP | S_IWOTH));
}

pli_status cache_folder_open(cache_folder *folder, bool create) {
    if (create && (errno = make_folders(folder->path))) return file_fail("make", folder->path);
    folder->descriptor = open(folder->path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (folder->descriptor < 0)
        return errno == ENOENT && !create ? PLI_OK : file_fail("open", folder->path);
    struct stat status;
    if (is_private(folder->descriptor, &status)) return PLI_OK;
    cache_folder_close(folder);
    return FAIL(PLI_ERROR_IO, "another user can write to %s, so its code cannot be trusted",
                folder->path);
}

void cache_folder_close(cache_folder *folder) {
    if (folder->descriptor >= 0) close(folder->descriptor);
    folder->descriptor = -1;
}

static uint64_t entry_hash(const char *name, const char *library, size_t length) {
    return XXH3_64bits_withSeed(library, length, XXH3_64bits(name, strlen(name)));
}

bool cache_folder_read(const cache_folder *folder, const char *name, text_buffer *library) {
    int file = openat(folder->descriptor, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
    if (file < 0) return false;
    struct stat status;
    char block[16 << 10];
    if (is_private(file, &status) && S_ISREG(status.st_mode))
        for (ssize_t got; (got = read(file, block, sizeof block)) > 0;)
            text_append(library, block, (size_t)got);
    close(file);
    uint64_t hash;
    if (library->failed || library->length < sizeof hash) return false;
    memcpy(&hash, library->bytes + library->length - sizeof hash, sizeof hash);
    text_truncate(library, library->length - sizeof hash);
    return hash == entry_hash(name, library->bytes, library->length);
}

/* No fsync is needed: an entry that a crash damages fails its hash check, and is built again. */
pli_status cache_folder_write(const cache_folder *folder, const char *name,
                              const text_buffer *library) {
    static atomic_uint serial;
    char partial_name[CACHE_KEY_DIGITS + 32];
    int file;
    do {
        snprintf(partial_name, sizeof partial_name, "%s.%d-%u.partial", name, (int)getpid(),
                 serial++);
        file =
            openat(folder->descriptor, partial_name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    } while (file < 0 && errno == EEXIST);
    if (file < 0) return file_fail("write to", folder->path);
    uint64_t hash = entry_hash(name, library->bytes, library->length);
    bool written = file_write_all(file, library->bytes, library->length) &&
                   file_write_all(file, &hash, sizeof hash);
    if (close(file) == 0 && written &&
        renameat(folder->descriptor, partial_name, folder->descriptor, name) == 0)
        return PLI_OK;
    file_fail("write to", folder->path);
    unlinkat(folder->descriptor, partial_name, 0);
    return PLI_ERROR_IO;
}
