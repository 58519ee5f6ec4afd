/* The server's requests: a body is accepted or gets a 4xx, and every reply is JSON. The same bytes
 * are also tried as the headers that guard the server. */
#include "fuzz/fuzzing.h"
#include "lm/common/json_text.h"
#include "lm/serve/access.h"
#include "lm/serve/api_call.h"
#include "lm/serve/body_budget.h"
#include "support/testing.h"
#include "support/tiny_encoder.h"
#include "support/tiny_model.h"

#define TEMPLATE                                                                         \
    "{{ tools | tojson }}{% for m in messages %}{{ m.role }}{{ m.content }}{% for c in " \
    "m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}<eos>{% endfor %}"

typedef struct {
    service service;
    engine *engine;
} backend;

static void open_backend(backend *self, const char *folder) {
    pli_model *model = tiny_model_interpret(folder);
    pli_generator_options limits = {.size = sizeof limits, .context = 64};
    REQUIRE(service_open(&self->service, model, &(pli_server_options){.generator = &limits}) ==
            PLI_OK);
    self->engine = engine_start(model, self->service.generator, 1);
    REQUIRE(self->engine);
}

static void require_json(span text) {
    json_t *value = json_text_parse(text.bytes, text.length, JSON_ALLOW_NUL, &(json_error_t){0});
    REQUIRE(json_is_object(value));
    json_decref(value);
}

/* Each choice is cut to a few tokens, which is enough to reach the code that writes it. */
static void run(api_call *call, text_buffer *reply) {
    if (call->job.request.max_tokens.value > 2) call->job.request.max_tokens.value = 2;
    REQUIRE(job_submit(&call->job) == PLI_OK);
    while (job_get_state(&call->job) != JOB_DONE) job_wait(&call->job, -1);
    call->endpoint->write(call, true, reply);
    if (!call->job.streams && !api_call_failed(call)) require_json(buffer_span(reply));
    for (const char *event = text_string(reply); strncmp(event, "data: {", 7) == 0;) {
        const char *end = strstr(event, "\n\n");
        REQUIRE(end);
        require_json((span){event + 6, (size_t)(end - event - 6)});
        event = end + 2;
    }
}

static void try_body(backend *self, const api_endpoint *endpoint, span body) {
    api_call call = {.service = &self->service, .endpoint = endpoint};
    text_buffer reply = {0};
    REQUIRE(engine_admit(self->engine, &call.job) == ADMITTED);
    api_call_read(&call, body);
    if (!api_call_failed(&call) && call.job.input_count * (call.job.samples + 1) <= 8)
        run(&call, &reply);
    if (api_call_failed(&call)) {
        REQUIRE(call.error.http_status < 500 && *call.error.message);
        text_truncate(&reply, 0);
        api_error_write(&call.error, &reply);
        require_json(buffer_span(&reply));
    }
    api_call_free(&call);
    text_free(&reply);
}

static void try_headers(span text) {
    text_buffer header = {0};
    span_append(&header, text);
    access_rules rules;
    REQUIRE(access_rules_read(&rules, &(pli_server_options){.api_key = "k"}, NULL) == PLI_OK);
    const char *value = text_string(&header);
    REQUIRE(!access_allows_key(&rules, value) || strchr(value, 'k'));
    REQUIRE(!access_allows_origin(value, "a") || strstr(value, "://"));
    REQUIRE(!access_allows_host(&rules, value) || strpbrk(value, "1lL"));
    text_free(&header);
}

/* The charge for a body does not depend on how it arrives. */
static void try_budget(span body) {
    body_budget budget = {.longest = 1 << 30};
    body_account whole = {0}, bytewise = {0};
    REQUIRE(body_budget_charge(&budget, &whole, body) == BODY_FITS);
    for (size_t i = 0; i < body.length; i++)
        REQUIRE(body_budget_charge(&budget, &bytewise, (span){body.bytes + i, 1}) == BODY_FITS);
    REQUIRE(whole.cost == bytewise.cost && budget.charged == 2 * whole.charged);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    static backend decoder, reranker;
    if (!decoder.engine) {
        const char *folder = tiny_model_write((tiny_model){0});
        testing_write(folder, "chat_template.jinja", TEMPLATE, strlen(TEMPLATE));
        open_backend(&decoder, folder);
        open_backend(&reranker, tiny_encoder_write((tiny_encoder){
                                    .classifier = true, .config = "'id2label': {'0': 'x'}"}));
    }
    span body = {(const char *)bytes, length};
    try_body(&decoder, &chat_endpoint, body);
    try_body(&decoder, &completions_endpoint, body);
    try_body(&decoder, &embeddings_endpoint, body);
    try_body(&reranker, &rerank_endpoint, body);
    try_headers(body);
    try_budget(body);
    return 0;
}
