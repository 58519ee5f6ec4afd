/* Macros that report and propagate errors inside the library. */
#ifndef PLIANT_BASE_ERROR_H
#define PLIANT_BASE_ERROR_H

#include "pliant.h"

enum { ERROR_MESSAGE_BYTES = 2048 };

/* pli_fail, written so that a static analyser sees which status comes back. */
#define FAIL(status, ...) (pli_fail(status, __VA_ARGS__), status)

/* Returns from the calling function if a call fails. */
#define TRY(call)                                    \
    do {                                             \
        pli_status try_status = (call);              \
        if (try_status != PLI_OK) return try_status; \
    } while (0)

#endif
