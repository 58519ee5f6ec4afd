/* The server's paths. None of them names a file on disk: the chat page is part of the library. */
#include "lm/serve/server.h"

static const unsigned char page_html[] = {
#include "page_html_bytes.inc"
};
static const unsigned char page_css[] = {
#include "page_css_bytes.inc"
};
static const unsigned char page_js[] = {
#include "page_js_bytes.inc"
};

static void make_health(pli_server *server, const char *name, text_buffer *out, api_error *error) {
    (void)name;
    if (engine_is_draining(server->engine))
        api_error_set(error, 503, NULL, NULL, "the server is shutting down");
    text_add(out, "{\"status\":\"ok\"}");
}

static void make_metrics(pli_server *server, const char *name, text_buffer *out, api_error *error) {
    (void)name, (void)error;
    engine_counts counts = engine_get_counts(server->engine);
    metrics_write(&counts, server->responses, out);
}

static void make_models(pli_server *server, const char *name, text_buffer *out, api_error *error) {
    const served_model *only = service_find(&server->service, span_of(name));
    if (*name && !only)
        api_error_set(error, 404, "model_not_found", "model", "there is no model \"%.200s\"", name);
    service_describe(&server->service, only, out);
}

#define FILE_OF(bytes) .file = {(const char *)(bytes), sizeof(bytes)}
#define JSON "application/json"

static const route routes[] = {
    {"/", false, "text/html; charset=utf-8", FILE_OF(page_html)},
    {"/chat.css", false, "text/css; charset=utf-8", FILE_OF(page_css)},
    {"/chat.js", false, "text/javascript; charset=utf-8", FILE_OF(page_js)},
    {"/health", false, JSON, .make = make_health},
    {"/metrics", true, "text/plain; version=0.0.4; charset=utf-8", .make = make_metrics},
    {"/v1/models", true, JSON, .make = make_models},
    {"/v1/models/*", true, JSON, .make = make_models},
    {"/v1/chat/completions", true, JSON, .endpoint = &chat_endpoint},
    {"/v1/completions", true, JSON, .endpoint = &completions_endpoint},
    {"/v1/embeddings", true, JSON, .endpoint = &embeddings_endpoint},
    {"/v1/rerank", true, JSON, .endpoint = &rerank_endpoint},
    {"/v2/rerank", true, JSON, .endpoint = &rerank_endpoint},
};

const route *route_find(const char *path, const char **name) {
    for (const route *each = routes; each < routes + COUNT_OF(routes); each++) {
        size_t length = strcspn(each->path, "*");
        if (strncmp(path, each->path, length) != 0 || (path[length] && !each->path[length]))
            continue;
        *name = path + length;
        return each;
    }
    return NULL;
}
