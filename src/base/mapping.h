/* A file's bytes, mapped for reading. */
#ifndef PLIANT_BASE_MAPPING_H
#define PLIANT_BASE_MAPPING_H

#include "pliant.h"

/* Starts as {0}, or with bytes that the caller holds, which are then left alone. */
typedef struct {
    const char *bytes;
    size_t length;
    bool is_mapped;
} mapping;

pli_status mapping_open(mapping *file, const char *path);
void mapping_close(mapping *file);

/* Gives back the memory that reading these bytes took. They may be read again. */
void mapping_evict(const mapping *file, size_t begin, size_t end);

/* "it is a zip archive" or the like, if the file begins as one that is often mistaken for weights
 * does. Else `otherwise`. */
const char *mapping_other_format(const mapping *file, const char *otherwise);

#endif
