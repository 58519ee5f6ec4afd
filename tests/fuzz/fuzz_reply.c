/* An assistant's reply parses the same whole and streamed, and each call's arguments are JSON. */
#include "fuzz/fuzzing.h"
#include "lm/common/json_text.h"
#include "lm/common/unicode.h"
#include "lm/text/chat/reply_parser.h"

#define TOOLS \
    "[{\"name\": \"f\", \"parameters\": {\"properties\": {\"s\": {\"type\": \"string\"}}}}]"

static bool is_whole(const text_buffer *text) {
    return utf8_valid_length(buffer_span(text)) == text->length;
}

static bool are_equal(span a, span b) { return a.length == b.length && span_starts_with(a, b); }

static void check_calls(const json_t *calls) {
    for (size_t i = 0; i < json_array_size(calls); i++) {
        const json_t *text = json_object_get(json_array_get(calls, i), "arguments");
        json_t *arguments = json_text_parse(json_string_value(text), json_string_length(text),
                                            JSON_ALLOW_NUL, &(json_error_t){0});
        REQUIRE(json_is_object(arguments));
        json_decref(arguments);
    }
}

static void check(span text, reply_format format) {
    reply_parser whole = {.format = format}, streamed = {.format = format};
    REQUIRE(reply_parser_push(&whole, text) == PLI_OK && reply_parser_finish(&whole) == PLI_OK);
    for (size_t at = 0, width; at < text.length; at += width) {
        width = utf8_width(text.bytes[at]);
        REQUIRE(reply_parser_push(&streamed, (span){text.bytes + at, width}) == PLI_OK);
    }
    REQUIRE(reply_parser_finish(&streamed) == PLI_OK);
    REQUIRE(is_whole(&whole.content) && is_whole(&whole.reasoning));
    REQUIRE(are_equal(buffer_span(&whole.content), buffer_span(&streamed.content)));
    REQUIRE(are_equal(buffer_span(&whole.reasoning), buffer_span(&streamed.reasoning)));
    REQUIRE(whole.calls ? json_equal(whole.calls, streamed.calls) : !streamed.calls);
    check_calls(whole.calls);
    bool has_tag =
        memmem(text.bytes, text.length, "k>", 2) || memmem(text.bytes, text.length, "|>", 2);
    if (!whole.calls && !has_tag && !format.starts_in_reasoning)
        REQUIRE(are_equal(buffer_span(&whole.content), text));
    reply_parser_free(&whole);
    reply_parser_free(&streamed);
}

/* A second part holds the tools. */
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length) {
    span text = {(const char *)bytes, length}, json = second_part(&text, span_of(TOOLS));
    text.length = utf8_valid_length(text);
    json_t *tools = json_text_parse_record(json.bytes, json.length, &(json_error_t){0});
    check(text, (reply_format){.calls = CALLS_NONE});
    check(text, (reply_format){.calls = CALLS_BARE, .tools = tools});
    check(text, (reply_format){.calls = CALLS_TAGGED, .tools = tools});
    check(text, (reply_format){.calls = CALLS_TAGGED, .tools = tools, .starts_in_reasoning = true});
    json_decref(tools);
    return 0;
}
