/* NVRTC loads its built-ins library by name, and does not look in its own folder. So an NVRTC that
 * was opened by its path compiles nothing unless that library is open already. */
#ifndef PLIANT_RUNTIME_CUDA_NVRTC_BUILTINS_H
#define PLIANT_RUNTIME_CUDA_NVRTC_BUILTINS_H

#include <dirent.h>
#include <dlfcn.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

/* Opens the built-ins beside the library that has `function`, and never closes them. If there are
 * none, NVRTC reports that itself. */
static inline void open_nvrtc_builtins(const void *function) {
    Dl_info library;
    const char *slash = dladdr(function, &library) ? strrchr(library.dli_fname, '/') : NULL;
    if (!slash) return;
    char path[PATH_MAX];
    int length = (int)(slash - library.dli_fname) + 1;
    snprintf(path, sizeof path, "%.*s", length, library.dli_fname);
    DIR *folder = opendir(path);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        if (fnmatch("libnvrtc-builtins.so.*", entry->d_name, 0) != 0) continue;
        snprintf(path, sizeof path, "%.*s%s", length, library.dli_fname, entry->d_name);
        dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    }
    closedir(folder);
}

#endif
