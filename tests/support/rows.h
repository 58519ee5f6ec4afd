/* Reading data files as rows, for the tests of their containers. */
#ifndef PLIANT_TESTS_ROWS_H
#define PLIANT_TESTS_ROWS_H

#include "pliant_lm.h"

/* Each row as "LINE:JSON ", with ' for ", then "!FILE:LINE: CAUSE" or "!CAUSE" if reading failed.
 * `paths` ends in NULL. The text lasts until the next call. */
const char *rows_of_files(const char *const *paths, pli_data_options options);

/* Those of a new file with this name and these bytes. */
const char *rows_of(const char *name, const void *bytes, size_t length, pli_data_options options);

/* The warnings of the latest call, a line each. */
const char *rows_warnings(void);

#endif
