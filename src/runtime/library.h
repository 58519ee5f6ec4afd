/* A program as a shared library: its functions, and an ELF note with its image and a seal. The seal
 * is a checksum of all that the system loads, so it survives `strip`. None of this may change,
 * since it is how any release tells a damaged file from a newer one. */
#ifndef PLIANT_RUNTIME_LIBRARY_H
#define PLIANT_RUNTIME_LIBRARY_H

#include "runtime/image.h"

#define LIBRARY_NOTE_OWNER "Pliant"
enum {
    LIBRARY_NOTE_TYPE = 1,
    LIBRARY_SEAL_BYTES = 8
}; /* the note holds the seal, then the image */

/* In all of these, `origin` begins any error. */

/* Fills in the seal of a library that was just built. */
pli_status library_seal(const char *origin, char *bytes, size_t length);

/* Checks a library and reads its plan, which cannot run. None of its code is loaded. */
pli_program *library_inspect(const char *origin, const char *bytes, size_t length);

/* The same, and then loads those very bytes. */
pli_program *library_load(const char *origin, const char *bytes, size_t length);

#endif
