/* Downloads one file whose size and hash are known. */
#ifndef PLIANT_LM_HUB_DOWNLOAD_H
#define PLIANT_LM_HUB_DOWNLOAD_H

#include "lm/hub/http.h"
#include "pliant_lm.h"

typedef struct {
    const char *name, *url;
    char etag[HEADER_BYTES]; /* SHA-256 for a large file, git's SHA-1 for a small one */
    int64_t size;
} remote_file;

/* `path` appears only when the bytes are right. What a failure leaves beside it is resumed by the
 * next call, so only one call at a time may have this path. */
pli_status download_file(http_client *client, const remote_file *file, const char *path,
                         const pli_hub_options *options);

#endif
