/* Reasoning and tool calls in what an assistant writes, whole and piece by piece. */
#include "lm/common/unicode.h"
#include "lm/text/chat/reply_parser.h"
#include "support/testing.h"

static const char tools_json[] =
    "[{\"type\": \"function\", \"function\": {\"name\": \"f\", \"parameters\": {\"properties\": {"
    "\"s\": {\"type\": \"string\"}, \"n\": {\"type\": \"integer\"}, \"b\": {\"type\": \"boolean\"},"
    "\"o\": {\"anyOf\": [{\"type\": \"string\"}, {\"type\": \"null\"}]}}}}}]";

/* Both texts have ' for ". `wanted` is REASONING|CONTENT, and |NAME ARGUMENTS for each call. */
typedef struct {
    const char *text, *wanted;
} reply_case;

static void add_with_quotes(text_buffer *out, const char *text) {
    for (; *text; text++) text_append(out, *text == '\'' ? "\"" : text, 1);
}

static void describe(const reply_parser *parser, text_buffer *out) {
    text_printf(out, "%s|%s", text_string(&parser->reasoning), text_string(&parser->content));
    for (size_t i = 0; i < json_array_size(parser->calls); i++) {
        const json_t *call = json_array_get(parser->calls, i);
        text_printf(out, "|%s %s", json_string_value(json_object_get(call, "name")),
                    json_string_value(json_object_get(call, "arguments")));
    }
}

/* Each text is cut in two at each of its characters. */
static void assert_parses(reply_format format, const reply_case *cases, int count) {
    json_t *tools = json_loads(tools_json, 0, NULL);
    format.tools = tools;
    for (const reply_case *each = cases; each < cases + count; each++) {
        text_buffer text = {0}, wanted = {0};
        add_with_quotes(&text, each->text);
        add_with_quotes(&wanted, each->wanted);
        for (size_t cut = 0; cut <= text.length; cut += utf8_width(text_string(&text)[cut])) {
            reply_parser parser = {.format = format};
            text_buffer found = {0};
            assert_ok(reply_parser_push(&parser, (span){text.bytes, cut}));
            assert_ok(reply_parser_push(&parser, span_from(buffer_span(&text), cut)));
            assert_ok(reply_parser_finish(&parser));
            describe(&parser, &found);
            assert_string_equal(found.bytes, wanted.bytes);
            text_free(&found);
            reply_parser_free(&parser);
        }
        text_free(&text);
        text_free(&wanted);
    }
    json_decref(tools);
}

#define ASSERT_PARSES(cases, ...) assert_parses((reply_format){__VA_ARGS__}, cases, COUNT_OF(cases))
#define TAGGED(text) "<tool_call>\n" text "\n</tool_call>"
#define CALL "{'name': 'f', 'arguments': {'n': 1}}"
#define UNCHANGED(text) \
    { text, "|" text }

TEST(reasoning_comes_only_first) {
    static const reply_case cases[] = {
        {"<think>\nso é\n\nyes\n</think>\n\n  Hi \n", "so é\n\nyes|  Hi \n"},
        {"\n<think></think>\n\n", "|"},
        {"<think>a </thin</think>b</think>", "a </thin|b</think>"},
        {"<think>cut </th", "cut </th|"},
        UNCHANGED(""),
        UNCHANGED(" \n"),
        UNCHANGED("\n <thin"),
        UNCHANGED("\n<<think>a</think>"),
        UNCHANGED("a <think>b</think>"),
        UNCHANGED(TAGGED(CALL)),
    };
    ASSERT_PARSES(cases, .calls = CALLS_NONE);
    static const reply_case begun[] = {{"so\n</think>\n\nHi", "so|Hi"}, {"so", "so|"}};
    ASSERT_PARSES(begun, .starts_in_reasoning = true);
}

TEST(tagged_calls_are_json) {
    static const reply_case cases[] = {
        {TAGGED(CALL), "||f {'n': 1}"},
        {"<think>\n" TAGGED(CALL) "</think>\n\nSo\n" TAGGED(CALL) "\n" TAGGED("{'name':'g'}") "\n",
         TAGGED(CALL) "|So|f {'n': 1}|g {}"},
        {"a" TAGGED(CALL) "\nb", "|a\nb|f {'n': 1}"},
        {TAGGED("{'arguments': {'x': 0.1, 'y': 123456789012345678901234}, 'id': 1, 'name': 'f'}"),
         "||f {'x': 0.1, 'y': 123456789012345678901234}"},
        {TAGGED("{'name': 'f', 'arguments': {'s': '\\'</tool_call>}\\\\'}}"),
         "||f {'s': '\\'</tool_call>}\\\\'}"},
        {TAGGED("{'name': 'f', 'arguments': '{\\'n\\': 1}'}"), "||f {'n': 1}"},
        {"<tool_call>" CALL, "||f {'n': 1}"},
        {TAGGED("nothing's") TAGGED(CALL), "|" TAGGED("nothing's") "|f {'n': 1}"},
        UNCHANGED("a \n<tool_call>\n{'name': 'f', 'argu"),
        UNCHANGED(TAGGED("{'name': 1}")),
        UNCHANGED(TAGGED("{'name': 'f', 'arguments': [1]}")),
        UNCHANGED(TAGGED(CALL " and more")),
        UNCHANGED("1 < 2 <tool_"),
        UNCHANGED(CALL),
    };
    ASSERT_PARSES(cases, .calls = CALLS_TAGGED);
    static const reply_case two[] = {{TAGGED(CALL) TAGGED("{'name': 'g'}"), "||f {'n': 1}"}};
    ASSERT_PARSES(two, .calls = CALLS_TAGGED, .only_first_call = true);
}

#define FUNCTION(parameters) TAGGED("<function=f>\n" parameters "</function>")
#define PARAMETER(key, value) "<parameter=" key ">\n" value "\n</parameter>\n"

TEST(the_schema_gives_parameters_their_types) {
    static const reply_case cases[] = {
        {FUNCTION(""), "||f {}"},
        {FUNCTION(PARAMETER("s", "12") PARAMETER("n", "12") PARAMETER("b", "True")),
         "||f {'s': '12', 'n': 12, 'b': true}"},
        {FUNCTION(PARAMETER("s", " a'\n") PARAMETER("o", "None") PARAMETER("x", "[1, {}]")),
         "||f {'s': ' a\\'\\n', 'o': null, 'x': [1, {}]}"},
        {FUNCTION(PARAMETER("n", "many") PARAMETER("o", "1")), "||f {'n': 'many', 'o': '1'}"},
        UNCHANGED(FUNCTION("<parameter=n>\n1\n")),
    };
    ASSERT_PARSES(cases, .calls = CALLS_TAGGED);
}

#define BARE "{'name': 'f', 'parameters': {'s': '}'}}"

TEST(bare_calls_start_the_answer_and_name_a_tool) {
    static const reply_case cases[] = {
        {BARE, "||f {'s': '}'}"},
        {"<|python_tag|>" BARE "; " BARE "\n", "||f {'s': '}'}|f {'s': '}'}"},
        {"\n{'type': 'function', 'name': 'f', 'parameters': {}}\nDone", "|Done|f {}"},
        UNCHANGED("{'name': 'g', 'parameters': {}}"),
        UNCHANGED("{'name': 'f'} " BARE),
        UNCHANGED("Use " BARE),
        UNCHANGED(" {'name': 'f', 'para"),
        UNCHANGED(";{}"),
    };
    ASSERT_PARSES(cases, .calls = CALLS_BARE);
}

TEST(text_is_held_only_while_it_may_be_a_tag) {
    reply_parser parser = {.format.calls = CALLS_TAGGED};
    assert_ok(reply_parser_push(&parser, span_of("<think>a</")));
    assert_string_equal(text_string(&parser.reasoning), "a");
    assert_ok(reply_parser_push(&parser, span_of("think>b <to")));
    assert_string_equal(text_string(&parser.content), "b");
    assert_ok(reply_parser_push(&parser, span_of("p")));
    assert_string_equal(text_string(&parser.content), "b <top");
    reply_parser_free(&parser);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(reasoning_comes_only_first),
        cmocka_unit_test(tagged_calls_are_json),
        cmocka_unit_test(the_schema_gives_parameters_their_types),
        cmocka_unit_test(bare_calls_start_the_answer_and_name_a_tool),
        cmocka_unit_test(text_is_held_only_while_it_may_be_a_tag),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
