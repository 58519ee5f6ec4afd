/* Building paths, and checking the names that a user or a server supplies for them. */
#ifndef PLIANT_LM_COMMON_PATHS_H
#define PLIANT_LM_COMMON_PATHS_H

#include "pliant.h"

#include <limits.h>

pli_status path_print(char path[static PATH_MAX], const char *format, ...) PLI_PRINTF(2, 3);
pli_status path_make_parents(const char *path);

/* Relative, and without empty, "." or ".." parts, so that it cannot leave its folder. */
bool path_stays_inside(const char *path);

/* NAME or OWNER/NAME, by the hub's rules. */
bool is_repo_name(const char *name);

enum { COMMIT_DIGITS = 40 };

/* What a path in the hub's cache, .../models--OWNER--NAME/snapshots/COMMIT/FILE, stands for. */
typedef struct {
    char repo[NAME_MAX + 1], commit[COMMIT_DIGITS + 1];
    const char *file; /* within the path; empty for the snapshot itself */
} snapshot_name;

/* False for any other path. */
bool snapshot_name_read(const char *absolute_path, snapshot_name *name);

/* Exactly this many lower-case hexadecimal digits. */
bool is_hex(const char *text, size_t digits);

/* Only letters, digits, '-' and '_', and at least one. */
bool is_plain_word(const char *text);

#endif
