/* Reading data files as entries, for the tests of their containers. */
#ifndef PLIANT_TESTS_ENTRIES_H
#define PLIANT_TESTS_ENTRIES_H

#include "pliant_lm.h"

/* Gives each entry as "LINE:JSON ", with ' for ", then "!FILE:LINE: CAUSE" or "!CAUSE" if reading
 * failed. `paths` ends in NULL. The text lasts until the next call. */
const char *entries_of_files(const char *const *paths, pli_data_options options);

/* Does the same for a new file with this name and these bytes. */
const char *entries_of(const char *name, const void *bytes, size_t length,
                       pli_data_options options);

/* The warnings of the latest call, a line each. */
const char *entries_warnings(void);

#endif
