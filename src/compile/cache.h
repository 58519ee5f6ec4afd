/* The program cache: a private folder with a file for each program. Nothing is locked. A file
 * appears whole or not at all, and is checked whenever it is read. */
#ifndef PLIANT_COMPILE_CACHE_H
#define PLIANT_COMPILE_CACHE_H

#include "compile/target.h"
#include "runtime/library.h"

#include <limits.h>

/* An entry's name is its key in hexadecimal. The file holds a shared library or a CUDA bundle,
 * followed by a hash of the name and those bytes. */
enum { CACHE_KEY_DIGITS = 32 };

typedef struct {
    char path[PATH_MAX];
    int descriptor; /* -1 if the folder is not open */
    int64_t limit;  /* in bytes; 0 if the cache is off */
} cache_folder;

/* ---- cache_folder.c ---- */

/* Fills in the path and the limit, and opens nothing. */
pli_status cache_folder_find(cache_folder *folder);

/* Refuses a folder that another user could write to. Without `create`, a missing folder is no
 * error, and the descriptor stays -1. */
pli_status cache_folder_open(cache_folder *folder, bool create);
void cache_folder_close(cache_folder *folder);

/* Reads an entry's library. Returns false if the entry is missing or damaged, or memory ran out. */
bool cache_folder_read(const cache_folder *folder, const char *name, text_buffer *library);
pli_status cache_folder_write(const cache_folder *folder, const char *name,
                              const text_buffer *library);

/* ---- cache_entries.c ---- */

/* Evicts the least recently used entries until the rest fit the limit, and removes the partial
 * files of writers that were killed. */
pli_status cache_folder_trim(const cache_folder *folder);

/* ---- cache.c: one compile's use of the cache. Only a lack of memory is a failure. ---- */

typedef struct {
    cache_folder folder;
    char name[CACHE_KEY_DIGITS + 1]; /* empty if the cache cannot be used */
} cache_location;

/* Sets *found to the program that this compile would build, or to NULL. */
pli_status cache_look_up(cache_location *entry, const compilation *c, pli_program **found);
pli_status cache_store(cache_location *entry, const text_buffer *library);

void cache_count_lookups(int64_t *hits, int64_t *misses);

#endif
