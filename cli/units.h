/* Amounts of memory, as people write them. Units are powers of 1024. */
#ifndef PLIANT_CLI_UNITS_H
#define PLIANT_CLI_UNITS_H

#include "pliant.h"

typedef struct {
    char text[24];
} shown_bytes;

shown_bytes units_show_bytes(int64_t bytes);

/* Reads "4096", "512M", "1.5GiB" or "2 GB". */
bool units_read_bytes(const char *text, int64_t *bytes);

#endif
