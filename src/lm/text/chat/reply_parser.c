/* A state machine over single bytes, so that a streamed reply and a whole one parse alike. */
#include "lm/text/chat/reply_parser.h"

#include "base/error.h"

/* Llama 3 may write this before a call. Where it is a special token it gives no text. */
#define PYTHON_TAG "<|python_tag|>"

static bool is_space(char byte) { return byte && strchr(" \t\r\n", byte); }

/* What is held after the white space. */
static span candidate(const reply_parser *parser) {
    return span_from(buffer_span(&parser->held), parser->spaces);
}

static void drop_held(reply_parser *parser) {
    text_truncate(&parser->held, 0);
    parser->spaces = 0;
    memset(&parser->json, 0, sizeof parser->json);
}

static void pass_tag(reply_parser *parser, int state) {
    drop_held(parser);
    parser->state = state;
    parser->after_tag = true;
}

/* What was held is text after all. Line breaks between a tag and the first text belong to the tag.
 */
static void release(reply_parser *parser) {
    bool reasons = parser->state == IN_REASONING;
    bool *has_text = reasons ? &parser->has_reasoning : &parser->has_content;
    span text = buffer_span(&parser->held);
    if (parser->after_tag && !*has_text) text = span_from(text, strspn(text.bytes, "\r\n"));
    span_append(reasons ? &parser->reasoning : &parser->content, text);
    *has_text = true;
    parser->after_tag = false;
    drop_held(parser);
}

static void hold(reply_parser *parser, char byte) {
    text_append(&parser->held, &byte, 1);
    parser->spaces += is_space(byte) && !parser->held.failed && candidate(parser).length == 1;
}

static bool continues(const reply_parser *parser, char byte, const char *tag) {
    span begun = candidate(parser);
    return begun.length < strlen(tag) && span_starts_with(span_of(tag), begun) &&
           tag[begun.length] == byte;
}

/* Passes text on until it has read the tag, which has no "<" but its first. */
static bool reaches(reply_parser *parser, char byte, const char *tag) {
    if (candidate(parser).length && !continues(parser, byte, tag)) release(parser);
    bool is_text = !is_space(byte) && !continues(parser, byte, tag);
    hold(parser, byte);
    if (is_text) release(parser);
    return span_is(candidate(parser), tag);
}

/* Follows strings and braces, if the call is JSON. */
static void scan_call(reply_parser *parser, char byte) {
    __typeof__(parser->json) *json = &parser->json;
    hold(parser, byte);
    json->is_other |= !json->depth && !is_space(byte) && byte != '{';
    if (json->is_other) return;
    if (!json->in_string) json->depth += (size_t)(byte == '{') - (size_t)(byte == '}');
    json->in_string ^= byte == '"' && !json->escaped;
    json->escaped = json->in_string && byte == '\\' && !json->escaped;
}

/* `closing` is the length of the tag that ends what is held. */
static pli_status end_call(reply_parser *parser, size_t closing) {
    bool is_tagged = parser->state == IN_TAGGED_CALL;
    span text = span_from(candidate(parser), is_tagged ? strlen(TOOL_CALL_START) : 0);
    text.length -= closing;
    json_t *call;
    TRY(tool_call_parse(text, is_tagged ? CALLS_TAGGED : CALLS_BARE, parser->format.tools, &call));
    parser->state = IN_CONTENT;
    if (!call) {
        release(parser);
        return PLI_OK;
    }
    pass_tag(parser, IN_CONTENT);
    if (parser->call_count && parser->format.only_first_call) {
        json_decref(call);
        return PLI_OK;
    }
    parser->call_count++;
    if (!parser->calls) parser->calls = json_array();
    return json_array_append_new(parser->calls, call) == 0 ? PLI_OK : mem_fail(text.length);
}

static void take_content(reply_parser *parser, char byte) {
    call_format calls = parser->format.calls;
    bool may_be_bare = calls == CALLS_BARE && !parser->has_content && !candidate(parser).length;
    if (may_be_bare && byte == '{') {
        parser->state = IN_BARE_CALL;
        scan_call(parser, byte);
    } else if (may_be_bare && byte == ';' && parser->call_count) {
        drop_held(parser);
    } else if (calls != CALLS_NONE) {
        if (reaches(parser, byte, TOOL_CALL_START)) parser->state = IN_TAGGED_CALL;
    } else {
        hold(parser, byte);
        if (parser->has_content || !is_space(byte)) release(parser);
    }
}

static void take_first(reply_parser *parser, char byte) {
    bool may_be_tag = continues(parser, byte, REASONING_START) ||
                      (parser->format.calls == CALLS_BARE && continues(parser, byte, PYTHON_TAG));
    if (may_be_tag || (is_space(byte) && !candidate(parser).length)) {
        hold(parser, byte);
        if (span_is(candidate(parser), REASONING_START)) pass_tag(parser, IN_REASONING);
        if (span_is(candidate(parser), PYTHON_TAG)) pass_tag(parser, IN_CONTENT);
        return;
    }
    parser->state = IN_CONTENT;
    take_content(parser, byte);
}

static bool holds_end_of_call(const reply_parser *parser) {
    span held = buffer_span(&parser->held);
    size_t length = strlen(TOOL_CALL_END);
    return !parser->json.in_string && held.length >= length &&
           span_is(span_from(held, held.length - length), TOOL_CALL_END);
}

static pli_status take(reply_parser *parser, char byte) {
    switch (parser->state) {
    case AT_START: take_first(parser, byte); break;
    case IN_CONTENT: take_content(parser, byte); break;
    case IN_REASONING:
        if (reaches(parser, byte, REASONING_END)) pass_tag(parser, IN_CONTENT);
        break;
    case IN_TAGGED_CALL:
        scan_call(parser, byte);
        if (holds_end_of_call(parser)) return end_call(parser, strlen(TOOL_CALL_END));
        break;
    case IN_BARE_CALL:
        scan_call(parser, byte);
        if (!parser->json.depth) return end_call(parser, 0);
        break;
    }
    return PLI_OK;
}

static pli_status status_of(const reply_parser *parser) {
    TRY(buffer_status(&parser->held));
    TRY(buffer_status(&parser->reasoning));
    return buffer_status(&parser->content);
}

pli_status reply_parser_push(reply_parser *parser, span text) {
    if (parser->state == AT_START && parser->format.starts_in_reasoning)
        pass_tag(parser, IN_REASONING);
    for (size_t i = 0; i < text.length; i++) TRY(take(parser, text.bytes[i]));
    return status_of(parser);
}

pli_status reply_parser_finish(reply_parser *parser) {
    /* Models sometimes end their turn in place of the closing tag. */
    if (parser->state == IN_TAGGED_CALL) TRY(end_call(parser, 0));
    if (candidate(parser).length || (parser->spaces && !parser->after_tag)) release(parser);
    return status_of(parser);
}

void reply_parser_free(reply_parser *parser) {
    text_free(&parser->reasoning);
    text_free(&parser->content);
    text_free(&parser->held);
    json_decref(parser->calls);
}
