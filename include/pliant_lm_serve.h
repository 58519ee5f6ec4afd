/* An HTTP server with OpenAI's API. Part of pliant_lm.h. docs/reference/server.md has the rules.
 *
 *     pli_server *server = pli_server_start(model, NULL);
 *     ...
 *     pli_server_drain(server, 30);
 *     pli_server_free(server); */
#ifndef PLIANT_LM_SERVE_H
#define PLIANT_LM_SERVE_H

#include "pliant_lm_generate.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct pli_server pli_server;

/* A LoRA adapter that a request chooses by giving this name as its model. */
typedef struct {
    const char *name, *folder;
} pli_served_adapter;

/* Strings and lists are copied. */
typedef struct {
    size_t size;
    const char *host;      /* an IP address or "localhost"; default 127.0.0.1 */
    pli_optional_int port; /* default 8000; PLI_SET(0) takes any free one */
    const char *api_key;   /* any address but loopback needs one */
    const char *name;      /* of the model, in requests; default "default" */

    /* More names by which clients may reach the server, as in the Host header but with no port. */
    const char *const *allowed_hosts;
    int allowed_host_count;

    const pli_served_adapter *adapters;
    int adapter_count;

    const pli_generator_options *generator; /* may be NULL */
    bool truncate; /* cut a text that is too long to embed or rerank, and do not refuse it */

    int max_requests;       /* that run or wait, after which one gets a 429; default 256 */
    int idle_seconds;       /* after which a silent connection is closed; default 30 */
    int64_t max_body_bytes; /* above which a request gets a 413; default 8 MiB */
} pli_server_options;

/* Refuses the options that pli_server_start would refuse for any model, and opens no socket. */
PLI_API pli_status pli_server_check(const pli_server_options *options);

/* Compiles, listens, and answers on threads of its own. Until the server is freed, which must be
 * before the model is, the model and any draft model refuse other calls, a trainer's too. */
PLI_API pli_server *pli_server_start(pli_model *model, const pli_server_options *options);

/* From now on new requests get a 503. Waits for at most this long, and returns whether those that
 * had begun are all answered. It may be called again. */
PLI_API bool pli_server_drain(pli_server *server, double seconds);

/* Closes every connection, and cancels what is unfinished. */
PLI_API void pli_server_free(pli_server *server);

typedef struct {
    size_t size;
    const char *url; /* such as "http://127.0.0.1:8000"; the server owns it */
    int port;
    int open_requests;                     /* that run, wait, or are being sent */
    int64_t finished_requests;             /* that reached the model, and were not cancelled */
    int64_t cancelled_requests;            /* by a client that hung up */
    int64_t prefill_tokens, decode_tokens; /* these six as in pli_throughput */
    double prefill_seconds, decode_seconds;
    int64_t draft_tokens, accepted_tokens;
} pli_server_info;

/* Any thread may call it. */
PLI_API pli_status pli_server_get_info(pli_server *server, pli_server_info *info);

#ifdef __cplusplus
}
#endif
#endif
