/* A file's bytes, mapped for reading. */
#ifndef PLIANT_BASE_MAPPING_H
#define PLIANT_BASE_MAPPING_H

#include "pliant.h"

/* Initialise with {0}, or with bytes that the caller owns, which are never unmapped or evicted. */
typedef struct {
    const char *bytes;
    size_t length;
    bool is_mapped;
} mapping;

pli_status mapping_open(mapping *file, const char *path);
void mapping_close(mapping *file);

/* Drops these bytes from resident memory. They can still be read. */
void mapping_evict(const mapping *file, size_t begin, size_t end);

/* Returns a phrase such as "it is a zip archive" if the file starts like a format that is often
 * mistaken for weights, and `otherwise` if not. */
const char *mapping_other_format(const mapping *file, const char *otherwise);

#endif
