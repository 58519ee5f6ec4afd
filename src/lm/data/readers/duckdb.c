/* Finding DuckDB, as a library of its own or as the extension in its Python package, which exports
 * the same C API. */
#include "lm/data/readers/duckdb.h"

#include "base/error.h"
#include "base/memory.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/stat.h>

struct duckdb_functions duckdb;
static bool is_open;
static char load_error[400]; /* why a library that was found could not be used */

static bool try_library(const char *path) {
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    is_open = library != NULL;
#define FIND(result, name, parameters) \
    is_open = is_open && (duckdb.name = dlsym(library, "duckdb_" #name));
    DUCKDB_FUNCTIONS(FIND)
    if (!is_open && strchr(path, '/')) snprintf(load_error, sizeof load_error, " (%s)", dlerror());
    return is_open;
}

/* The extension refers to Python's symbols, though its C API runs no Python. `prefix` is the
 * environment, whose bin/python3 links to the installation that has libpython. */
static void load_python_symbols(const char *prefix, const char *extension) {
    const char *tag = strstr(extension, ".cpython-3");
    if (!tag || dlsym(RTLD_DEFAULT, "Py_Initialize")) return;
    char name[40], path[PATH_MAX + 64], python[PATH_MAX];
    snprintf(name, sizeof name, "libpython3.%ld.so.1.0", strtol(strchr(tag, '3') + 1, NULL, 10));
    snprintf(path, sizeof path, "%s/bin/python3", prefix);
    if (realpath(path, python)) {
        *strrchr(python, '/') = '\0';
        snprintf(path, sizeof path, "%s/../lib/%s", python, name);
        if (dlopen(path, RTLD_LAZY | RTLD_GLOBAL)) return;
    }
    dlopen(name, RTLD_LAZY | RTLD_GLOBAL);
}

/* Looks in a prefix such as /usr/local, a conda environment, or a virtual one. */
static bool try_prefix(const char *start, const char *rest) {
    static const char *const places[] = {"libduckdb.so", "lib/libduckdb.so", "_duckdb.*.so",
                                         "lib/python3*/*-packages/_duckdb.*.so"};
    char prefix[PATH_MAX], pattern[2 * PATH_MAX + 64];
    if (!start || *start != '/') return false;
    snprintf(prefix, sizeof prefix, "%s%s", start, rest);
    struct stat folder; /* Anyone could plant a library in a folder such as /tmp. */
    if (stat(prefix, &folder) != 0 || (folder.st_mode & S_IWOTH)) return false;
    size_t length = 0;
    for (const char *at = prefix; *at; pattern[length++] = *at++)
        if (strchr("*?[\\", *at)) pattern[length++] = '\\';
    for (int i = 0; i < COUNT_OF(places) && !is_open; i++) {
        snprintf(pattern + length, sizeof pattern - length, "/%s", places[i]);
        glob_t found = {0};
        glob(pattern, 0, NULL, &found);
        for (size_t j = 0; j < found.gl_pathc && !is_open; j++) {
            load_python_symbols(prefix, found.gl_pathv[j]);
            try_library(found.gl_pathv[j]);
        }
        globfree(&found);
    }
    return is_open;
}

/* The folder of the file that holds this code: the command, a library, or Python's extension. */
static const char *own_folder(char *path) {
    Dl_info own, program;
    if (!dladdr(&duckdb, &own)) return NULL;
    bool is_program =
        dladdr((void *)getauxval(AT_PHDR), &program) && /* NOLINT(performance-no-int-to-ptr) */
        program.dli_fbase == own.dli_fbase;
    if (!realpath(is_program ? "/proc/self/exe" : own.dli_fname, path)) return NULL;
    *strrchr(path, '/') = '\0';
    return path;
}

static void open_once(void) {
    char path[PATH_MAX];
    const char *named = secure_getenv("PLIANT_DUCKDB");
    if (named && *named) {
        snprintf(load_error, sizeof load_error, " (PLIANT_DUCKDB names %.300s, which lacks it)",
                 named);
        try_prefix(realpath(named, path), "");
        return;
    }
    const char *own = own_folder(path), *home = secure_getenv("HOME");
    const char *prefixes[][2] = {{own, "/duckdb"}, /* as `make` links it */
                                 {own, "/.."},
                                 {secure_getenv("VIRTUAL_ENV"), ""},
                                 {secure_getenv("CONDA_PREFIX"), ""},
                                 {secure_getenv("XDG_CACHE_HOME"), "/pliant-duckdb"},
                                 {home, "/.cache/pliant-duckdb"},
                                 {home, "/.local"}};
    if (try_library("libduckdb.so")) return;
    for (int i = 0; i < COUNT_OF(prefixes); i++)
        if (try_prefix(prefixes[i][0], prefixes[i][1])) return;
}

pli_status duckdb_load(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, open_once);
    if (is_open) return PLI_OK;
    return FAIL(
        PLI_ERROR_UNSUPPORTED,
        "Parquet needs DuckDB%s; install it with `make parquet` in Pliant's source, or with "
        "`pip install duckdb` or `conda install -c conda-forge libduckdb` in the active "
        "environment, or put libduckdb.so where the loader looks",
        load_error);
}
