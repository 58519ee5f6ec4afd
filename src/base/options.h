/* Public structs that start with their size, so that they can grow between releases. */
#ifndef PLIANT_BASE_OPTIONS_H
#define PLIANT_BASE_OPTIONS_H

#include "pliant.h"

/* Fills `ours` from the caller's struct, which may be NULL, shorter (the rest is zero), or longer
 * (refused if it sets a field that this release lacks). */
pli_status options_read(void *ours, size_t our_size, const void *given, const char *type_name);

/* Fills as much of the caller's struct as both sides know. */
pli_status options_write(void *given, const void *ours, size_t our_size, const char *type_name);

#endif
