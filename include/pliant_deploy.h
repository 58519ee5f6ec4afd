/* Keeping compiled programs: the cache on disk, exports, and what a host application controls. See
 * docs/reference/deploying.md. Errors and option structs work as in pliant.h. */
#ifndef PLIANT_DEPLOY_H
#define PLIANT_DEPLOY_H

#include "pliant.h"

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The host application -------------------------------------------------------------------- */

#define PLI_NO_CACHE (-1)

typedef struct {
    size_t size;

    /* Allocates all of Pliant's own memory, tensors included. It works as realloc does, in any
     * thread, and frees the block when `bytes` is 0. */
    void *(*reallocate)(void *context, void *block, size_t bytes);
    void *allocator_context;

    int threads; /* for a runner that is given no number; it overrides PLIANT_THREADS */

    /* With either, a program that is not in the cache is interpreted, with one warning.
     * no_disk_writes also refuses saving, exporting and downloading. */
    bool no_subprocesses, no_disk_writes;

    const char *cache_folder; /* overrides PLIANT_CACHE_DIR; it is copied */
    int64_t cache_bytes;      /* or PLI_NO_CACHE; overrides PLIANT_CACHE_SIZE */
} pli_host_options;

/* Replaces all these settings, for the whole process. No other thread may be using Pliant. A change
 * of allocator is refused once Pliant has allocated anything. */
PLI_API pli_status pli_host_set(const pli_host_options *options);
PLI_API pli_status pli_host_get(pli_host_options *options);

/* The allocator in use, for libraries built on this header. A failure sets no error. */
PLI_API void *pli_reallocate(void *block, size_t bytes);

/* ---- The program cache -----------------------------------------------------------------------
 *
 * pli_compile keeps what the C compiler builds in a folder private to the user, and loads it from
 * there in any later process. A fault in the cache costs a rebuild, and a warning at most. */

/* An entry of the cache. Pliant owns the struct. */
typedef struct {
    const char *name;      /* of its file */
    const char *signature; /* "(x: f32[n]) -> (y: f32[n])"; NULL if this release cannot use it */
    int64_t bytes;
    int64_t last_used; /* in seconds since 1970 */
} pli_cache_entry;

/* Calls `each` on every entry, most recently used first. An entry is valid during that call. */
PLI_API pli_status pli_program_cache_list(void (*each)(void *context, const pli_cache_entry *entry),
                                          void *context);

/* Removes every entry, and no other file. Loaded programs go on working. */
PLI_API pli_status pli_program_cache_clear(void);

/* Where the entries are, or would be. Free the path with pli_text_free. */
PLI_API char *pli_program_cache_folder(void);

typedef struct {
    size_t size;
    int64_t entries, bytes;
    int64_t limit;        /* in bytes; 0 if the cache is off */
    int64_t hits, misses; /* since the process began */
} pli_program_cache_info;

PLI_API pli_status pli_program_cache_get_info(pli_program_cache_info *info);

/* ---- Exports ---------------------------------------------------------------------------------
 *
 * An export is a program, at all its sizes, that runs with no compiler and needs only
 * libpliant_runtime. It holds no tensors. It is machine code: load only what you trust. */

typedef struct {
    size_t size;
    const char *name;  /* the header declares NAME_program; default: made from the path */
    const char *isa;   /* the CPU that it needs, as in PLIANT_ISA; default: the one in use */
    const char *label; /* any text, for pli_program_label */
} pli_export_options;

/* Writes C source if `path` ends in ".c", and else a shared library. A header goes beside it, with
 * ".h" for the ending. Each file is replaced whole or not at all. */
PLI_API pli_status pli_export(const pli_graph *graph, const char *path,
                              const pli_export_options *options);

/* Loads an exported shared library. Before any of its code runs, it is refused if it is damaged or
 * not an export (PLI_ERROR_FORMAT), or of a newer format or for another CPU
 * (PLI_ERROR_UNSUPPORTED). */
PLI_API pli_program *pli_program_load(const char *path);
PLI_API pli_program *pli_program_load_bytes(const void *bytes, size_t length);

/* What an export's header declares. Its fields are private. */
typedef struct pli_exported pli_exported;

/* pli_program_load, for an export that is linked into the application. */
PLI_API pli_program *pli_program_link(const pli_exported *exported);

/* These strings are valid as long as the program. The label is "" if it has none. */
PLI_API const char *pli_program_label(const pli_program *program);
PLI_API pli_status pli_program_input(const pli_program *program, int index, const char **name,
                                     const char **type);
PLI_API pli_status pli_program_output(const pli_program *program, int index, const char **name,
                                      const char **type);

#ifdef __cplusplus
}
#endif
#endif
