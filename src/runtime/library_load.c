/* Loading a library from a private copy of the bytes that were checked, so that its file may then
 * be replaced or removed, and may lie where programs are not allowed. */
#include "runtime/library.h"

#include "base/clock.h"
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

static void unload(void *library) { dlclose(library); }

static pli_status load_code(const char *origin, pli_program *plan, const char *bytes,
                            size_t length) {
    plan->code = load_from_memory(bytes, length);
    if (!plan->code && load_from_disk(bytes, length, &plan->code) != PLI_OK)
        return pli_fail(pli_last_status(), "the system cannot load %s: %s", origin,
                        pli_last_error());
    plan->release_code = unload;
    const pli_exported *exported = dlsym(plan->code, plan->name);
    if (!exported) return FAIL(PLI_ERROR_FORMAT, "%s is damaged: it has no kernels", origin);
    image_link(plan, exported->kernels);
    return PLI_OK;
}

pli_program *library_load(const char *origin, const char *bytes, size_t length) {
    pli_program *plan = library_inspect(origin, bytes, length);
    if (!plan || load_code(origin, plan, bytes, length) == PLI_OK) return plan;
    pli_program_free(plan);
    return NULL;
}

pli_program *pli_program_load_bytes(const void *bytes, size_t length) {
    double start = clock_seconds();
    if (bytes) return plan_count(library_load("the file", bytes, length), start);
    pli_fail(PLI_ERROR_ARGUMENT, "pli_program_load_bytes: the bytes are NULL");
    return NULL;
}

pli_program *pli_program_load(const char *path) {
    double start = clock_seconds();
    text_buffer file = {0};
    pli_status status = path ? file_read(path, &file)
                             : FAIL(PLI_ERROR_ARGUMENT, "pli_program_load: the path is NULL");
    pli_program *plan = status == PLI_OK ? library_load(path, file.bytes, file.length) : NULL;
    text_free(&file);
    return plan_count(plan, start);
}
