/* The options that say how the model and the data are opened, which pli_train never sees. A run
 * keeps them in its note, so that --resume needs none of them. It keeps no path. */
#ifndef PLIANT_CLI_RESUMING_H
#define PLIANT_CLI_RESUMING_H

#include "arguments.h"

#include <jansson.h>

/* Fills in the options that were not given, with texts that *saved owns. */
pli_status resuming_restore(arguments *given, json_t **saved, bool *has_adapter);

/* The note, for free(). NULL on failure. */
char *resuming_note(const arguments *given);

#endif
