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

/* An atomic write: the file appears under its name whole, or not at all. Write to `stream`, then
 * commit or abandon; commit reports any earlier write error. The file keeps the permissions of the
 * one that it replaces. A symbolic link is replaced and not followed, since its target may be
 * shared, as in the hub's cache. A pipe or a device is written directly, with no
 * `temporary_path`. */
typedef struct {
    FILE *stream;
    char *path, *temporary_path;
} file_draft;

pli_status file_draft_open(file_draft *draft, const char *path);
pli_status file_draft_commit(file_draft *draft);
void file_draft_abandon(file_draft *draft);

/* False, with errno set, unless all the bytes were written. */
bool file_write_all(int descriptor, const void *bytes, size_t length);

/* Writes "$TMPDIR/pliant-XXXXXX", for mkstemp or mkdtemp. The path never starts with "-", so no
 * program can mistake it for an option. */
void file_temporary_pattern(char *path, size_t room);

/* Sets the thread's error from errno: "cannot read PATH: No such file or directory". */
pli_status file_fail(const char *verb, const char *path);

#endif
