/* --profile: where the time of a command's kernels went. */
#ifndef PLIANT_CLI_PROFILE_H
#define PLIANT_CLI_PROFILE_H

#include <stdio.h>

void profile_begin(void);

/* Measures the machine's ceilings, and writes a table of the kernels since the beginning. */
void profile_end(FILE *out, int threads);

#endif
