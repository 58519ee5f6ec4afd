/* Where the server listens, and who may use it. */
#ifndef PLIANT_LM_SERVE_ACCESS_H
#define PLIANT_LM_SERVE_ACCESS_H

#include "base/arena.h"
#include "pliant_lm.h"

#include <netinet/in.h>
#include <nettle/sha2.h>

typedef union {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} socket_address;

typedef struct {
    socket_address address;
    bool has_key;
    uint8_t key_digest[SHA256_DIGEST_SIZE];
    VEC(const char *) hosts;
} access_rules;

pli_status access_rules_read(access_rules *rules, const pli_server_options *options, arena *memory);

/* Each takes the value of a header, or NULL for none. */

/* A page from a name that has been pointed at this machine sends that name as its Host. */
bool access_allows_host(const access_rules *rules, const char *host);

/* Browsers send an Origin with each POST, so no other site's page can make one. */
bool access_allows_origin(const char *origin, const char *host);

/* It takes the same time however much of the key is right. */
bool access_allows_key(const access_rules *rules, const char *authorization);

#endif
