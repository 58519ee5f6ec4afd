/* Loading a shared library from its bytes. */
#include "base/shared_object.h"

#include "base/error.h"
#include "base/file.h"
#include "base/host.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

enum { LOAD_MODE = RTLD_NOW | RTLD_LOCAL, SPELLING_BYTES = 2 * 64 + 16 };

/* dlopen takes a path that it has seen for the library that it has, and descriptors are reused. So
 * the file's inode is spelt into the path, with "/." for each 1 and "/" for each 0. */
static bool unique_path(int descriptor, char path[PATH_MAX + SPELLING_BYTES]) {
    struct stat status;
    if (fstat(descriptor, &status) != 0 || !realpath("/proc/self/fd", path)) return false;
    while (*path) path++;
    for (uint64_t bits = status.st_ino; bits; bits >>= 1) {
        *path++ = '/';
        if (bits & 1) *path++ = '.';
    }
    return snprintf(path, 16, "/%d", descriptor) > 0;
}

static void *load_from_memory(const char *bytes, size_t length) {
    int descriptor = memfd_create("pliant", MFD_CLOEXEC);
    if (descriptor < 0) return NULL;
    char path[PATH_MAX + SPELLING_BYTES];
    bool ready = file_write_all(descriptor, bytes, length) && unique_path(descriptor, path);
    void *library = ready ? dlopen(path, LOAD_MODE) : NULL;
    close(descriptor);
    return library;
}

/* For a system with no /proc, or one that does not run code from memory. */
static pli_status load_from_disk(const char *bytes, size_t length, void **library) {
    char path[PATH_MAX];
    file_temporary_pattern(path, sizeof path);
    TRY(host_allow_write("write", path));
    int descriptor = mkostemp(path, O_CLOEXEC);
    if (descriptor < 0) return file_fail("write", path);
    pli_status status =
        file_write_all(descriptor, bytes, length) ? PLI_OK : file_fail("write", path);
    close(descriptor);
    if (status == PLI_OK && !(*library = dlopen(path, LOAD_MODE)))
        status = FAIL(PLI_ERROR_UNSUPPORTED, "%s", dlerror());
    unlink(path);
    return status;
}

pli_status shared_object_load(const char *bytes, size_t length, void **library) {
    *library = load_from_memory(bytes, length);
    return *library ? PLI_OK : load_from_disk(bytes, length, library);
}
