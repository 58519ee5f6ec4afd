/* Who may use a server, its limits, and clients that are many, slow or gone. */
#include "lm/serve/client.h"
#include "lm/serve/server.h"

#include <pthread.h>

static int ask(const test_server *served, const char *line, const char *headers, const char *body) {
    return status_of(send_request(served->port, line, headers, body));
}

static double metric(const test_server *served, const char *name) {
    assert_int_equal(ask(served, "GET /metrics", "", NULL), 200);
    char line[128];
    snprintf(line, sizeof line, "\npliant_%s ", name);
    assert_text_has(latest.body.bytes, line);
    return strtod(strstr(latest.body.bytes, line) + strlen(line), NULL);
}

#define ASSERT_REFUSED(words, ...)                                          \
    do {                                                                    \
        pli_server_options options = {.size = sizeof options, __VA_ARGS__}; \
        assert_int_equal(pli_server_check(&options), PLI_ERROR_ARGUMENT);   \
        assert_error_has(words);                                            \
    } while (0)

TEST(options_are_checked_with_no_socket) {
    assert_ok(pli_server_check(NULL));
    assert_ok(pli_server_check(&(pli_server_options){sizeof(pli_server_options), .host = "::1"}));
    ASSERT_REFUSED("needs an API key", .host = "0.0.0.0");
    ASSERT_REFUSED("needs an API key", .host = "::");
    ASSERT_REFUSED("needs an API key", .host = "192.0.2.1");
    ASSERT_REFUSED("key is empty", .host = "0.0.0.0", .api_key = "");
    ASSERT_REFUSED("an IP address", .host = "name.invalid");
    ASSERT_REFUSED("65535", .port = PLI_SET(65536));
    ASSERT_REFUSED("max_requests", .max_requests = -1);
    ASSERT_REFUSED("no scheme", .allowed_hosts = (const char *[]){"a:80"}, .allowed_host_count = 1);
    ASSERT_REFUSED("two models", .name = "a", .adapters = &(pli_served_adapter){"a", "b"},
                   .adapter_count = 1);
}

TEST(only_the_servers_own_names_are_hosts) {
    static const struct {
        const char *host;
        bool on_loopback, elsewhere;
    } cases[] = {{"LocalHost:80", true, true},
                 {"127.0.0.2", true, true},
                 {"[::1]:1", true, true},
                 {"box.invalid:8000", true, true},
                 {"192.0.2.1:80", false, true},
                 {"localhost.invalid", false, false},
                 {"127.0.0.1.invalid", false, false},
                 {"localhost:80@a.invalid", false, false},
                 {"[::1", false, false},
                 {"", false, false}};
    arena memory = {0};
    access_rules local, open;
    pli_server_options options = {.allowed_hosts = (const char *[]){"box.invalid"},
                                  .allowed_host_count = 1};
    assert_ok(access_rules_read(&local, &options, &memory));
    options.host = "0.0.0.0", options.api_key = "k";
    assert_ok(access_rules_read(&open, &options, &memory));
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(access_allows_host(&local, cases[i].host), cases[i].on_loopback);
        assert_int_equal(access_allows_host(&open, cases[i].host), cases[i].elsewhere);
    }
    arena_free(&memory);
}

TEST(headers_decide_who_is_answered) {
    static const struct {
        const char *line, *headers;
        int status;
    } cases[] = {
        {"GET /health", "", 200},
        {"GET /", "", 200},
        {"GET /metrics", "", 401},
        {"GET /v1/models", "Authorization: Bearer secre\r\n", 401},
        {"GET /v1/models", "Authorization: Bearer secrets\r\n", 401},
        {"GET /v1/models", "Authorization: secret\r\n", 401},
        {"GET /v1/models", "authorization: bearer secret\r\n", 200},
        {"GET /v1/models/tiny", KEY, 200},
        {"GET /v1/models/other", KEY, 404},
        {"GET /../chat.js", KEY, 404},
        {"GET /v1/completions", KEY, 405},
        {"GET /health", "Host: rebound.invalid\r\n", 403},
        {COMPLETIONS, "", 401},
        {COMPLETIONS, KEY "Origin: http://localhost\r\n", 200},
        {COMPLETIONS, KEY "Origin: http://localhost:3000\r\n", 403},
        {COMPLETIONS, KEY "Origin: http://site.invalid\r\n", 403},
        {COMPLETIONS, KEY "Origin: null\r\n", 403},
    };
    test_server served = SERVE(tiny_model_write((tiny_model){0}), .api_key = "secret");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        if (ask(&served, cases[i].line, cases[i].headers, *cases[i].line == 'P' ? SHORT : NULL) !=
            cases[i].status)
            fail_msg("%d for %s with %s", latest.status, cases[i].line, cases[i].headers);
        assert_text_has(latest.head.bytes, "Content-Security-Policy: default-src 'none'");
        assert_true(cases[i].status == 200 || *text_at(latest.json, "error.message"));
    }
    assert_int_equal(server_info(&served).finished_requests, 1);

    pli_model *other = tiny_model_open(tiny_model_write((tiny_model){0}));
    assert_null(pli_server_start(
        other, &(pli_server_options){sizeof(pli_server_options), .port = PLI_SET(served.port)}));
    assert_error_has("cannot listen at http://127.0.0.1:");
    tiny_probe(other);
    pli_model_free(other);
    stop_serving(&served);
}

TEST(a_large_body_gets_a_413) {
    test_server served =
        SERVE(tiny_model_write((tiny_model){0}), .max_body_bytes = sizeof SHORT - 1);
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT), 200);
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT " "), 413);
    assert_int_equal(ask(&served, COMPLETIONS, "Content-Length: 1000000000000\r\n", NULL), 413);

    /* A client that sends all of a body before it reads must still see the answer. */
    enum { MORE_THAN_SOCKETS_HOLD = 32 << 20 };
    char *zeros = calloc(MORE_THAN_SOCKETS_HOLD, 1);
    int link = send_request(served.port, COMPLETIONS, "Content-Length: 33554432\r\n", NULL);
    assert_int_equal(send(link, zeros, MORE_THAN_SOCKETS_HOLD, MSG_NOSIGNAL),
                     MORE_THAN_SOCKETS_HOLD);
    assert_int_equal(status_of(link), 413);
    free(zeros);

    link = send_request(served.port, COMPLETIONS, "Transfer-Encoding: chunked\r\n", NULL);
    for (int i = 0; i < 8; i++) send_text(link, "8\r\n        \r\n");
    send_text(link, "0\r\n\r\n");
    assert_int_equal(status_of(link), 413);
    stop_serving(&served);
}

TEST(bodies_share_a_limit_from_their_first_bytes) {
    enum { BYTES = 1 << 20, MOST = 8 };
    static char endless[BYTES + 1], brief[BYTES + 1];
    snprintf(endless, sizeof endless, "%*s", BYTES, ENDLESS("false"));
    snprintf(brief, sizeof brief, "%*s", BYTES, SHORT);
    const char *announced = "Content-Length: 1048576\r\n";
    test_server served = SERVE(endless_folder(), .max_body_bytes = BYTES);
    const body_budget *budget = &served.server->bodies;

    /* Half of them are being answered, and half lack their last byte. */
    int links[MOST];
    for (int i = 0; i < MOST; i++) {
        links[i] = i % 2 ? send_request(served.port, COMPLETIONS, "", endless)
                         : send_request(served.port, COMPLETIONS, announced, NULL);
        if (i % 2 == 0) send_text(links[i], brief + 1);
    }
    AWAIT(budget->charged >= MOST * (size_t)(4 * (BYTES - 1) - BODY_ALLOWANCE_BYTES));
    int unsent = send_request(served.port, COMPLETIONS, announced, NULL);
    shutdown(unsent, SHUT_WR);
    assert_int_equal(status_of(unsent), 429);
    int chunked = send_request(served.port, COMPLETIONS, "Transfer-Encoding: chunked\r\n", NULL);
    send_text(chunked, "100000\r\n");
    send_text(chunked, brief);
    send_text(chunked, "\r\n0\r\n\r\n");
    assert_int_equal(status_of(chunked), 429);
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT), 200);
    for (int i = 0; i < MOST; i++) close(links[i]);
    AWAIT(budget->charged == 0);
    assert_int_equal(ask(&served, COMPLETIONS, "", brief), 200);

    for (int i = 0; i < BYTES; i++) brief[i] = i ? ",{}"[i % 3] : '[';
    assert_int_equal(ask(&served, COMPLETIONS, "", brief), 413);
    assert_text_has(latest.body.bytes, "so many values");
    stop_serving(&served);
}

static size_t json_bytes;

static void *counted_malloc(size_t bytes) {
    size_t *block = malloc(bytes + 2 * sizeof *block);
    json_bytes += *block = (bytes < 24 ? 24 : bytes + 7) / 16 * 16 + 16; /* as glibc rounds */
    return block + 2;
}

static void counted_free(void *bytes) {
    size_t *block = (size_t *)bytes - 2;
    json_bytes -= *block;
    free(block);
}

TEST(a_body_is_charged_at_least_what_it_takes_when_parsed) {
    static const char *const items[] = {
        "{}",          "[]",         "\"\"",      "1",
        "0.5",         "[[1]]",      "{\"\":{}}", "{\"a\":1,\"b\":\"\"}",
        "\"\\\\\",{}", "\"\\\"\",{}"};
    for (int i = 0; i < COUNT_OF(items); i++) {
        text_buffer body = {0};
        for (int count = 0; count < 1025; count++)
            text_printf(&body, "%c%s", count ? ',' : '[', items[i]);
        text_add(&body, "]");
        body_budget budget = {.longest = 1 << 20};
        body_account account = {0};
        for (size_t at = 0; at < body.length; at++)
            assert_int_equal(body_budget_charge(&budget, &account, (span){body.bytes + at, 1}),
                             BODY_FITS);
        json_set_alloc_funcs(counted_malloc, counted_free);
        json_t *parsed = json_loads(body.bytes, 0, NULL);
        size_t taken = json_bytes;
        json_decref(parsed);
        json_set_alloc_funcs(malloc, free);
        assert_in_range(account.cost, taken, 2 * taken);
        text_free(&body);
    }
}

/* Two requests grow until memory runs out, while a third waits for a row. */
TEST(a_step_that_runs_out_of_memory_costs_one_request) {
    pli_generator_options two_rows = {
        .size = sizeof two_rows, .batch_size = 2, .prefix_cache_bytes = PLI_SET(0)};
    test_server served = SERVE(endless_folder(), .generator = &two_rows);
    int older = send_request(served.port, COMPLETIONS, "", ENDLESS("false"));
    AWAIT(metric(&served, "generated_tokens_total") > 1);
    int younger = send_request(served.port, COMPLETIONS, "", ENDLESS("false"));
    AWAIT(metric(&served, "sequences_running") == 2);
    int waiting = send_request(served.port, COMPLETIONS, "", SHORT);
    AWAIT(metric(&served, "sequences_waiting") == 1);
    int64_t taken = 0;
    for (int64_t bytes = INT64_C(1) << 50; bytes; bytes /= 2)
        if (mem_fits((size_t)bytes + (64 << 10))) mem_count_held(bytes), taken += bytes;
    AWAIT(server_info(&served).finished_requests > 0);
    mem_count_held(-taken);
    assert_int_equal(status_of(older), 503);
    assert_text_has(latest.body.bytes, "out of memory");
    assert_int_equal(status_of(waiting), 200);
    close(younger);
    stop_serving(&served);
}

static void assert_served(pli_status status) {
    assert_int_equal(status, PLI_ERROR_ARGUMENT);
    assert_error_has("is being served");
}

TEST(a_served_model_refuses_other_calls) {
    const char *folder = tiny_model_write((tiny_model){0});
    pli_model *models[] = {tiny_model_open(folder), tiny_model_open(folder)};
    pli_trainer *trainers[COUNT_OF(models)];
    for (int i = 0; i < COUNT_OF(models); i++)
        assert_made(trainers[i] = pli_trainer_new(models[i], NULL));
    pli_generator_options drafting = {.size = sizeof drafting, .draft_model = models[1]};
    pli_server *server = pli_server_start(
        models[0], &(pli_server_options){sizeof(pli_server_options), .port = PLI_SET(0),
                                         .generator = &drafting});
    assert_made(server);
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_ids(data, (int32_t[]){1, 2, 3}, 3));
    for (int i = 0; i < COUNT_OF(models); i++) {
        const pli_record_logprobs *scored;
        assert_served(pli_trainer_step(trainers[i], data, NULL, NULL));
        assert_served(pli_trainer_logprobs(trainers[i], data, PLI_POLICY_CURRENT, &scored));
        assert_served(pli_trainer_save(trainers[i], testing_folder()));
        assert_served(pli_embed(models[i], data, NULL, NULL));
        assert_served(pli_score(models[i], data, NULL, NULL));
        assert_served(pli_generate(models[i], data, NULL, NULL));
        assert_served(pli_model_save(models[i], testing_folder()));
        assert_served(pli_model_prepare(models[i]));
        assert_served(pli_model_add_adapter(models[i], NULL));
        assert_served(
            pli_model_get_info(models[i], &(pli_model_info){.size = sizeof(pli_model_info)}));
        assert_null(pli_model_graph(models[i]));
    }
    pli_server_free(server);
    assert_ok(pli_trainer_step(trainers[0], data, NULL, NULL));
    pli_data_free(data);
    for (int i = 0; i < COUNT_OF(models); i++) {
        pli_trainer_free(trainers[i]);
        pli_model_free(models[i]);
    }
}

TEST(a_client_that_hangs_up_frees_its_place) {
    pli_generator_options one_row = {.size = sizeof one_row, .batch_size = 1};
    test_server served = SERVE(endless_folder(), .max_requests = 2, .generator = &one_row);
    int running = send_request(served.port, COMPLETIONS, "", ENDLESS("true"));
    AWAIT(metric(&served, "sequences_running") == 1);
    int waiting = send_request(served.port, COMPLETIONS, "", ENDLESS("false"));
    AWAIT(metric(&served, "sequences_waiting") == 1);
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT), 429);
    assert_text_has(latest.head.bytes, "Retry-After");

    close(waiting);
    AWAIT(server_info(&served).cancelled_requests == 1);
    int next = send_request(served.port, COMPLETIONS, "", SHORT);
    AWAIT(metric(&served, "sequences_waiting") == 1);
    close(running);
    assert_int_equal(status_of(next), 200);
    assert_true(metric(&served, "requests_cancelled_total") == 2);
    assert_true(metric(&served, "requests_active") == 0);
    assert_true(metric(&served, "responses_total{code=\"429\"}") == 1);
    stop_serving(&served);
}

TEST(streams_get_their_tokens_as_they_come) {
    test_server served = SERVE(endless_folder());
    int links[3];
    for (int i = 0; i < COUNT_OF(links); i++)
        links[i] = send_request(served.port, COMPLETIONS, "", ENDLESS("true"));
    static char events[16 << 10];
    for (int i = 0; i < COUNT_OF(links); i++)
        assert_int_equal(recv(links[i], events, sizeof events, MSG_WAITALL), sizeof events);
    stop_serving(&served);
    for (int i = 0; i < COUNT_OF(links); i++) close(links[i]);
}

TEST(idle_and_slow_clients_do_not_stall_the_others) {
    enum { MORE_THAN_FIT = 300 };
    test_server served = SERVE(endless_folder(), .max_requests = 2, .idle_seconds = 1000);
    int deaf = send_request(served.port, COMPLETIONS, "", ENDLESS("true")), idle[MORE_THAN_FIT];
    AWAIT(server_info(&served).open_requests == 1);
    for (int i = 0; i < MORE_THAN_FIT; i++) {
        idle[i] = open_connection(served.port);
        if (i % 2) send_text(idle[i], COMPLETIONS " HTTP/1.1\r\nContent-Length: 9\r\n\r\n{");
    }
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT), 200);
    assert_int_equal(read(idle[0], &(char){0}, 1), 0);
    assert_int_equal(server_info(&served).cancelled_requests, 0);
    stop_serving(&served);
    for (int i = 0; i < MORE_THAN_FIT; i++) close(idle[i]);
    close(deaf);
}

TEST(a_silent_connection_is_closed_but_not_one_that_waits) {
    pli_generator_options one_row = {.size = sizeof one_row, .batch_size = 1};
    test_server served = SERVE(endless_folder(), .idle_seconds = 1, .generator = &one_row);
    int running = send_request(served.port, COMPLETIONS, "", ENDLESS("false"));
    AWAIT(metric(&served, "sequences_running") == 1);
    int waiting[] = {send_request(served.port, COMPLETIONS, "", SHORT),
                     send_request(served.port, COMPLETIONS, "", "{'prompt': 'a', 'stream': true}")};
    AWAIT(metric(&served, "sequences_waiting") == 2);
    int silent = open_connection(served.port);
    assert_int_equal(read(silent, &(char){0}, 1), 0);
    close(silent);
    close(running);
    for (int i = 0; i < COUNT_OF(waiting); i++) {
        assert_int_equal(status_of(waiting[i]), 200);
        assert_non_null(latest.json);
    }
    stop_serving(&served);
}

TEST(draining_finishes_what_has_begun) {
    pli_generator_options one_row = {.size = sizeof one_row, .batch_size = 1};
    test_server served = SERVE(endless_folder(), .generator = &one_row);
    int running = send_request(served.port, COMPLETIONS, "", ENDLESS("false"));
    AWAIT(metric(&served, "sequences_running") == 1);
    int waiting = send_request(served.port, COMPLETIONS, "", SHORT);
    AWAIT(server_info(&served).open_requests == 2);
    assert_false(pli_server_drain(served.server, 0.01));
    assert_int_equal(ask(&served, COMPLETIONS, "", SHORT), 503);
    assert_int_equal(ask(&served, "GET /health", "", NULL), 503);
    close(running);
    assert_true(pli_server_drain(served.server, PATIENCE_SECONDS));
    pli_server_free(served.server);
    assert_int_equal(status_of(waiting), 200);
    tiny_probe(served.model);
    pli_model_free(served.model);
}

/* ---- Many clients ---- */

enum { CLIENTS = 8, KINDS = 6, ROUNDS = 2 * KINDS };

static const char *const kinds[KINDS][2] = {
    {COMPLETIONS, "{'prompt': 'abcabc', 'seed': 1, 'logprobs': 2, 'max_tokens': 6}"},
    {COMPLETIONS, "{'prompt': ['ab', 'c'], 'seed': 2, 'n': 2, 'max_tokens': 4}"},
    {COMPLETIONS, "{'prompt': 'abcabd', 'seed': 3, 'stream': true, 'max_tokens': 8}"},
    {CHAT, "{'messages': [{'role': 'user', 'content': 'a<eos>'}], 'seed': 4, 'max_tokens': 5}"},
    {"POST /v1/embeddings", "{'input': ['abc', 'd']}"},
    {COMPLETIONS, "{'prompt': [99]}"},
};

/* What a reply says, without its id, time and usage. */
static char *gist_of(int port, int kind) {
    response got = read_response(send_request(port, kinds[kind][0], "", kinds[kind][1]));
    text_buffer gist = {0};
    text_printf(&gist, "%d ", got.status);
    for (size_t i = 0; i < json_array_size(got.json); i++)
        text_add(&gist, text_at(json_array_get(got.json, i), "choices.0.text"));
    char *choices = json_dumps(json_object_get(got.json, "choices"), 0);
    text_add(&gist, json_is_array(got.json) ? "" : choices ? choices : text_string(&got.body));
    free(choices);
    response_free(&got);
    return text_take(&gist);
}

typedef struct {
    int port, number, mismatches;
    char *const *wanted;
} client;

static void *run_client(void *argument) {
    client *self = argument;
    for (int round = 0; round < ROUNDS; round++) {
        int kind = (self->number + round) % KINDS;
        int dropped = send_request(self->port, COMPLETIONS, "",
                                   round % 2 ? ENDLESS("true") : ENDLESS("false"));
        if (round % 3 == 0) close(dropped);
        char *gist = gist_of(self->port, kind);
        self->mismatches += strcmp(gist, self->wanted[kind]) != 0;
        pli_text_free(gist);
        if (round % 3) close(dropped);
    }
    return NULL;
}

TEST(replies_do_not_depend_on_load) {
    const char *folder = endless_folder(), *template = "{{ messages[0].content }}<eos>";
    testing_write(folder, "chat_template.jinja", template, strlen(template));
    test_server served = SERVE(folder);
    char *wanted[KINDS];
    for (int kind = 0; kind < KINDS; kind++) {
        wanted[kind] = gist_of(served.port, kind);
        assert_text_has(wanted[kind], kind == KINDS - 1 ? "400 " : "200 ");
    }
    client clients[CLIENTS];
    pthread_t threads[CLIENTS];
    for (int i = 0; i < CLIENTS; i++) {
        clients[i] = (client){served.port, i, 0, wanted};
        assert_int_equal(pthread_create(&threads[i], NULL, run_client, &clients[i]), 0);
    }
    for (int i = 0; i < CLIENTS; i++) pthread_join(threads[i], NULL);
    for (int i = 0; i < CLIENTS; i++) assert_int_equal(clients[i].mismatches, 0);
    assert_true(pli_server_drain(served.server, PATIENCE_SECONDS));
    assert_true(metric(&served, "sequences_running") + metric(&served, "sequences_waiting") == 0);
    for (int kind = 0; kind < KINDS; kind++) pli_text_free(wanted[kind]);
    stop_serving(&served);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(options_are_checked_with_no_socket),
        cmocka_unit_test(only_the_servers_own_names_are_hosts),
        cmocka_unit_test(headers_decide_who_is_answered),
        cmocka_unit_test(a_large_body_gets_a_413),
        cmocka_unit_test(bodies_share_a_limit_from_their_first_bytes),
        cmocka_unit_test(a_body_is_charged_at_least_what_it_takes_when_parsed),
        cmocka_unit_test(a_step_that_runs_out_of_memory_costs_one_request),
        cmocka_unit_test(a_served_model_refuses_other_calls),
        cmocka_unit_test(a_client_that_hangs_up_frees_its_place),
        cmocka_unit_test(streams_get_their_tokens_as_they_come),
        cmocka_unit_test(idle_and_slow_clients_do_not_stall_the_others),
        cmocka_unit_test(a_silent_connection_is_closed_but_not_one_that_waits),
        cmocka_unit_test(draining_finishes_what_has_begun),
        cmocka_unit_test(replies_do_not_depend_on_load),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
