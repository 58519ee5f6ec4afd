/* The host application's settings. They are read through the public functions, so that every
 * library of Pliant's in a process sees the one copy. */
#ifndef PLIANT_BASE_HOST_H
#define PLIANT_BASE_HOST_H

#include "pliant_deploy.h"

static inline pli_host_options host_settings(void) {
    pli_host_options settings = {.size = sizeof settings};
    pli_host_get(&settings);
    return settings;
}

/* Call this before changing anything on disk: "cannot VERB PATH: ...". */
static inline pli_status host_allow_write(const char *verb, const char *path) {
    if (!host_settings().no_disk_writes) return PLI_OK;
    return pli_fail(PLI_ERROR_IO, "cannot %s %s: the application forbids writing to disk", verb,
                    path);
}

#endif
