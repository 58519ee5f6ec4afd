/* The hub's environment variables, read as the Python client reads them. */
#ifndef PLIANT_LM_HUB_SETTINGS_H
#define PLIANT_LM_HUB_SETTINGS_H

#include "lm/common/paths.h"

enum { TOKEN_BYTES = 4096 };

typedef struct {
    char cache[PATH_MAX];
    char endpoint[PATH_MAX];     /* with no slash at the end */
    char token[TOKEN_BYTES];     /* empty if there is none */
    char token_source[PATH_MAX]; /* the variable or the file that it is from */
    bool offline;
    double lookup_timeout;                             /* seconds for the whole of a HEAD request */
    double stall_timeout;                              /* seconds that a download may stand still */
    const char *certificate_file, *certificate_folder; /* NULL: libcurl's own */
} hub_settings;

pli_status hub_settings_read(hub_settings *settings);

#endif
