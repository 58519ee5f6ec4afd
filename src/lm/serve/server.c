/* Starting and stopping a server. */
#include "lm/serve/server.h"

#include "base/clock.h"
#include "base/options.h"

#include <arpa/inet.h>
#include <errno.h>
#include <inttypes.h>
#include <signal.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    DEFAULT_MAX_REQUESTS = 256,
    DEFAULT_IDLE_SECONDS = 30,
    DEFAULT_MAX_BODY_BYTES = 8 << 20,
    MOST_REQUESTS = 1 << 16,
    MOST_IDLE_SECONDS = 1 << 20,
    MOST_BODY_BYTES = 1 << 30,
    SPARE_CONNECTIONS = 256, /* beyond one for each request */
    SPARE_FILES = 128,
};

static pli_status check_limit(const char *name, int64_t value, int most) {
    if (value >= 0 && value <= most) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT, "%s must be from 1 to %d, not %" PRId64, name, most, value);
}

static pli_status read_limits(pli_server *server, const pli_server_options *options) {
    TRY(check_limit("max_requests", options->max_requests, MOST_REQUESTS));
    TRY(check_limit("idle_seconds", options->idle_seconds, MOST_IDLE_SECONDS));
    TRY(check_limit("max_body_bytes", options->max_body_bytes, MOST_BODY_BYTES));
    server->max_requests = options->max_requests ? options->max_requests : DEFAULT_MAX_REQUESTS;
    server->idle_seconds = options->idle_seconds ? options->idle_seconds : DEFAULT_IDLE_SECONDS;
    server->bodies.longest =
        options->max_body_bytes ? (size_t)options->max_body_bytes : DEFAULT_MAX_BODY_BYTES;
    server->connections.limit = server->max_requests + SPARE_CONNECTIONS;

    /* A request has an eventfd beside its socket. */
    int files = server->connections.limit + server->max_requests + SPARE_FILES;
    struct rlimit allowed;
    if (getrlimit(RLIMIT_NOFILE, &allowed) != 0 || allowed.rlim_cur >= (rlim_t)files) return PLI_OK;
    return FAIL(PLI_ERROR_ARGUMENT,
                "%d requests at once need %d open files, but the limit is %llu; raise it with "
                "`ulimit -n`, or lower --max-requests",
                server->max_requests, files, (unsigned long long)allowed.rlim_cur);
}

/* Returns a server that has only read its options, which it leaves in `asked`. */
static pli_server *new_server(const pli_server_options *options, pli_server_options *asked) {
    if (options_read(asked, sizeof *asked, options, "pli_server_options") != PLI_OK) return NULL;
    pli_server *server = mem_zeroed(1, sizeof *server);
    if (!server) return NULL;
    server->connections = (connection_list){.lock = PTHREAD_MUTEX_INITIALIZER};
    if (access_rules_read(&server->access, asked, &server->memory) == PLI_OK &&
        read_limits(server, asked) == PLI_OK && service_check_names(asked) == PLI_OK &&
        libmicrohttpd_open() == PLI_OK)
        return server;
    pli_server_free(server);
    return NULL;
}

pli_status pli_server_check(const pli_server_options *options) {
    pli_server *server = new_server(options, &(pli_server_options){0});
    if (!server) return pli_last_status();
    pli_server_free(server);
    return PLI_OK;
}

static void name_address(pli_server *server, const socket_address *address) {
    bool is_v6 = address->any.sa_family == AF_INET6;
    char host[INET6_ADDRSTRLEN] = "";
    inet_ntop(address->any.sa_family,
              is_v6 ? (const void *)&address->v6.sin6_addr : &address->v4.sin_addr, host,
              sizeof host);
    uint16_t port = ntohs(is_v6 ? address->v6.sin6_port : address->v4.sin_port);
    snprintf(server->url, sizeof server->url, is_v6 ? "http://[%s]:%u" : "http://%s:%u", host,
             port);
    server->port = port;
}

/* Returns the socket, or -1. */
static int open_listener(pli_server *server) {
    socket_address address = server->access.address;
    socklen_t length = address.any.sa_family == AF_INET6 ? sizeof address.v6 : sizeof address.v4;
    int listener = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    bool listens = listener >= 0 &&
                   setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)) == 0 &&
                   bind(listener, &address.any, length) == 0 && listen(listener, SOMAXCONN) == 0 &&
                   getsockname(listener, &address.any, &length) == 0;
    int error = errno;
    name_address(server, &address);
    if (listens) return listener;
    if (listener >= 0) close(listener);
    pli_fail(PLI_ERROR_IO, "cannot listen at %s: %s", server->url, strerror(error));
    return -1;
}

static pli_status start_threads(pli_server *server, pli_model *model) {
    server->plain_locale = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!server->plain_locale) return mem_fail(1);
    server->engine = engine_start(model, server->service.generator, server->max_requests);
    int listener = server->engine ? open_listener(server) : -1;
    return listener >= 0 ? http_start(server, listener) : pli_last_status();
}

pli_server *pli_server_start(pli_model *model, const pli_server_options *options) {
    pli_server_options asked;
    pli_server *server = new_server(options, &asked);
    if (!server) return NULL;
    pli_status status = service_open(&server->service, model, &asked);
    sigset_t all, before; /* The threads block all signals, which belong to the application. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (status == PLI_OK) status = start_threads(server, model);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (status == PLI_OK) return server;
    pli_server_free(server);
    return NULL;
}

bool pli_server_drain(pli_server *server, double seconds) {
    if (!server) return true;
    engine_drain(server->engine);
    for (double end = clock_seconds() + seconds; engine_get_counts(server->engine).open;) {
        if (!(clock_seconds() < end)) return false;
        nanosleep(&(struct timespec){.tv_nsec = 5000000}, NULL);
    }
    return true;
}

/* Connections end first, since each waits for the engine to let go of its job. */
void pli_server_free(pli_server *server) {
    if (!server) return;
    if (server->daemon) mhd.stop_daemon(server->daemon);
    engine_free(server->engine);
    service_free(&server->service);
    if (server->plain_locale) freelocale(server->plain_locale);
    arena_free(&server->memory);
    mem_free(server);
}

pli_status pli_server_get_info(pli_server *server, pli_server_info *info) {
    if (!server) return FAIL(PLI_ERROR_ARGUMENT, "pli_server_get_info: the server is NULL");
    engine_counts counts = engine_get_counts(server->engine);
    const pli_generator_info *batch = &counts.generator;
    pli_server_info ours = {.url = server->url,
                            .port = server->port,
                            .open_requests = counts.open,
                            .finished_requests = counts.finished,
                            .cancelled_requests = counts.cancelled,
                            .prefill_tokens = batch->prefill_tokens + counts.encoded_tokens,
                            .decode_tokens = batch->decode_tokens,
                            .prefill_seconds = batch->prefill_seconds + counts.encode_seconds,
                            .decode_seconds = batch->decode_seconds,
                            .draft_tokens = batch->draft_tokens,
                            .accepted_tokens = batch->accepted_tokens};
    return options_write(info, &ours, sizeof ours, "pli_server_info");
}
