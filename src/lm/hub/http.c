/* libcurl, one hop at a time, so that each redirect is checked before anything is sent to it. */
#include "lm/hub/http.h"

#include "base/error.h"
#include "base/memory.h"
#include "lm/hub/libcurl.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <time.h>

enum { MOST_REDIRECTS = 10, MOST_RETRIES = 5 };
enum { FAIL_FAST_SECONDS = 3, LONGEST_BACKOFF_SECONDS = 8, LONGEST_WAIT_SECONDS = 300 };

typedef struct {
    const http_request *request;
    http_reply *reply;
    pli_status received;
} exchange;

static const http_reply no_reply = {
    .wait_seconds = -1, .length = -1, .linked_size = -1, .range_start = -1};

/* ---- Replies ---- */

/* Gives the trimmed value if the line is this header. */
static bool read_header(const char *line, size_t length, const char *name,
                        char value[static HEADER_BYTES]) {
    size_t start = strlen(name) + 1;
    if (length < start || strncasecmp(line, name, start - 1) != 0 || line[start - 1] != ':')
        return false;
    while (start < length && (unsigned char)line[start] <= ' ') start++;
    while (start < length && (unsigned char)line[length - 1] <= ' ') length--;
    snprintf(value, HEADER_BYTES, "%.*s", (int)(length - start), line + start);
    for (char *c = value; *c; c++) /* since it may be shown on a terminal */
        if ((unsigned char)*c < ' ' || (unsigned char)*c > '~') *c = '?';
    return true;
}

/* The count that follows `marker` in `text`, or -1. */
static int64_t count_after(const char *text, const char *marker) {
    const char *found = strstr(text, marker), *digits = found ? found + strlen(marker) : "";
    return *digits >= '0' && *digits <= '9' ? strtoll(digits, NULL, 10) : -1;
}

static void ask_to_wait(http_reply *reply, int64_t seconds) {
    if (seconds > reply->wait_seconds)
        reply->wait_seconds = seconds < INT_MAX ? (int)seconds : INT_MAX;
}

static size_t on_header(char *line, size_t one, size_t length, void *context) {
    http_reply *reply = ((exchange *)context)->reply;
    char value[HEADER_BYTES];
    if (length > 5 && memcmp(line, "HTTP/", 5) == 0) { /* a proxy's reply may have come first */
        snprintf(value, sizeof value, "%.*s", (int)length, line);
        *reply = no_reply;
        reply->status = (int)count_after(value, " ");
    }
    read_header(line, length, "X-Repo-Commit", reply->commit);
    read_header(line, length, "X-Error-Code", reply->error_code);
    read_header(line, length, "X-Error-Message", reply->error_message);
    read_header(line, length, "ETag", reply->etag);
    read_header(line, length, "X-Linked-Etag", reply->linked_etag);
    if (read_header(line, length, "Content-Length", value)) reply->length = count_after(value, "");
    if (read_header(line, length, "X-Linked-Size", value))
        reply->linked_size = count_after(value, "");
    if (read_header(line, length, "Content-Range", value))
        reply->range_start = count_after(value, "bytes ");
    if (read_header(line, length, "Retry-After", value)) ask_to_wait(reply, count_after(value, ""));
    if (read_header(line, length, "RateLimit", value) && reply->status == 429)
        ask_to_wait(reply, count_after(value, "t="));
    return one * length;
}

static size_t on_body(char *bytes, size_t one, size_t length, void *context) {
    exchange *hop = context;
    const http_request *request = hop->request;
    if (request->receive && (hop->reply->status == 200 || hop->reply->status == 206))
        hop->received = request->receive(request->context, hop->reply, bytes, length);
    return hop->received == PLI_OK ? one * length : 0;
}

static int retries_for_status(int status) {
    bool passing =
        status == 408 || status == 429 || status == 500 || (status >= 502 && status <= 504);
    return passing ? MOST_RETRIES : 0;
}

static int retries_for_error(const http_client *client, CURLcode code) {
    switch (code) {
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT: /* a machine with no network should hear so soon */
        return client->has_answered ? MOST_RETRIES : 1;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_URL_MALFORMAT:
    case CURLE_OUT_OF_MEMORY: return 0;
    default: return MOST_RETRIES;
    }
}

/* ---- Requests ---- */

/* "scheme://host:port". Messages show only this, since the rest of a URL may hold secrets. */
static bool find_origin(const char *url, char origin[static ORIGIN_BYTES]) {
    CURLU *parsed = libcurl.url();
    char *scheme = NULL, *host = NULL, *port = NULL;
    bool found = parsed && libcurl.url_set(parsed, CURLUPART_URL, url, 0) == CURLUE_OK &&
                 libcurl.url_get(parsed, CURLUPART_SCHEME, &scheme, 0) == CURLUE_OK &&
                 libcurl.url_get(parsed, CURLUPART_HOST, &host, 0) == CURLUE_OK &&
                 libcurl.url_get(parsed, CURLUPART_PORT, &port, CURLU_DEFAULT_PORT) == CURLUE_OK &&
                 (strcmp(scheme, "https") == 0 || strcmp(scheme, "http") == 0) &&
                 snprintf(origin, ORIGIN_BYTES, "%s://%s:%s", scheme, host, port) < ORIGIN_BYTES;
    libcurl.free(scheme);
    libcurl.free(host);
    libcurl.free(port);
    libcurl.url_cleanup(parsed);
    return found;
}

static bool is_secure(const char *origin) { return strncmp(origin, "https:", 6) == 0; }

static bool is_the_hub(const http_client *client, const char *origin) {
    return strcasecmp(origin, client->origin) == 0;
}

static pli_status open_client(http_client *client) {
    if (client->curl) return PLI_OK;
    TRY(libcurl_open());
    if (!find_origin(client->settings->endpoint, client->origin))
        return FAIL(PLI_ERROR_ARGUMENT, "HF_ENDPOINT is not an http:// or https:// address");
    client->curl = libcurl.easy_init();
    return client->curl ? PLI_OK : FAIL(PLI_ERROR_IO, "libcurl could not start");
}

static void set_time_limits(CURL *curl, const hub_settings *settings, const http_request *request) {
    bool download = request->purpose == HTTP_DOWNLOAD;
    double seconds = download ? settings->stall_timeout : settings->lookup_timeout;
    if (request->fail_fast && seconds > FAIL_FAST_SECONDS) seconds = FAIL_FAST_SECONDS;
    long milliseconds = (long)(seconds * 1000) + 1;
    libcurl.easy_setopt(curl, download ? CURLOPT_CONNECTTIMEOUT_MS : CURLOPT_TIMEOUT_MS,
                        milliseconds);
    if (download) {
        libcurl.easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
        libcurl.easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, seconds < 1 ? 1L : (long)seconds);
    }
#if CURL_AT_LEAST_VERSION(7, 87, 0)
    libcurl.easy_setopt(curl, CURLOPT_QUICK_EXIT, 1L); /* or a time-out waits for the name lookup */
#endif
}

static void configure(const http_client *client, exchange *hop, bool with_token) {
    CURL *curl = client->curl;
    const hub_settings *settings = client->settings;
    libcurl.easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    libcurl.easy_setopt(curl, CURLOPT_USERAGENT, "pliant/" PLI_VERSION);
    libcurl.easy_setopt(curl, CURLOPT_NOBODY, (long)(hop->request->purpose != HTTP_DOWNLOAD));
    libcurl.easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, "identity");
    libcurl.easy_setopt(curl, CURLOPT_BUFFERSIZE, 256L << 10);
    libcurl.easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    libcurl.easy_setopt(curl, CURLOPT_HEADERDATA, hop);
    libcurl.easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    libcurl.easy_setopt(curl, CURLOPT_WRITEDATA, hop);
    if (settings->certificate_file)
        libcurl.easy_setopt(curl, CURLOPT_CAINFO, settings->certificate_file);
    if (settings->certificate_folder)
        libcurl.easy_setopt(curl, CURLOPT_CAPATH, settings->certificate_folder);
    if (with_token && settings->token[0]) {
        libcurl.easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        libcurl.easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, settings->token);
    }
    if (hop->request->offset > 0) {
        char range[32];
        snprintf(range, sizeof range, "%" PRId64 "-", hop->request->offset);
        libcurl.easy_setopt(curl, CURLOPT_RANGE, range);
    }
    set_time_limits(curl, settings, hop->request);
}

static pli_status send_hop(http_client *client, const http_request *request, const char *url,
                           const char *origin, http_reply *reply) {
    exchange hop = {.request = request, .reply = reply};
    char detail[CURL_ERROR_SIZE] = "";
    *reply = no_reply;
    libcurl.easy_reset(client->curl);
    configure(client, &hop, is_the_hub(client, origin));
    libcurl.easy_setopt(client->curl, CURLOPT_URL, url);
    libcurl.easy_setopt(client->curl, CURLOPT_ERRORBUFFER, detail);
    CURLcode code = libcurl.easy_perform(client->curl);
    libcurl.easy_setopt(client->curl, CURLOPT_ERRORBUFFER, NULL);
    TRY(hop.received);
    if (code != CURLE_OK) {
        reply->retries = request->fail_fast ? 0 : retries_for_error(client, code);
        return FAIL(PLI_ERROR_IO, "%s %s: %s",
                    reply->status ? "lost the connection to" : "cannot reach", origin,
                    detail[0] ? detail : libcurl.easy_strerror(code));
    }
    client->has_answered = true;
    if (reply->status < 400) return PLI_OK;
    reply->retries = request->fail_fast ? 0 : retries_for_status(reply->status);
    return FAIL(PLI_ERROR_IO, "%s answered with HTTP status %d", origin, reply->status);
}

/* Moves `url` and `origin` on to where the reply points, unless the request has its answer. */
static pli_status follow(const http_client *client, http_purpose purpose, const http_reply *reply,
                         char **url, char origin[static ORIGIN_BYTES], bool *answered) {
    bool from_hub = reply->commit[0] != '\0';
    *answered = reply->status < 300 || (purpose == HTTP_ASK_COMMIT && from_hub);
    if (*answered) return PLI_OK;
    char *target = NULL, next[ORIGIN_BYTES];
    libcurl.easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &target);
    if (!target || !find_origin(target, next))
        return FAIL(PLI_ERROR_IO, "%s redirected to something that is not a web address", origin);
    *answered = purpose == HTTP_ASK_METADATA && from_hub && strcasecmp(next, origin) != 0;
    if (*answered) return PLI_OK;
    if (is_secure(origin) && !is_secure(next))
        return FAIL(PLI_ERROR_IO, "%s redirected to %s, which is not secure", origin, next);
    memcpy(origin, next, sizeof next);
    mem_free(*url);
    *url = mem_copy_string(target);
    return *url ? PLI_OK : PLI_ERROR_MEMORY;
}

pli_status http_send(http_client *client, const http_request *request, http_reply *reply) {
    *reply = no_reply;
    TRY(open_client(client));
    char origin[ORIGIN_BYTES], *redirected = NULL;
    memcpy(origin, client->origin, sizeof origin);
    pli_status status = PLI_OK;
    bool answered = false;
    for (int hops = 0; status == PLI_OK && !answered; hops++) {
        status =
            hops > MOST_REDIRECTS
                ? FAIL(PLI_ERROR_IO, "%s redirected more than %d times", origin, MOST_REDIRECTS)
                : send_hop(client, request, redirected ? redirected : request->url, origin, reply);
        if (status == PLI_OK)
            status = follow(client, request->purpose, reply, &redirected, origin, &answered);
    }
    mem_free(redirected);
    return status;
}

bool http_wait_to_retry(const http_reply *reply, int *failures) {
    if (*failures >= reply->retries || reply->wait_seconds > LONGEST_WAIT_SECONDS) return false;
    int backoff = 1 << (*failures)++;
    int seconds = reply->wait_seconds >= 0            ? reply->wait_seconds
                  : backoff < LONGEST_BACKOFF_SECONDS ? backoff
                                                      : LONGEST_BACKOFF_SECONDS;
    pli_report(PLI_LOG_WARNING, "%s; trying again in %d s", pli_last_error(), seconds);
    struct timespec left = {.tv_sec = seconds};
    while (nanosleep(&left, &left) != 0 && errno == EINTR) continue;
    return true;
}

void http_close(http_client *client) {
    if (client->curl) libcurl.easy_cleanup(client->curl);
    client->curl = NULL;
}
