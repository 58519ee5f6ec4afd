/* An error kept aside, to be reported after other work that may overwrite the thread's message. */
#ifndef PLIANT_LM_COMMON_HELD_ERROR_H
#define PLIANT_LM_COMMON_HELD_ERROR_H

#include "base/error.h"

#include <stdio.h>

/* Starts as {0}, which is no error. */
typedef struct {
    pli_status status;
    char message[ERROR_MESSAGE_BYTES];
} held_error;

static inline void held_error_keep(held_error *error, pli_status status) {
    error->status = status;
    if (status != PLI_OK) snprintf(error->message, sizeof error->message, "%s", pli_last_error());
}

static inline pli_status held_error_raise(const held_error *error) {
    return error->status == PLI_OK ? PLI_OK : FAIL(error->status, "%s", error->message);
}

#endif
