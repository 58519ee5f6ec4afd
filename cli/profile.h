/* --profile and --trace: where the time of a command's kernels went. */
#ifndef PLIANT_CLI_PROFILE_H
#define PLIANT_CLI_PROFILE_H

#include "pliant.h"

#include <stdio.h>

void profile_begin(void);

/* Measures the machine's ceilings, and writes a table of the kernels since the beginning. */
void profile_end(FILE *out, int threads);

/* Call it before profile_begin, if both are wanted. */
pli_status profile_begin_trace(const char *path);

/* Finishes the trace, if there is one. Gives the command's own status, unless that is PLI_OK. */
pli_status profile_end_trace(pli_status status);

#endif
