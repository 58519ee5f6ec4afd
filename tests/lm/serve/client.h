/* A server on a free port of loopback, and just enough of an HTTP client to use it. The client does
 * not assert, so that any thread may use it: a failure gives a status of 0. */
#ifndef PLIANT_TESTS_LM_SERVE_CLIENT_H
#define PLIANT_TESTS_LM_SERVE_CLIENT_H

#include "base/memory.h"
#include "base/text.h"
#include "support/testing.h"
#include "support/tiny_model.h"

#include <jansson.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Only a test that has failed waits this long. */
enum { PATIENCE_SECONDS = 120 };

typedef struct {
    pli_model *model;
    pli_server *server;
    int port;
} test_server;

static inline pli_server_info server_info(const test_server *served) {
    pli_server_info info = {.size = sizeof info};
    assert_ok(pli_server_get_info(served->server, &info));
    return info;
}

static inline test_server serve_folder(const char *folder, pli_server_options options) {
    options.size = sizeof options;
    options.port = (pli_optional_int)PLI_SET(0);
    test_server served = {.model = tiny_model_open(folder)};
    served.server = pli_server_start(served.model, &options);
    assert_made(served.server);
    served.port = server_info(&served).port;
    return served;
}

#define SERVE(folder, ...) serve_folder(folder, (pli_server_options){.name = "tiny", __VA_ARGS__})

static inline void stop_serving(test_server *served) {
    pli_server_free(served->server);
    pli_model_free(served->model);
}

/* Which of loopback's addresses the clients have. */
static in_addr_t client_address = INADDR_LOOPBACK;

static inline int open_connection(int port) {
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(client_address)};
    struct sockaddr_in address = {.sin_family = AF_INET,
                                  .sin_port = htons((uint16_t)port),
                                  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int link = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct timeval patience = {.tv_sec = PATIENCE_SECONDS};
    setsockopt(link, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
    if (bind(link, (struct sockaddr *)&own, sizeof own) == 0 &&
        connect(link, (struct sockaddr *)&address, sizeof address) == 0)
        return link;
    close(link);
    return -1;
}

static inline void send_text(int link, const char *text) {
    send(link, text, strlen(text), MSG_NOSIGNAL);
}

/* `line` is such as "GET /health". Each header ends with \r\n, and a Host among them replaces the
 * usual one. The body has ' for ", and may be NULL. Returns the socket. */
static inline int send_request(int port, const char *line, const char *headers, const char *body) {
    text_buffer request = {0};
    text_printf(&request, "%s HTTP/1.1\r\nConnection: close\r\n%s%s", line, headers,
                strstr(headers, "Host:") ? "" : "Host: localhost\r\n");
    if (body) text_printf(&request, "Content-Length: %zu\r\n", strlen(body));
    text_add(&request, "\r\n");
    for (; body && *body; body++) text_append(&request, *body == '\'' ? "\"" : body, 1);
    int link = open_connection(port);
    send_text(link, request.bytes);
    text_free(&request);
    return link;
}

typedef struct {
    int status;
    text_buffer head, body;
    json_t *json; /* the body, or the list of a stream's events if it ended with [DONE] */
} response;

static inline json_t *parse_events(const char *text) {
    json_t *events = json_array();
    for (const char *end; strncmp(text, "data: {", 7) == 0 && (end = strstr(text, "\n\n"));
         text = end + 2)
        json_array_append_new(events, json_loadb(text + 6, (size_t)(end - text - 6), 0, NULL));
    if (strcmp(text, "data: [DONE]\n\n") == 0) return events;
    json_decref(events);
    return NULL;
}

/* Reads until the server closes the connection, and then closes it too. */
static inline response read_response(int link) {
    response got = {0};
    char bytes[4096];
    for (ssize_t count; (count = read(link, bytes, sizeof bytes)) > 0;)
        text_append(&got.head, bytes, (size_t)count);
    close(link);
    char *rest = strstr(text_string(&got.head), "\r\n\r\n");
    if (!rest) return got;
    got.status = (int)strtol(got.head.bytes + strlen("HTTP/1.1"), NULL, 10);
    rest[2] = '\0';
    rest += 4;
    if (!strstr(got.head.bytes, "chunked")) text_add(&got.body, rest);
    for (size_t length; strstr(got.head.bytes, "chunked") && (length = strtoul(rest, &rest, 16)) &&
                        strlen(rest) >= length + 4;
         rest += length + 4)
        text_append(&got.body, rest + 2, length);
    got.json = strstr(got.head.bytes, "text/event-stream")
                   ? parse_events(text_string(&got.body))
                   : json_loads(text_string(&got.body), 0, NULL);
    return got;
}

static inline void response_free(response *got) {
    text_free(&got->head);
    text_free(&got->body);
    json_decref(got->json);
}

/* The value at a path such as "choices.0.text", or NULL. */
static inline json_t *at(json_t *value, const char *path) {
    for (size_t length; *path; path += length + (path[length] == '.')) {
        length = strcspn(path, ".");
        char key[64] = "";
        memcpy(key, path, length);
        value = json_is_array(value) ? json_array_get(value, strtoul(key, NULL, 10))
                                     : json_object_get(value, key);
    }
    return value;
}

/* The string there, or "". */
static inline const char *text_at(json_t *value, const char *path) {
    const char *text = json_string_value(at(value, path));
    return text ? text : "";
}

/* The following are for the test's own thread. Each result lasts until the next request. */

static response latest;

static inline int status_of(int link) {
    response_free(&latest);
    latest = read_response(link);
    return latest.status;
}

static inline json_t *post(const test_server *served, const char *line, const char *body) {
    if (status_of(send_request(served->port, line, "", body)) != 200 || !latest.json)
        fail_msg("%d for %s: %s", latest.status, body, text_string(&latest.body));
    return latest.json;
}

#define COMPLETIONS "POST /v1/completions"
#define CHAT "POST /v1/chat/completions"
#define KEY "Authorization: Bearer secret\r\n"

/* With this model, an ENDLESS request outlasts the test. */
static inline const char *endless_folder(void) {
    return tiny_model_write((tiny_model){.config = "{\"max_position_embeddings\": 100000000}"});
}

#define ENDLESS(stream) \
    "{'prompt': 'a', 'max_tokens': 99999999, 'ignore_eos': true, 'stream': " stream "}"
#define SHORT "{'prompt': 'a', 'max_tokens': 2}"

#define AWAIT(condition)                               \
    for (int waited = 0; !(condition); waited++) {     \
        assert_true(waited < 1000 * PATIENCE_SECONDS); \
        poll(NULL, 0, 1);                              \
    }

#endif
