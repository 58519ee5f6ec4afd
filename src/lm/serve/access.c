/* Addresses, and the Host, Origin and Authorization headers. No name is ever looked up. */
#include "lm/serve/access.h"

#include "base/error.h"

#include <arpa/inet.h>
#include <inttypes.h>
#include <nettle/memops.h>
#include <string.h>
#include <strings.h>

enum { DEFAULT_PORT = 8000, LONGEST_NAME = 255 };

static bool read_address(const char *text, uint16_t port, socket_address *address) {
    if (strcasecmp(text, "localhost") == 0) text = "127.0.0.1";
    *address = (socket_address){.v4 = {.sin_family = AF_INET, .sin_port = htons(port)}};
    if (inet_pton(AF_INET, text, &address->v4.sin_addr) == 1) return true;
    *address = (socket_address){.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}};
    return inet_pton(AF_INET6, text, &address->v6.sin6_addr) == 1;
}

static bool is_loopback(const socket_address *address) {
    return address->any.sa_family == AF_INET
               ? ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET
               : IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

static void digest_of(const char *text, uint8_t digest[static SHA256_DIGEST_SIZE]) {
    struct sha256_ctx hash;
    sha256_init(&hash);
    sha256_update(&hash, strlen(text), (const uint8_t *)text);
    sha256_digest(&hash, SHA256_DIGEST_SIZE, digest);
}

static pli_status read_key(access_rules *rules, const char *key) {
    if (!*key) return FAIL(PLI_ERROR_ARGUMENT, "the API key is empty");
    for (const char *each = key; *each; each++)
        if (*each <= ' ' || *each > '~')
            return FAIL(PLI_ERROR_ARGUMENT, "the API key must be printable ASCII with no spaces");
    rules->has_key = true;
    digest_of(key, rules->key_digest);
    return PLI_OK;
}

static pli_status read_hosts(access_rules *rules, const pli_server_options *options,
                             arena *memory) {
    if (options->allowed_host_count < 0 || (options->allowed_host_count && !options->allowed_hosts))
        return FAIL(PLI_ERROR_ARGUMENT, "allowed_hosts does not hold allowed_host_count (%d) names",
                    options->allowed_host_count);
    for (int i = 0; i < options->allowed_host_count; i++) {
        const char *name = options->allowed_hosts[i] ? options->allowed_hosts[i] : "";
        if (!*name || (strpbrk(name, ":/*[") && !read_address(name, 0, &(socket_address){0})))
            return FAIL(PLI_ERROR_ARGUMENT,
                        "an allowed host is one name, with no scheme or port, and not \"%s\"",
                        name);
        name = arena_string(memory, name);
        if (!name || !VEC_PUSH(memory, &rules->hosts, name)) return PLI_ERROR_MEMORY;
    }
    return PLI_OK;
}

pli_status access_rules_read(access_rules *rules, const pli_server_options *options,
                             arena *memory) {
    *rules = (access_rules){0};
    const char *host = options->host ? options->host : "localhost";
    int64_t port = options->port.set ? options->port.value : DEFAULT_PORT;
    if (port < 0 || port > UINT16_MAX)
        return FAIL(PLI_ERROR_ARGUMENT, "the port must be from 0 to 65535, not %" PRId64, port);
    if (!read_address(host, (uint16_t)port, &rules->address))
        return FAIL(PLI_ERROR_ARGUMENT, "the host must be an IP address or localhost, not \"%s\"",
                    host);
    if (options->api_key) TRY(read_key(rules, options->api_key));
    if (!rules->has_key && !is_loopback(&rules->address))
        return FAIL(PLI_ERROR_ARGUMENT,
                    "other machines could reach %s, so it needs an API key (--api-key)", host);
    return read_hosts(rules, options, memory);
}

/* Drops the port, and the brackets of an IPv6 address. */
static bool read_host_name(const char *host, char name[static LONGEST_NAME + 1]) {
    bool is_bracketed = *host == '[';
    host += is_bracketed;
    size_t length = strcspn(host, is_bracketed ? "]" : ":");
    if (length > LONGEST_NAME || (is_bracketed && !host[length])) return false;
    memcpy(name, host, length);
    name[length] = '\0';
    const char *port = host + length + is_bracketed;
    return !*port || (*port == ':' && !port[1 + strspn(port + 1, "0123456789")]);
}

/* The port is left free, since a tunnel or a container may map it to another. */
bool access_allows_host(const access_rules *rules, const char *host) {
    char name[LONGEST_NAME + 1];
    if (!host) return true;
    if (!read_host_name(host, name)) return false;
    for (int i = 0; i < rules->hosts.count; i++)
        if (strcasecmp(name, rules->hosts.items[i]) == 0) return true;
    socket_address named;
    return read_address(name, 0, &named) && (is_loopback(&named) || !is_loopback(&rules->address));
}

static const char *after(const char *prefix, const char *text) {
    return text && strncasecmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

bool access_allows_origin(const char *origin, const char *host) {
    const char *plain = after("http://", origin),
               *place = plain ? plain : after("https://", origin);
    return !origin || (place && host && strcasecmp(place, host) == 0);
}

bool access_allows_key(const access_rules *rules, const char *authorization) {
    const char *key = after("Bearer ", authorization);
    if (!rules->has_key || !key) return !rules->has_key;
    uint8_t digest[SHA256_DIGEST_SIZE];
    digest_of(key + strspn(key, " "), digest);
    return memeql_sec(digest, rules->key_digest, sizeof digest);
}
