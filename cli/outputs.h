/* Keeping a command from writing over what it reads. */
#ifndef PLIANT_CLI_OUTPUTS_H
#define PLIANT_CLI_OUTPUTS_H

#include "arguments.h"

/* Refuses an output option that names an input or another output, by any link or spelling. */
pli_status outputs_check(const arguments *given, unsigned command);

/* Whether two paths lead to one file or folder that exists. */
bool outputs_same_file(const char *a, const char *b);

#endif
