/* Building paths, and checking the names that a user or a server supplies for them. */
#ifndef PLIANT_LM_COMMON_PATHS_H
#define PLIANT_LM_COMMON_PATHS_H

#include "pliant.h"

#include <limits.h>

pli_status path_print(char path[static PATH_MAX], const char *format, ...) PLI_PRINTF(2, 3);
pli_status path_make_parents(const char *path);

/* Whether a path is relative and has no empty, "." or ".." parts, so that it cannot leave its
 * folder. */
bool path_stays_inside(const char *path);

/* Whether `name` is NAME or OWNER/NAME, by the hub's rules. */
bool is_repo_name(const char *name);

enum { COMMIT_DIGITS = 40 };

/* What a path in the hub's cache, .../models--OWNER--NAME/snapshots/COMMIT/FILE, stands for. */
typedef struct {
    char repo[NAME_MAX + 1], commit[COMMIT_DIGITS + 1];
    const char *file; /* within the path; empty for the snapshot itself */
} snapshot_name;

/* False for any other path. */
bool snapshot_name_read(const char *absolute_path, snapshot_name *name);

/* Whether `text` is exactly this many lower-case hexadecimal digits. */
bool is_hex(const char *text, size_t digits);

/* Whether `text` is not empty, and has only letters, digits, '-' and '_'. */
bool is_plain_word(const char *text);

#endif
