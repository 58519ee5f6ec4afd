/* Reading and writing whole files. Errors name the path and the cause. */
#ifndef PLIANT_BASE_FILE_H
#define PLIANT_BASE_FILE_H

#include "base/text.h"

#include <stdio.h>
#include <sys/stat.h>

static inline bool file_is_same(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* Appends the file's bytes to `contents`. */
pli_status file_read(const char *path, text_buffer *contents);
pli_status file_read_within(const char *path, int most_mib, text_buffer *contents);

/* A file that appears under its name whole, or not at all. Write to `stream`, then commit or
 * abandon; commit reports any earlier write error. It has the permissions of the file that it
 * replaces. A link is itself replaced, since its target may be shared, as in the hub's cache. A
 * pipe or a device is written directly, and then there is no `temporary_path`. */
typedef struct {
    FILE *stream;
    char *path, *temporary_path;
} file_draft;

pli_status file_draft_open(file_draft *draft, const char *path);
pli_status file_draft_commit(file_draft *draft);
void file_draft_abandon(file_draft *draft);

/* False, with errno set, unless all the bytes were written. */
bool file_write_all(int descriptor, const void *bytes, size_t length);

/* "$TMPDIR/pliant-XXXXXX", for mkstemp or mkdtemp. No program takes it for an option. */
void file_temporary_pattern(char *path, size_t room);

/* Sets the thread's error from errno: "cannot read PATH: No such file or directory". */
pli_status file_fail(const char *verb, const char *path);

#endif
