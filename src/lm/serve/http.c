/* One HTTP request, from its headers to the end of its response. Each connection has a thread,
 * which parses, tokenizes and writes JSON, so that a slow client delays only itself. */
#include "base/clock.h"
#include "lm/common/json_text.h"
#include "lm/serve/server.h"

#include <netdb.h>
#include <poll.h>
#include <strings.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    HEADER_BYTES = 64 << 10, /* for a connection's headers and buffers */
    STACK_BYTES = 8 << 20,   /* for JSON and templates that nest deeply */
    /* Connections that have been shut down count for the library until their threads have ended. */
    CLOSING_CONNECTIONS = 64,
    LINGER_SECONDS = 5,
};

/* The page may run and fetch only what this server sends, and cannot turn text into markup. */
#define CONTENT_SECURITY_POLICY                                                               \
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "           \
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for " \
    "'script'"

typedef struct {
    pli_server *server;
    struct MHD_Connection *http;
    int socket;
    const route *route;
    text_buffer body;
    body_account account;
    double refused_at; /* when the body passed a limit, or 0 */
    bool has_unread_body;
    api_call call;
    text_buffer reply; /* or the events that have yet to be sent */
    size_t sent;
    bool has_ended; /* `reply` has the last event */
} exchange;

static const char *header(const exchange *self, const char *name) {
    return mhd.lookup_connection_value(self->http, MHD_HEADER_KIND, name);
}

static void set_answering(const exchange *self, bool answering) {
    connection *own =
        mhd.get_connection_info(self->http, MHD_CONNECTION_INFO_SOCKET_CONTEXT)->socket_context;
    connections_set_answering(&self->server->connections, own, answering);
}

/* ---- Responses ---- */

static enum MHD_Result respond(exchange *self, int status, const char *type,
                               struct MHD_Response *response) {
    if (!response) return MHD_NO;
    const char *const headers[][2] = {
        {"Content-Type", type},
        {"Content-Security-Policy", CONTENT_SECURITY_POLICY},
        {"X-Content-Type-Options", "nosniff"},
        {"Cache-Control", "no-store"},
        {"X-Accel-Buffering", self->call.job.streams ? "no" : NULL}, /* for nginx */
        {"WWW-Authenticate", status == 401 ? "Bearer" : NULL},
        {"Allow", status != 405           ? NULL
                  : self->route->endpoint ? "POST"
                                          : "GET, HEAD"},
        {"Retry-After", status == 429 ? "1" : NULL},
    };
    enum MHD_Result result = MHD_YES;
    for (int i = 0; i < COUNT_OF(headers) && result == MHD_YES; i++)
        if (headers[i][1]) result = mhd.add_response_header(response, headers[i][0], headers[i][1]);
    self->server->responses[status]++;
    if (result == MHD_YES) result = mhd.queue_response(self->http, (unsigned)status, response);
    mhd.destroy_response(response);
    return result;
}

/* Sends the error if there is one, and else the reply. */
static enum MHD_Result send_whole(exchange *self) {
    const api_error *error = &self->call.error;
    api_check(&self->call, NULL, buffer_status(&self->reply));
    if (error->http_status) {
        api_call_free(&self->call); /* so that its place is free before the client can ask again */
        text_free(&self->reply);
        api_error_write(error, &self->reply);
    }
    if (self->reply.failed) return MHD_NO;
    return respond(self, error->http_status ? error->http_status : 200,
                   error->http_status ? "application/json" : self->route->type,
                   mhd.create_response_from_buffer(self->reply.length, self->reply.bytes,
                                                   MHD_RESPMEM_PERSISTENT));
}

/* False if the client hangs up. A connection that waits for the model is not idle. */
static bool await_job(exchange *self) {
    mhd.set_connection_option(self->http, MHD_CONNECTION_OPTION_TIMEOUT, 0U);
    bool is_there = job_wait(&self->call.job, self->socket);
    mhd.set_connection_option(self->http, MHD_CONNECTION_OPTION_TIMEOUT,
                              (unsigned)self->server->idle_seconds);
    return is_there;
}

/* False if the stream must be broken off. */
static bool await_events(exchange *self) {
    api_call *call = &self->call;
    text_truncate(&self->reply, self->sent = 0);
    for (;;) {
        self->has_ended = job_get_state(&call->job) == JOB_DONE;
        call->endpoint->write(call, self->has_ended, &self->reply);
        if (api_call_failed(call)) {
            text_add(&self->reply, "data: ");
            api_error_write(&call->error, &self->reply);
            text_add(&self->reply, "\n\n");
        }
        if (self->reply.failed || self->reply.length) return !self->reply.failed;
        if (!await_job(self)) return false;
    }
}

static ssize_t read_events(void *context, uint64_t position, char *out, size_t room) {
    (void)position;
    exchange *self = context;
    if (self->sent == self->reply.length) {
        if (self->has_ended) return MHD_CONTENT_READER_END_OF_STREAM;
        if (!await_events(self)) return MHD_CONTENT_READER_END_WITH_ERROR;
    }
    size_t left = self->reply.length - self->sent, length = left < room ? left : room;
    memcpy(out, self->reply.bytes + self->sent, length);
    self->sent += length;
    return (ssize_t)length;
}

static enum MHD_Result add_forwarded(void *client, enum MHD_ValueKind kind, const char *name,
                                     const char *value) {
    static const char *const names[] = {"Forwarded", "X-Forwarded-For", "X-Real-IP"};
    (void)kind;
    for (int i = 0; value && i < COUNT_OF(names); i++)
        if (strcasecmp(name, names[i]) == 0) json_text_quote(client, value, strlen(value));
    return MHD_YES;
}

/* Its address, and those that proxies give. A forged header only sets it further apart. */
static void describe_client(const exchange *self, text_buffer *client) {
    const struct sockaddr *peer =
        mhd.get_connection_info(self->http, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
    char address[NI_MAXHOST] = "";
    getnameinfo(peer, sizeof(socket_address), address, sizeof address, NULL, 0, NI_NUMERICHOST);
    json_text_quote(client, address, strlen(address));
    mhd.get_connection_values(self->http, MHD_HEADER_KIND, add_forwarded, client);
}

/* A stream begins only once the model has accepted the job, so that a refusal has its status. */
static enum MHD_Result run_job(exchange *self) {
    api_call *call = &self->call;
    describe_client(self, &call->client);
    admission verdict = engine_admit(self->server->engine, &call->job);
    if (verdict == ENGINE_DRAINING)
        api_error_set(&call->error, 503, NULL, NULL, "the server is shutting down");
    else if (verdict == ENGINE_FULL)
        api_error_set(&call->error, 429, "rate_limit_exceeded", NULL,
                      "%d requests run or wait already, which is the limit (--max-requests)",
                      self->server->max_requests);
    else if (api_check(call, NULL, buffer_status(&call->client)))
        api_call_read(call, buffer_span(&self->body));
    text_free(&self->body);
    if (api_call_failed(call) || !api_check(call, NULL, job_submit(&call->job)))
        return send_whole(self);

    job_state state;
    while ((state = job_get_state(&call->job)) < (call->job.streams ? JOB_RUNNING : JOB_DONE))
        if (!await_job(self)) return MHD_NO;
    if (call->job.streams && (state == JOB_RUNNING || call->job.failure.status == PLI_OK))
        return respond(
            self, 200, "text/event-stream",
            mhd.create_response_from_callback(MHD_SIZE_UNKNOWN, 4096, read_events, self, NULL));
    call->endpoint->write(call, true, &self->reply);
    return send_whole(self);
}

static enum MHD_Result answer(exchange *self, const char *path) {
    const char *name;
    set_answering(self, true);
    if (api_call_failed(&self->call) || !route_find(path, &name)) return send_whole(self);
    if (self->route->endpoint) return run_job(self);
    if (self->route->make)
        self->route->make(self->server, name, &self->reply, &self->call.error);
    else
        span_append(&self->reply, self->route->file);
    return send_whole(self);
}

/* ---- Requests ---- */

/* Returns whether the body is accepted so far. */
static bool judge_body(exchange *self, body_verdict verdict) {
    const body_budget *budget = &self->server->bodies;
    api_error *error = &self->call.error;
    if (verdict == BODY_TOO_LONG)
        api_error_set(error, 413, NULL, NULL,
                      "the body has more than %zu bytes, which is the limit (--max-body)",
                      budget->longest);
    if (verdict == BODY_TOO_COSTLY)
        api_error_set(error, 413, NULL, NULL,
                      "the body has so many values that it would take more memory than %d times "
                      "--max-body, which is the limit",
                      BODY_BUDGET_FACTOR);
    if (verdict == BODY_MUST_WAIT)
        api_error_set(error, 429, "rate_limit_exceeded", NULL,
                      "the bodies of the open requests would take more memory than %d times "
                      "--max-body, which is the limit",
                      BODY_BUDGET_FACTOR);
    return verdict == BODY_FITS;
}

static void check_headers(exchange *self, const char *path, const char *method) {
    const access_rules *access = &self->server->access;
    api_error *error = &self->call.error;
    const char *host = header(self, "Host"), *name;
    if (!access_allows_host(access, host))
        api_error_set(error, 403, NULL, NULL,
                      "the Host \"%.200s\" is not this server's; --allow-host adds a name", host);
    if (!access_allows_origin(header(self, "Origin"), host))
        api_error_set(error, 403, NULL, NULL, "the Origin is another site than this server");
    const route *found = self->route = route_find(path, &name);
    if ((!found || found->needs_key) && !access_allows_key(access, header(self, "Authorization")))
        api_error_set(error, 401, "invalid_api_key", NULL,
                      "the API key is missing or wrong; send \"Authorization: Bearer KEY\"");
    if (!found)
        api_error_set(error, 404, NULL, NULL, "there is nothing at %.200s", path);
    else if (found->endpoint ? strcmp(method, "POST") != 0
                             : strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        api_error_set(error, 405, NULL, NULL, "%s does not take %.20s", found->path, method);
    else
        self->call.endpoint = found->endpoint;
}

/* A request that its headers rule out is refused before its body is read. */
static enum MHD_Result begin(exchange *self, const char *path, const char *method) {
    check_headers(self, path, method);
    const char *stated = header(self, "Content-Length");
    unsigned long long length = stated ? strtoull(stated, NULL, 10) : 0;
    judge_body(self, body_budget_foresee(&self->server->bodies, length));
    self->has_unread_body =
        api_call_failed(&self->call) && (length || header(self, "Transfer-Encoding"));
    return self->has_unread_body ? send_whole(self) : MHD_YES;
}

/* The library can respond to a body in chunks only at its end, so the excess is read for a while.
 */
static enum MHD_Result take_body(exchange *self, const char *bytes, size_t length) {
    if (self->refused_at)
        return clock_seconds() - self->refused_at < LINGER_SECONDS ? MHD_YES : MHD_NO;
    body_budget *budget = &self->server->bodies;
    if (judge_body(self, body_budget_charge(budget, &self->account, (span){bytes, length}))) {
        text_append(&self->body, bytes, length);
        if (api_check(&self->call, NULL, buffer_status(&self->body))) return MHD_YES;
    }
    text_free(&self->body);
    body_budget_refund(budget, &self->account);
    self->refused_at = clock_seconds();
    return MHD_YES;
}

static int socket_of(struct MHD_Connection *http) {
    return mhd.get_connection_info(http, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd;
}

/* It is called with the headers, with each piece of the body, and once more at the end. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *http, const char *path,
                                  const char *method, const char *version, const char *bytes,
                                  size_t *length, void **state) {
    (void)version;
    pli_server *server = context;
    exchange *self = *state;
    if (self && !*length) return answer(self, path);
    if (self) {
        enum MHD_Result result = take_body(self, bytes, *length);
        *length = 0;
        return result;
    }
    uselocale(server->plain_locale);
    self = *state = mem_alloc(sizeof *self);
    if (!self) return MHD_NO;
    *self = (exchange){.server = server,
                       .http = http,
                       .socket = socket_of(http),
                       .call.service = &server->service};
    return begin(self, path, method);
}

/* Closing a socket with unread bytes resets it, and the client would never see the response. */
static void discard_input(int socket) {
    char discarded[16384];
    struct pollfd input = {.fd = socket, .events = POLLIN};
    shutdown(socket, SHUT_WR);
    for (double end = clock_seconds() + LINGER_SECONDS, left; (left = end - clock_seconds()) > 0;)
        if (poll(&input, 1, (int)(1000 * left)) <= 0 ||
            read(socket, discarded, sizeof discarded) <= 0)
            return;
}

static void on_request_end(void *context, struct MHD_Connection *http, void **state,
                           enum MHD_RequestTerminationCode outcome) {
    (void)context, (void)http;
    exchange *self = *state;
    if (!self) return;
    *state = NULL;
    api_call_free(&self->call);
    text_free(&self->body);
    body_budget_refund(&self->server->bodies, &self->account);
    text_free(&self->reply);
    set_answering(self, false);
    if (self->has_unread_body && outcome == MHD_REQUEST_TERMINATED_COMPLETED_OK)
        discard_input(self->socket);
    mem_free(self);
}

static void on_connection(void *context, struct MHD_Connection *http, void **state,
                          enum MHD_ConnectionNotificationCode event) {
    pli_server *server = context;
    if (event == MHD_CONNECTION_NOTIFY_STARTED)
        *state = connections_add(&server->connections, socket_of(http));
    else
        connections_remove(&server->connections, *state);
}

pli_status http_start(pli_server *server, int listener) {
    unsigned flags = MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_THREAD_PER_CONNECTION |
                     MHD_USE_POLL | MHD_USE_ITC;
    // clang-format off
    server->daemon = mhd.start_daemon(flags, 0, NULL, NULL, on_request, server,
        MHD_OPTION_LISTEN_SOCKET, listener,
        MHD_OPTION_NOTIFY_COMPLETED, on_request_end, server,
        MHD_OPTION_NOTIFY_CONNECTION, on_connection, server,
        MHD_OPTION_CONNECTION_LIMIT, (unsigned)(server->connections.limit + CLOSING_CONNECTIONS),
        MHD_OPTION_CONNECTION_TIMEOUT, (unsigned)server->idle_seconds,
        MHD_OPTION_CONNECTION_MEMORY_LIMIT, (size_t)HEADER_BYTES,
        MHD_OPTION_THREAD_STACK_SIZE, (size_t)STACK_BYTES,
        MHD_OPTION_END);
    // clang-format on
    return server->daemon ? PLI_OK : FAIL(PLI_ERROR_IO, "libmicrohttpd could not start");
}
