/* What the server's endpoints answer, and which field each refusal names. */
#include "lm/serve/client.h"
#include "support/tiny_encoder.h"

#include <math.h>
#include <nettle/base64.h>

#define EMBEDDINGS "POST /v1/embeddings"
#define RERANK "POST /v1/rerank"
#define HI "'messages': [{'role': 'user', 'content': 'a'}]"
#define TOOL(more) "'tools': [{'type': 'function', 'function': {'name': 'f'" more "}}]"

static const char *with_template(const char *folder, const char *template) {
    testing_write(folder, "chat_template.jinja", template, strlen(template));
    return folder;
}

/* It continues the alphabet, and then writes the three bytes of €, a space, END and its EOS. */
static const char *counting_folder(void) {
    return with_template(
        tiny_model_write((tiny_model){.counting = true, .head = TINY_HEAD_OWN}),
        "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{{ last }}{% endfor %}");
}

/* `wanted` has ' for ". */
static void assert_json(json_t *value, const char *wanted) {
    char *found = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);
    assert_non_null(found);
    for (char *quote = found; (quote = strchr(quote, '"'));) *quote = '\'';
    assert_string_equal(found, wanted);
    free(found);
}

/* Joins the strings at a path in each event of a stream. */
static void assert_joined(json_t *events, const char *path, const char *wanted) {
    text_buffer joined = {0};
    for (size_t i = 0; i < json_array_size(events); i++)
        text_add(&joined, text_at(json_array_get(events, i), path));
    assert_string_equal(text_string(&joined), wanted);
    text_free(&joined);
}

TEST(completions_take_texts_ids_and_batches) {
    test_server served = SERVE(counting_folder());
    json_t *reply = post(&served, COMPLETIONS, "{'prompt': 'wx', 'temperature': 0}");
    assert_json(at(reply, "choices"),
                "[{'index':0,'text':'yz€ END','logprobs':null,'finish_reason':'stop'}]");
    assert_json(at(reply, "usage"), "{'prompt_tokens':2,'completion_tokens':8,'total_tokens':10,"
                                    "'prompt_tokens_details':{'cached_tokens':0}}");
    reply = post(&served, COMPLETIONS, "{'model': 'tiny', 'prompt': [0], 'top_k': 1}");
    assert_string_equal(text_at(reply, "choices.0.text"), "bcdefghijklmnopq");
    assert_string_equal(text_at(reply, "choices.0.finish_reason"), "length");

    reply =
        post(&served, COMPLETIONS,
             "{'prompt': [[0, 1], [5]], 'n': 2, 'max_tokens': 2, 'temperature': 0, 'echo': true,"
             "'return_token_ids': true}");
    assert_string_equal(text_at(reply, "choices.1.text"), "abcd");
    assert_string_equal(text_at(reply, "choices.2.text"), "fgh");
    assert_json(at(reply, "choices.3.token_ids"), "[6,7]");
    assert_json(at(reply, "usage.total_tokens"), "11");

    reply = post(&served, COMPLETIONS,
                 "{'prompt': 'a', 'temperature': 0, 'max_tokens': 2, 'logit_bias': {'7': 100}}");
    assert_string_equal(text_at(reply, "choices.0.text"), "hh");
    stop_serving(&served);
}

TEST(a_stream_holds_back_parts_of_characters_and_stop_strings) {
    test_server served = SERVE(counting_folder());
    json_t *events =
        post(&served, COMPLETIONS,
             "{'prompt': 'u', 'temperature': 0, 'stream': true, 'stop': ['wxa', '€ E'],"
             "'stream_options': {'include_usage': true}}");
    assert_joined(events, "choices.0.text", "vwxyz");
    assert_joined(events, "choices.0.finish_reason", "stop");
    assert_string_equal(text_at(events, "0.choices.0.text"), "v");
    assert_string_equal(text_at(events, "1.choices.0.text"), "wxy");
    json_t *last = json_array_get(events, json_array_size(events) - 1);
    assert_json(at(last, "choices"), "[]");
    assert_json(at(last, "usage.completion_tokens"), "10");
    assert_json(at(events, "0.usage"), "null");

    events =
        post(&served, CHAT,
             "{" HI ", 'chat_template_kwargs': {'last': 'y'}, 'temperature': 0, 'stream': true,"
             "'max_completion_tokens': 3}");
    assert_joined(events, "choices.0.delta.role", "assistant");
    assert_joined(events, "choices.0.delta.content", "z\xEF\xBF\xBD");
    assert_joined(events, "choices.0.finish_reason", "length");
    stop_serving(&served);
}

TEST(logprobs_have_the_bits_of_scores) {
    const char *folder = counting_folder();
    pli_model *model = tiny_model_open(folder);
    pli_data *data = pli_data_new();
    assert_ok(pli_data_add_ids(data, (int32_t[]){3, 25, 26, 27, 28, 29}, 6));
    tiny_scores scores = tiny_score(model, data, 0, 0);
    pli_model_free(model);

    test_server served = SERVE(folder);
    json_t *found = at(post(&served, COMPLETIONS,
                            "{'prompt': 'dz', 'temperature': 0, 'max_tokens': 4, 'echo': true,"
                            "'logprobs': 1}"),
                       "choices.0.logprobs");
    assert_json(at(found, "tokens"),
                "['d','z','bytes:\\\\xe2','bytes:\\\\x82','bytes:\\\\xac',' ']");
    assert_json(at(found, "text_offset"), "[0,1,2,2,2,3]");
    assert_true(json_is_null(at(found, "token_logprobs.0")) &&
                json_is_null(at(found, "top_logprobs.0")));
    for (size_t i = 0; i < scores.count; i++)
        assert_true((float)json_number_value(json_array_get(at(found, "token_logprobs"), i + 1)) ==
                    scores.logprobs[i]);
    assert_int_equal(json_object_size(at(found, "top_logprobs.1")), 2);
    assert_true(json_equal(at(found, "top_logprobs.1.z"), at(found, "token_logprobs.1")));
    assert_int_equal(json_object_size(at(found, "top_logprobs.2")), 1);

    found = post(&served, COMPLETIONS,
                 "{'prompt': 'dz', 'max_tokens': 0, 'echo': true, 'logprobs': 0}");
    assert_true((float)json_number_value(at(found, "choices.0.logprobs.token_logprobs.1")) ==
                scores.logprobs[0]);

    found = at(post(&served, CHAT,
                    "{'messages': [{'role': 'developer', 'content': 'z'}], 'temperature': 0,"
                    "'logprobs': true, 'top_logprobs': 3}"),
               "choices.0.logprobs.content");
    assert_int_equal(json_array_size(found), 6);
    assert_json(at(found, "0.bytes"), "[226]");
    assert_int_equal(json_array_size(at(found, "0.top_logprobs")), 3);
    assert_true(json_equal(at(found, "0.logprob"), at(found, "0.top_logprobs.0.logprob")));
    assert_json(at(found, "5.token"), "'<eos>'");
    assert_json(at(found, "5.bytes"), "[]");
    stop_serving(&served);
}

TEST(choice_j_has_the_seed_plus_j) {
    test_server served = SERVE(tiny_model_write((tiny_model){0}));
    json_t *group =
        json_incref(post(&served, COMPLETIONS, "{'prompt': 'abc', 'seed': -1, 'n': 2}"));
    json_t *alone = post(&served, COMPLETIONS, "{'prompt': 'abc', 'seed': 0, 'temperature': 1}");
    assert_string_equal(text_at(group, "choices.1.text"), text_at(alone, "choices.0.text"));
    assert_string_not_equal(text_at(group, "choices.0.text"), text_at(alone, "choices.0.text"));
    json_decref(group);
    stop_serving(&served);
}

/* A counting model that writes these tokens, of which the tags are special. */
TEST(reasoning_and_calls_are_the_same_in_a_stream) {
    const char *folder = with_template(
        tiny_model_write((tiny_model){
            .counting = true, .head = TINY_HEAD_OWN, .config = "{\"eos_token_id\": 9}"}),
        "{{ tools | tojson }}{% for m in messages %}{% for c in m.tool_calls %}<tool_call>"
        "{{ c.function | tojson }}{% endfor %}{{ m.content }}{% endfor %}");
    tiny_encoder_put(
        folder, "tokenizer.json",
        "{'decoder': {'type': 'Fuse'}, 'added_tokens': ["
        "{'id': 1, 'content': '<think>', 'special': true},"
        "{'id': 8, 'content': '</tool_call>', 'special': true},"
        "{'id': 9, 'content': '<eos>', 'special': true}], 'model': {'type': 'BPE', 'merges': [], "
        "'vocab': {"
        "'A': 0, '<think>': 1, '\\nhm</th': 2, 'ink>': 3, '\\n\\nSo': 4, '\\n<tool': 5,"
        "'_call>{\\'name\\':\\'f\\',\\'argu': 6, 'ments\\':{\\'x\\':0.1}}': 7,"
        "'</tool_call>': 8, '<eos>': 9}}}");
    test_server served = SERVE(folder);
#define ASKS "{'messages': [{'role': 'user', 'content': 'A'}], 'temperature': 0, " TOOL("")
    json_t *choice = at(post(&served, CHAT, ASKS "}"), "choices.0");
    assert_string_equal(text_at(choice, "message.reasoning_content"), "hm");
    assert_string_equal(text_at(choice, "message.content"), "So");
    assert_json(at(choice, "message.tool_calls.0.function"),
                "{'name':'f','arguments':'{\\'x\\':0.1}'}");
    assert_string_equal(text_at(choice, "finish_reason"), "tool_calls");

    json_t *events = post(&served, CHAT, ASKS ", 'stream': true}");
    assert_joined(events, "choices.0.delta.reasoning_content", "hm");
    assert_joined(events, "choices.0.delta.content", "So");
    assert_joined(events, "choices.0.delta.tool_calls.0.function.arguments", "{\"x\":0.1}");
    assert_joined(events, "choices.0.finish_reason", "tool_calls");

    choice = at(post(&served, CHAT, ASKS ", 'tool_choice': 'none'}"), "choices.0");
    assert_null(at(choice, "message.tool_calls"));
    assert_text_has(text_at(choice, "message.content"), "So\n<tool_call>{");
    stop_serving(&served);
}

typedef struct {
    const char *line, *body, *param, *words;
} refusal;

static void assert_refused(const test_server *served, const refusal *cases, int count) {
    for (const refusal *each = cases; each < cases + count; each++) {
        if (status_of(send_request(served->port, each->line, "", each->body)) != 400)
            fail_msg("%d for %s", latest.status, each->body);
        assert_string_equal(text_at(latest.json, "error.param"), each->param);
        assert_text_has(text_at(latest.json, "error.message"), each->param, each->words);
    }
}

#define IN_CHAT(param, value, words) \
    { CHAT, "{" HI ", '" param "': " value "}", param, words }
#define IN_PLAIN(param, value, words) \
    { COMPLETIONS, "{'prompt': 'a', '" param "': " value "}", param, words }
#define MESSAGE(fields, words) \
    { CHAT, "{'messages': [{" fields "}]}", "messages", words }
#define TEN(text) text text text text text text text text text text

TEST(a_refusal_names_its_field) {
    static const refusal cases[] = {
        {CHAT, "", "", "not valid JSON"},
        {CHAT, "{" HI ", 'temperature': NaN}", "", "not valid JSON"},
        {CHAT, "{" HI ", " HI "}", "", "duplicate"},
        {CHAT, "{'\xFF': 1}", "", "not valid JSON"},
        {CHAT, "[]", "", "a JSON object"},
        {CHAT, "{}", "messages", "one or more"},
        MESSAGE("'role': 'end', 'content': 'a'", "role of message 1"),
        MESSAGE("'role': 'user'", "content of message 1"),
        MESSAGE("'role': 'user', 'content': [{'type': 'image_url', 'image_url': {'url': 'a'}}]",
                "image_url"),
        MESSAGE("'role': 'assistant', 'tool_calls': [{}]", "leaves out"),
        MESSAGE("'role': 'user', 'content': '" TEN(TEN("aa")) "'", "201 tokens"),
        {CHAT, "{" HI ", " TOOL("") "}", "tools", "takes none"},
        {CHAT, "{" HI ", " TOOL(", 'strict': true") "}", "tools", "strict"},
        IN_CHAT("tools", "[{'type': 'custom'}]", "tool 1"),
        IN_CHAT("tool_choice", "'required'", "auto and none"),
        IN_CHAT("response_format", "{'type': 'json_object'}", "json_object"),
        IN_CHAT("web_search_options", "{}", "not implemented"),
        IN_CHAT("reasoning_effort", "'low'", "not implemented"),
        IN_CHAT("store", "true", "not implemented"),
        IN_CHAT("modalities", "['audio']", "only text"),
        IN_CHAT("echo", "true", "unknown"),
        IN_CHAT("chat_template_kwargs", "{'messages': []}", "may not set"),
        IN_CHAT("top_logprobs", "2", "needs logprobs"),
        IN_CHAT("logprobs", "2", "true or false"),
        IN_CHAT("stream_options", "{'every': true}", "every"),
        IN_PLAIN("n", "129", "1 to 128"),
        IN_PLAIN("temperature", "'1'", "a number"),
        IN_PLAIN("top_p", "1.5", "0 to 1"),
        IN_PLAIN("max_tokens", "1.5", "whole number"),
        IN_PLAIN("seed", "99999999999999999999", "whole number"),
        IN_PLAIN("stop", "['a', '']", "1 to 256 bytes"),
        IN_PLAIN("stop", "'a\\u0000'", "NUL"),
        IN_PLAIN("logit_bias", "{'32': 1}", "0 to 31"),
        IN_PLAIN("logit_bias", "{'1': 101}", "-100 to 100"),
        IN_PLAIN("cache_salt", "''", "empty"),
        IN_PLAIN("cache_salt", "1", "a string"),
        IN_PLAIN("user", "'" TEN(TEN(TEN("ab"))) "'", "limit is 1024"),
        IN_PLAIN("best_of", "2", "not implemented"),
        IN_PLAIN("suffix", "'b'", "not implemented"),
        {COMPLETIONS, "{'prompt': [1, 32], 'stream': true}", "prompt", "0 to 31"},
        {COMPLETIONS, "{'prompt': ['a', '']}", "prompt", "no tokens"},
        {COMPLETIONS, "{'prompt': []}", "prompt", "one or more"},
        {COMPLETIONS, "{'prompt': ['a', 'b', 'c'], 'n': 100}", "n", "256"},
        {RERANK, "{'query': 'a', 'documents': ['b']}", "model", "rerank"},
    };
    test_server served = SERVE(counting_folder());
    assert_refused(&served, cases, COUNT_OF(cases));
    assert_int_equal(status_of(send_request(served.port, CHAT, "", "{" HI ", 'model': 'other'}")),
                     404);
    assert_string_equal(text_at(latest.json, "error.code"), "model_not_found");
    assert_int_equal(server_info(&served).finished_requests, 0);
    post(&served, CHAT,
         "{" HI ", 'user': 'u', 'store': false, 'audio': null, 'tools': [], 'max_tokens': 1.0,"
         "'response_format': {'type': 'text'}, 'metadata': {'n': 99999999999999999999}}");
    stop_serving(&served);
}

typedef struct {
    size_t count;
    float values[3 * TINY_ENCODER_WIDTH];
} encodings;

static pli_status keep_values(void *context, const pli_encoding *result) {
    encodings *kept = context;
    memcpy(kept->values + kept->count, result->values, result->count * sizeof(float));
    kept->count += result->count;
    return PLI_OK;
}

/* Of "a b", "c" and "d e f". With a query, these are their scores. */
static encodings encode_directly(const char *folder, const char *query) {
    static const char *const texts[] = {"a b", "c", "d e f"};
    encodings kept = {0};
    pli_model *model = tiny_model_open(folder);
    pli_data *data = pli_data_new();
    for (int i = 0; i < COUNT_OF(texts); i++)
        assert_ok(pli_data_add_text(data, texts[i], strlen(texts[i])));
    pli_encode_options options = {
        .size = sizeof options, .on_result = keep_values, .callback_context = &kept};
    assert_ok(query ? pli_rerank(model, query, strlen(query), data, &options, NULL)
                    : pli_embed(model, data, &options, NULL));
    pli_data_free(data);
    pli_model_free(model);
    return kept;
}

static void assert_values(json_t *list, const float *wanted, size_t count) {
    assert_int_equal(json_array_size(list), count);
    for (size_t i = 0; i < count; i++)
        assert_true((float)json_number_value(json_array_get(list, i)) == wanted[i]);
}

TEST(embeddings_are_the_librarys) {
    const char *folder = tiny_encoder_write(
        (tiny_encoder){.modules = "Pooling Normalize",
                       .files = {{"1_Pooling/config.json", "{'pooling_mode': 'mean'}"}}});
    encodings wanted = encode_directly(folder, NULL);
    test_server served = SERVE(folder);

    /* So many inputs take several turns of the engine. */
    text_buffer body = {0};
    text_add(&body, "{'input': [");
    for (int i = 0; i < 600; i++) text_add(&body, "'c',");
    size_t listed = body.length;
    text_add(&body, "'a b']}");
    json_t *reply = post(&served, EMBEDDINGS, body.bytes);
    assert_values(at(reply, "data.599.embedding"), wanted.values + TINY_ENCODER_WIDTH,
                  TINY_ENCODER_WIDTH);
    assert_values(at(reply, "data.600.embedding"), wanted.values, TINY_ENCODER_WIDTH);
    assert_json(at(reply, "usage"), "{'prompt_tokens':1804,'total_tokens':1804}");

    char digits[BASE64_ENCODE_RAW_LENGTH(TINY_ENCODER_WIDTH * sizeof(float)) + 1] = "";
    base64_encode_raw(digits, TINY_ENCODER_WIDTH * sizeof(float), (const uint8_t *)wanted.values);
    reply = post(&served, EMBEDDINGS, "{'input': [2, 4, 5, 3], 'encoding_format': 'base64'}");
    assert_string_equal(text_at(reply, "data.0.embedding"), digits);

    reply = at(post(&served, EMBEDDINGS, "{'input': 'a b', 'dimensions': 2}"), "data.0.embedding");
    assert_int_equal(json_array_size(reply), 2);
    assert_true(fabs(hypot(json_number_value(at(reply, "0")), json_number_value(at(reply, "1"))) -
                     1) < 1e-6);

    text_truncate(&body, listed);
    text_add(&body, "'" TEN("a a a a ") "']}");
    const refusal cases[] = {
        {EMBEDDINGS, body.bytes, "input", "at index 600: the record has 42 tokens"},
        {EMBEDDINGS, "{'input': 'a', 'dimensions': 33}", "dimensions", "1 to 32"},
        {EMBEDDINGS, "{'input': 'a', 'encoding_format': 'int8'}", "encoding_format", "int8"},
        {CHAT, "{" HI "}", "model", "is an encoder"}};
    assert_refused(&served, cases, COUNT_OF(cases));
    text_free(&body);
    stop_serving(&served);
}

TEST(reranking_sorts_by_score) {
    const char *folder =
        tiny_encoder_write((tiny_encoder){.classifier = true, .config = "'id2label': {'0': 'x'}"});
    encodings scores = encode_directly(folder, "c");
    test_server served = SERVE(folder);
    json_t *results =
        at(post(&served, RERANK,
                "{'query': 'c', 'documents': ['a b', {'text': 'c'}, 'd e f'], 'top_n': 2}"),
           "results");
    assert_int_equal(json_array_size(results), 2);
    json_int_t first = json_integer_value(at(results, "0.index")),
               second = json_integer_value(at(results, "1.index"));
    assert_true((float)json_number_value(at(results, "0.relevance_score")) == scores.values[first]);
    assert_true(scores.values[first] > scores.values[second] &&
                scores.values[second] > scores.values[3 - first - second]);
    assert_null(at(results, "0.document"));

#define LONG "{'query': 'c', 'return_documents': true, 'documents': ['" TEN("a a a a ") "']"
    assert_text_has(
        text_at(post(&served, RERANK, LONG ", 'truncation': true}"), "results.0.document.text"),
        "a a");
    text_buffer costly = {0};
    text_printf(&costly, "{'query': '%*s', 'documents': ['a'", 1 << 16, "");
    for (int i = 0; i < 1024; i++) text_add(&costly, ",'a'");
    text_add(&costly, "]}");
    const refusal cases[] = {
        {RERANK, costly.bytes, "query", "65536 bytes for each of 1025 documents"},
        {RERANK, LONG "}", "documents", "the limit is 40"},
        {RERANK, LONG ", 'rank_fields': ['a']}", "rank_fields", "not implemented"},
        {RERANK, "{'query': 'c', 'documents': [1]}", "documents", "index 0"},
        {RERANK, "{'documents': ['a']}", "query", "missing"}};
    assert_refused(&served, cases, COUNT_OF(cases));
    text_free(&costly);
    stop_serving(&served);
}

TEST(a_model_with_no_tokenizer_gives_ids) {
    test_server served = SERVE(tiny_model_write(
        (tiny_model){.counting = true, .head = TINY_HEAD_OWN, .no_tokenizer = true}));
    json_t *choice =
        at(post(&served, COMPLETIONS,
                "{'prompt': [1], 'temperature': 0, 'max_tokens': 2, 'echo': true, 'logprobs': 0}"),
           "choices.0");
    assert_json(at(choice, "token_ids"), "[2,3]");
    assert_json(at(choice, "logprobs.tokens"), "['token_id:1','token_id:2','token_id:3']");
    static const refusal cases[] = {{COMPLETIONS, "{'prompt': 'a'}", "prompt", "no tokenizer"},
                                    {CHAT, "{" HI "}", "model", "no tokenizer"}};
    assert_refused(&served, cases, COUNT_OF(cases));
    stop_serving(&served);
}

TEST(alternatives_are_no_more_than_the_vocabulary) {
    pli_compile_options compile = {.size = sizeof compile, .backend = PLI_BACKEND_INTERPRETER};
    pli_model_options options = {.size = sizeof options, .from_scratch = true, .compile = &compile};
    tiny_model spec = {.config = "{\"vocab_size\": 4, \"eos_token_id\": 3}", .no_tokenizer = true};
    pli_model *model = pli_model_load(tiny_model_write(spec), &options);
    assert_made(model);
    const char *folder = testing_folder();
    assert_ok(pli_model_save(model, folder));
    pli_model_free(model);
    test_server served = SERVE(folder);
    json_t *tops = at(post(&served, COMPLETIONS,
                           "{'prompt': [1], 'max_tokens': 3, 'ignore_eos': true, 'logprobs': 20}"),
                      "choices.0.logprobs.top_logprobs");
    assert_int_equal(json_array_size(tops), 3);
    for (size_t i = 0; i < 3; i++) assert_int_equal(json_object_size(json_array_get(tops, i)), 4);
    stop_serving(&served);
}

TEST(cached_tokens_do_not_tell_which_guess_of_a_token_is_right) {
#define KNOWN "{'max_tokens': 1, 'prompt': 'abcdefghijklmnopqrstuvwxyzabcdefghij"
    static const char *const guesses[] = {KNOWN "ya'}", KNOWN "xa'}"};
    const char *path = "usage.prompt_tokens_details.cached_tokens";
    test_server served = SERVE(counting_folder());
    assert_json(at(post(&served, COMPLETIONS, KNOWN "xyz'}"), path), "0");
    for (int i = 0; i < COUNT_OF(guesses); i++)
        assert_json(at(post(&served, COMPLETIONS, guesses[i]), path), "32");
    stop_serving(&served);
}

TEST(clients_that_differ_share_no_prefix) {
    static const struct {
        int address;
        const char *headers, *fields;
        bool hits;
    } asked[] = {
        {0, "", "", false},
        {0, "", "", true},
        {1, "", "", false},
        {0, "X-Forwarded-For: a\r\n", "", false},
        {0, "x-forwarded-for: a\r\n", "", true},
        {0, "X-Forwarded-For: a\r\nX-Forwarded-For: b\r\n", "", false},
        {0, "Forwarded: for=c\r\n", "", false},
        {0, "", ", 'user': 'a'", false},
        {0, "", ", 'user': 'a'", true},
        {1, "", ", 'user': 'a'", false},
        {0, "", ", 'user': 'a\\u0000b'", false},
        {0, "", ", 'safety_identifier': 'a'", false},
        {0, "", ", 'prompt_cache_key': 'a'", false},
        {0, "", ", 'prompt_cache_key': 'a', 'user': 'b'", false},
        {0, "", ", 'cache_salt': 'a'", false},
        {1, "", ", 'cache_salt': 'a', 'user': 'c'", true},
        {0, "", ", 'cache_salt': 'b'", false},
    };
    test_server served = SERVE(counting_folder());
    for (int i = 0; i < COUNT_OF(asked); i++) {
        char body[256];
        snprintf(body, sizeof body, "{'messages': [{'role': 'user', 'content': '%s'}]%s}",
                 TEN("abcd"), asked[i].fields);
        client_address = INADDR_LOOPBACK + (in_addr_t)asked[i].address;
        assert_int_equal(status_of(send_request(served.port, CHAT, asked[i].headers, body)), 200);
        json_t *cached = at(latest.json, "usage.prompt_tokens_details.cached_tokens");
        if (json_integer_value(cached) != (asked[i].hits ? 32 : 0)) fail_msg("in request %d", i);
    }
    stop_serving(&served);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(completions_take_texts_ids_and_batches),
        cmocka_unit_test(a_stream_holds_back_parts_of_characters_and_stop_strings),
        cmocka_unit_test(logprobs_have_the_bits_of_scores),
        cmocka_unit_test(choice_j_has_the_seed_plus_j),
        cmocka_unit_test(reasoning_and_calls_are_the_same_in_a_stream),
        cmocka_unit_test(a_refusal_names_its_field),
        cmocka_unit_test(embeddings_are_the_librarys),
        cmocka_unit_test(reranking_sorts_by_score),
        cmocka_unit_test(a_model_with_no_tokenizer_gives_ids),
        cmocka_unit_test(alternatives_are_no_more_than_the_vocabulary),
        cmocka_unit_test(cached_tokens_do_not_tell_which_guess_of_a_token_is_right),
        cmocka_unit_test(clients_that_differ_share_no_prefix),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
