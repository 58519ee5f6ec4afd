/* A compiled program as a shared library. It holds the kernels, and an ELF note with a checksum and
 * the plan's image. The checksum covers only the loaded segments, so it survives `strip`. This
 * layout must never change, since it is how any release tells a damaged file from a newer one. */
#ifndef PLIANT_RUNTIME_LIBRARY_H
#define PLIANT_RUNTIME_LIBRARY_H

#include "runtime/image.h"

#define LIBRARY_NOTE_OWNER "Pliant"
enum {
    LIBRARY_NOTE_TYPE = 1,
    LIBRARY_CHECKSUM_BYTES = 8
}; /* the note holds the checksum, then the image */

/* Error messages from these functions start with `origin`. */

/* Fills in the checksum of a library that was just built. */
pli_status library_write_checksum(const char *origin, char *bytes, size_t length);

/* Checks a library and reads its plan. No code is loaded, so the plan cannot run. */
pli_program *library_inspect(const char *origin, const char *bytes, size_t length);

/* Checks a library, then loads the very bytes that were checked. */
pli_program *library_load(const char *origin, const char *bytes, size_t length);

#endif
