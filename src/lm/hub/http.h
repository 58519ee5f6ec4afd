/* Requests to the hub: redirects, the token, time limits and when to try again. */
#ifndef PLIANT_LM_HUB_HTTP_H
#define PLIANT_LM_HUB_HTTP_H

#include "lm/hub/settings.h"

enum { HEADER_BYTES = 200, ORIGIN_BYTES = 320 };

/* Starts as {.settings = ...}, and keeps its connections until it is closed. */
typedef struct {
    const hub_settings *settings;
    void *curl;
    char origin[ORIGIN_BYTES]; /* of the endpoint: the only place that the token goes */
    bool has_answered;
} http_client;

typedef struct {
    int status;       /* 0 if nothing came back */
    int retries;      /* how many retries a failure of this kind deserves */
    int wait_seconds; /* what the server asked for, or -1 */

    /* Strings are empty, and numbers -1, where the header is missing. */
    char commit[HEADER_BYTES], error_code[HEADER_BYTES], error_message[HEADER_BYTES];
    char etag[HEADER_BYTES], linked_etag[HEADER_BYTES];
    int64_t length, linked_size, range_start;
} http_reply;

typedef enum {
    HTTP_ASK_COMMIT,   /* HEAD, up to the first reply that names a commit */
    HTTP_ASK_METADATA, /* HEAD, up to the hub's last reply: a CDN's ETag is not the file's hash */
    HTTP_DOWNLOAD,     /* GET, wherever it leads */
} http_purpose;

typedef struct {
    http_purpose purpose;
    const char *url; /* under the endpoint */
    bool fail_fast;  /* there is a fallback: wait briefly, and never try again */
    int64_t offset;  /* of the first byte wanted */
    /* Takes a piece of a 200 or 206 reply. A failure ends the request with that error. */
    pli_status (*receive)(void *context, const http_reply *reply, const char *bytes, size_t length);
    void *context;
} http_request;

/* One attempt. Any status from 400 up is a failure too, and `reply` then says which. */
pli_status http_send(http_client *client, const http_request *request, http_reply *reply);

/* After a failure: counts it, and if another attempt is due, waits for that and returns true. */
bool http_wait_to_retry(const http_reply *reply, int *failures);

void http_close(http_client *client);

#endif
