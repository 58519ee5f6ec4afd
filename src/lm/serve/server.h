/* A server, as its connections see it. */
#ifndef PLIANT_LM_SERVE_SERVER_H
#define PLIANT_LM_SERVE_SERVER_H

#include "lm/serve/access.h"
#include "lm/serve/api_call.h"
#include "lm/serve/body_budget.h"
#include "lm/serve/connections.h"
#include "lm/serve/libmicrohttpd.h"

#include <locale.h>

struct pli_server {
    arena memory;
    access_rules access;
    int max_requests, idle_seconds;
    body_budget bodies;
    service service;
    engine *engine;
    connection_list connections;
    locale_t plain_locale; /* in which numbers print as JSON has them */
    struct MHD_Daemon *daemon;
    char url[INET6_ADDRSTRLEN + sizeof "http://[]:65535"];
    int port;
    _Atomic int64_t responses[HTTP_STATUSES];
};

/* Takes over a socket that listens, and answers each connection on a thread of its own. */
pli_status http_start(pli_server *server, int listener);

/* ---- Routes ---- */

typedef struct {
    const char *path; /* One that ends in "*" takes any name there. */
    bool needs_key;
    const char *type;

    /* A route is a file, a page that is made for each GET, or an endpoint for POST. */
    span file;
    void (*make)(pli_server *server, const char *name, text_buffer *out, api_error *error);
    const api_endpoint *endpoint;
} route;

/* NULL if there is none. *name is what stands for the "*". */
const route *route_find(const char *path, const char **name);

#endif
