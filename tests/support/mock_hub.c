/* Just enough HTTP/1.1 for the hub client: one request a connection, one connection at a time. */
#include "support/mock_hub.h"

#include "base/memory.h"
#include "lm/hub/digest.h"
#include "support/testing.h"

#include <arpa/inet.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define RESOLVE "/" MOCK_REPO "/resolve/"
#define LISTING "/api/models/" MOCK_REPO "/revision/"
#define SMALL_FILES "/api/resolve-cache/"
#define CDN_FILES "/cdn/"

typedef struct {
    int socket;
    char head[8192], path[1024];
    bool wants_body;
    size_t offset;
    const mock_fault *fault;
} request;

static const char *after(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0 ? text + strlen(prefix) : NULL;
}

static bool is_large(const char *name) {
    const char *extension = strrchr(name, '.');
    return extension && (strcmp(extension, ".safetensors") == 0 || strcmp(extension, ".gguf") == 0);
}

static mock_file *find_file(mock_hub *hub, const char *name) {
    for (int i = 0; i < hub->file_count; i++)
        if (strcmp(hub->files[i].name, name) == 0) return &hub->files[i];
    return NULL;
}

static bool suffers(const request *asked, mock_fault_kind kind) {
    return asked->fault && asked->fault->kind == kind;
}

static void wait_for_hang_up(const request *asked) {
    poll(&(struct pollfd){.fd = asked->socket, .events = POLLRDHUP}, 1, 20000);
}

PLI_PRINTF(4, 5)
static void send_head(const request *asked, int status, size_t length, const char *format, ...) {
    text_buffer head = {0};
    text_printf(&head, "HTTP/1.1 %d Mock\r\nConnection: close\r\ncontent-length: %zu\r\n", status,
                length);
    va_list arguments;
    va_start(arguments, format);
    text_vprintf(&head, format, arguments);
    va_end(arguments);
    text_add(&head, "\r\n");
    send(asked->socket, head.bytes, head.length, MSG_NOSIGNAL);
    text_free(&head);
}

static void send_file(const mock_hub *hub, const request *asked, const mock_file *file,
                      const char *headers) {
    size_t start = hub->ignores_range ? 0 : asked->offset + suffers(asked, FAULT_WRONG_RANGE);
    size_t length = file->size - start + suffers(asked, FAULT_EXTRA);
    if (start > 0)
        send_head(asked, 206, length, "%sContent-Range: bytes %zu-%zu/%zu\r\n", headers, start,
                  file->size - 1, file->size);
    else
        send_head(asked, 200, length, "%s", headers);
    if (!asked->wants_body) return;
    char *body = calloc(length + 1, 1);
    memcpy(body, file->bytes + start, file->size - start);
    if (suffers(asked, FAULT_FLIP)) body[length / 2] ^= 1;
    bool stops_early = suffers(asked, FAULT_CUT) || suffers(asked, FAULT_STALL);
    if (stops_early && asked->fault->bytes < length) length = asked->fault->bytes;
    send(asked->socket, body, length, MSG_NOSIGNAL);
    free(body);
    if (suffers(asked, FAULT_STALL)) wait_for_hang_up(asked);
}

static void send_from_hub(const mock_hub *hub, const request *asked, const mock_file *file) {
    char headers[256];
    snprintf(headers, sizeof headers, "X-Repo-Commit: %s\r\nETag: W/\"%s\"\r\n", hub->commit,
             file->etag);
    send_file(hub, asked, file, headers);
}

static void send_not_found(const mock_hub *hub, const request *asked, int status,
                           const char *code) {
    if (hub->is_mirror)
        send_head(asked, 404, 0, "%s", "");
    else if (strcmp(code, "EntryNotFound") == 0)
        send_head(asked, status, 0, "X-Error-Code: %s\r\nX-Repo-Commit: %s\r\n", code, hub->commit);
    else
        send_head(asked, status, 0, "X-Error-Code: %s\r\n", code);
}

static void resolve(mock_hub *hub, const request *asked, const char *revision) {
    const char *name = after(revision, "main/");
    if (!name) name = after(revision, "refs%2Fpr%2F1/");
    if (!name && after(revision, hub->commit)) name = after(revision, hub->commit) + 1;
    const mock_file *file = name ? find_file(hub, name) : NULL;
    if (!file)
        send_not_found(hub, asked, 404, name ? "EntryNotFound" : "RevisionNotFound");
    else if (hub->is_mirror)
        send_from_hub(hub, asked, file);
    else if (is_large(name))
        send_head(asked, 302, 0,
                  "X-Repo-Commit: %s\r\nX-Linked-Etag: \"%s\"\r\nX-Linked-Size: %zu\r\nLocation: "
                  "%s" CDN_FILES "%s\r\n",
                  hub->commit, file->etag, file->size, hub->cdn, name);
    else
        send_head(asked, 307, 0, "X-Repo-Commit: %s\r\nLocation: " SMALL_FILES "%s\r\n",
                  hub->commit, name);
}

static void list(const mock_hub *hub, const request *asked, const char *revision) {
    text_buffer json = {0};
    text_printf(&json, "{\"sha\": \"%s\", \"siblings\": [", hub->commit);
    for (int i = 0; i < hub->file_count; i++)
        text_printf(&json, "%s{\"rfilename\": \"%s\"}", i ? ", " : "", hub->files[i].name);
    text_add(&json, "]}");
    if (strcmp(revision, "main") == 0 || strcmp(revision, hub->commit) == 0)
        send_file(hub, asked, &(mock_file){.bytes = json.bytes, .size = json.length}, "");
    else
        send_not_found(hub, asked, 404, "RevisionNotFound");
    text_free(&json);
}

static void answer(mock_hub *hub, const request *asked) {
    const char *rest;
    if (suffers(asked, FAULT_SILENCE))
        wait_for_hang_up(asked);
    else if (suffers(asked, FAULT_STATUS))
        send_head(asked, asked->fault->status, 0, "%s",
                  asked->fault->headers ? asked->fault->headers : "");
    else if ((rest = after(asked->path, RESOLVE)))
        resolve(hub, asked, rest);
    else if ((rest = after(asked->path, LISTING)))
        list(hub, asked, rest);
    else if ((rest = after(asked->path, SMALL_FILES)) && find_file(hub, rest))
        send_from_hub(hub, asked, find_file(hub, rest));
    else if ((rest = after(asked->path, CDN_FILES)) && find_file(hub, rest))
        send_file(hub, asked, find_file(hub, rest), "ETag: \"not-the-hash\"\r\n");
    else
        send_not_found(hub, asked, 401, "RepoNotFound");
}

static const char *header_value(const request *asked, const char *start) {
    const char *found = strcasestr(asked->head, start);
    return found ? found + strlen(start) : "";
}

static bool read_request(mock_hub *hub, request *asked) {
    for (size_t length = 0; !strstr(asked->head, "\r\n\r\n");) {
        ssize_t got = recv(asked->socket, asked->head + length, sizeof asked->head - 1 - length, 0);
        if (got <= 0) return false;
        length += (size_t)got;
    }
    if (sscanf(asked->head, "%*s %1023s", asked->path) != 1) return false;
    asked->wants_body = after(asked->head, "GET ") != NULL;
    asked->offset = strtoul(header_value(asked, "\nRange: bytes="), NULL, 10);
    const char *token = header_value(asked, "\nAuthorization: Bearer ");
    size_t line = hub->log.length;
    text_printf(&hub->log, "%s %s offset=%zu token=%.*s\n", asked->wants_body ? "GET" : "HEAD",
                asked->path, asked->offset, (int)strcspn(token, "\r"), token);
    for (mock_fault *fault = hub->faults; fault < hub->faults + COUNT_OF(hub->faults); fault++)
        if (!asked->fault && fault->times > 0 && strstr(hub->log.bytes + line, fault->on)) {
            fault->times--;
            asked->fault = fault;
        }
    return true;
}

static void *serve(void *context) {
    mock_hub *hub = context;
    for (;;) {
        struct pollfd ports[] = {{.fd = hub->listeners[0], .events = POLLIN},
                                 {.fd = hub->listeners[1], .events = POLLIN}};
        poll(ports, COUNT_OF(ports), -1);
        request asked = {.socket = accept(hub->listeners[ports[0].revents ? 0 : 1], NULL, NULL)};
        if (asked.socket < 0) return NULL;
        if (read_request(hub, &asked)) answer(hub, &asked);
        close(asked.socket);
    }
}

static int listen_on_loopback(char url[static 32]) {
    int listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    assert_int_equal(bind(listener, (struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(listen(listener, 16), 0);
    assert_int_equal(
        getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}), 0);
    snprintf(url, 32, "http://127.0.0.1:%d", ntohs(address.sin_port));
    return listener;
}

void mock_hub_start(mock_hub *hub) {
    static const char *const variables[] = {"HF_HUB_CACHE",
                                            "HUGGINGFACE_HUB_CACHE",
                                            "HF_TOKEN",
                                            "HUGGING_FACE_HUB_TOKEN",
                                            "HF_TOKEN_PATH",
                                            "HF_HUB_OFFLINE",
                                            "TRANSFORMERS_OFFLINE",
                                            "HF_HUB_ETAG_TIMEOUT",
                                            "HF_HUB_DOWNLOAD_TIMEOUT",
                                            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
                                            "XDG_CACHE_HOME"};
    for (int i = 0; i < COUNT_OF(variables); i++) unsetenv(variables[i]);
    setenv("no_proxy", "*", 1);
    hub->listeners[0] = listen_on_loopback(hub->endpoint);
    hub->listeners[1] = listen_on_loopback(hub->cdn);
    assert_int_equal(pthread_create(&hub->thread, NULL, serve, hub), 0);
}

void mock_hub_stop(mock_hub *hub) {
    if (hub->listeners[0] < 0) return;
    shutdown(hub->listeners[0], SHUT_RDWR); /* makes accept fail */
    pthread_join(hub->thread, NULL);
    close(hub->listeners[0]);
    close(hub->listeners[1]);
    hub->listeners[0] = -1;
    text_free(&hub->log);
}

mock_file *mock_hub_put(mock_hub *hub, const char *name, const void *bytes, size_t size) {
    assert_true(hub->file_count < MOCK_MOST_FILES);
    mock_file *file = find_file(hub, name);
    if (!file) file = &hub->files[hub->file_count++];
    *file = (mock_file){.name = name, .bytes = bytes, .size = size};
    digest hash = is_large(name) ? digest_sha256() : digest_git_blob((int64_t)size);
    digest_add(&hash, bytes, size);
    digest_finish(&hash, file->etag);
    return file;
}

int mock_hub_count(const mock_hub *hub, const char *text) {
    int count = 0;
    for (const char *at = text_string(&hub->log); (at = strstr(at, text)); at++) count++;
    return count;
}
