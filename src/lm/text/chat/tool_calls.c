/* Reading a tool call. Values keep the model's own spelling, so that no number is rounded. */
#include "lm/text/chat/tool_calls.h"

#include "lm/common/json_text.h"
#include "lm/common/words.h"
#include "lm/text/chat/messages.h"

/* ---- Which format a template has ---- */

#define TRIAL_START                                                                             \
    "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"listed_0\", "             \
    "\"description\": \"d\", \"parameters\": {\"type\": \"object\", \"properties\": {\"key\": " \
    "{\"type\": \"string\", \"description\": \"d\"}}}}}], \"messages\": [{\"role\": \"user\", " \
    "\"content\": \"Hi\"}"
#define TRIAL_CALL                                                                             \
    ", {\"role\": \"assistant\", \"content\": \"\", \"tool_calls\": [{\"id\": \"123456789\", " \
    "\"type\": \"function\", \"function\": {\"name\": \"called_0\", \"arguments\": {\"key\": " \
    "\"v\"}}}]}, {\"role\": \"tool\", \"tool_call_id\": \"123456789\", \"content\": \"r\"}"

static void remove_spaces(char *text) {
    char *end = text;
    for (; *text; text++)
        if (*text != ' ' && *text != '\n') *end++ = *text;
    *end = '\0';
}

static call_format format_in(const char *trial) {
    if (!strstr(trial, "listed_0")) return CALLS_NONE;
    if (!strstr(trial, "called_0"))
        return strstr(trial, TOOL_CALL_START) ? CALLS_TAGGED : CALLS_BARE;
    if (strstr(trial, TOOL_CALL_START "{\"name\":\"called_0\"") ||
        strstr(trial, TOOL_CALL_START "{\"arguments\":{\"key\"") ||
        strstr(trial, TOOL_CALL_START "<function=called_0>"))
        return CALLS_TAGGED;
    return strstr(trial, "{\"name\":\"called_0\",\"parameters\"") ? CALLS_BARE : CALLS_UNKNOWN;
}

pli_status tool_support_find(const pli_tokenizer *tokenizer, tool_support *support) {
    static const char *const trials[] = {TRIAL_START TRIAL_CALL "]}", TRIAL_START "]}"};
    *support = (tool_support){0};
    char *text = NULL;
    for (int i = 0; i < COUNT_OF(trials) && !text; i++) {
        text = pli_tokenizer_render_chat(tokenizer, trials[i], true, NULL);
        if (!text && pli_last_status() == PLI_ERROR_MEMORY) return PLI_ERROR_MEMORY;
    }
    if (!text) return PLI_OK;
    remove_spaces(text);
    *support = (tool_support){format_in(text), strstr(text, "called_0") != NULL};
    pli_text_free(text);
    return PLI_OK;
}

/* ---- Reading ---- */

/* A syntax error leaves the status PLI_OK. */
typedef struct {
    span rest;
    pli_status status;
} call_reader;

/* Moves past white space, and then past `wanted` if that comes next. */
static bool take(call_reader *reader, const char *wanted) {
    while (reader->rest.length && *reader->rest.bytes && strchr(" \t\r\n", *reader->rest.bytes))
        reader->rest = span_from(reader->rest, 1);
    if (!span_starts_with(reader->rest, span_of(wanted))) return false;
    reader->rest = span_from(reader->rest, strlen(wanted));
    return true;
}

static bool take_until(call_reader *reader, const char *end, span *taken) {
    const char *at = memmem(reader->rest.bytes, reader->rest.length, end, strlen(end));
    if (!at) return false;
    *taken = (span){reader->rest.bytes, (size_t)(at - reader->rest.bytes)};
    reader->rest = span_from(reader->rest, taken->length + strlen(end));
    return true;
}

static bool is_at_end(call_reader *reader) { return take(reader, "") && !reader->rest.length; }

static json_t *parse(call_reader *reader, span text, size_t flags, json_error_t *error) {
    flags |= JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL | JSON_ALLOW_NUL;
    json_t *value = json_parse(text.bytes, text.length, flags, error);
    if (!value && reader->status == PLI_OK) reader->status = json_had_memory(error);
    return value;
}

/* The next JSON value, and its spelling. NULL if there is none. */
static json_t *take_value(call_reader *reader, span *spelling) {
    json_error_t error;
    take(reader, "");
    json_t *value = parse(reader, reader->rest, JSON_DISABLE_EOF_CHECK, &error);
    size_t length = value ? (size_t)error.position : 0;
    *spelling = (span){reader->rest.bytes, length};
    reader->rest = span_from(reader->rest, length);
    return value;
}

/* The JSON type of a whole text, or -1. */
static int type_of(call_reader *reader, span text) {
    json_error_t error;
    if (memchr(text.bytes, '\0', text.length)) return -1; /* jansson would skip one after a word */
    json_t *value = parse(reader, text, 0, &error);
    int type = value ? (int)json_typeof(value) : -1;
    json_decref(value);
    return type;
}

static const json_t *tool_named(const json_t *tools, span name) {
    for (size_t i = 0; i < json_array_size(tools); i++) {
        const json_t *function = tool_call_function(json_array_get(tools, i));
        const json_t *its = json_object_get(function, "name");
        if (json_is_string(its) && json_string_length(its) == name.length &&
            span_starts_with(span_of_json(its), name))
            return function;
    }
    return NULL;
}

/* ---- {"name": NAME, "arguments": {...}} ---- */

static bool read_member(call_reader *reader, text_buffer *name, text_buffer *arguments) {
    span spelling;
    json_t *key = take_value(reader, &spelling);
    json_t *value = json_is_string(key) && take(reader, ":") ? take_value(reader, &spelling) : NULL;
    bool is_name = value && span_is(span_of_json(key), "name");
    bool is_arguments = value && span_among(span_of_json(key), "arguments parameters");
    if (is_name || is_arguments) {
        text_buffer *out = is_name ? name : arguments;
        text_truncate(out, 0);
        span_append(out, json_is_string(value) ? span_of_json(value) : spelling);
    }
    bool is_valid = value && (!is_name || json_is_string(value));
    json_decref(key);
    json_decref(value);
    return is_valid;
}

static bool read_object(call_reader *reader, text_buffer *name, text_buffer *arguments) {
    do {
        if (!read_member(reader, name, arguments)) return false;
    } while (take(reader, ","));
    return take(reader, "}");
}

/* ---- <function=NAME> <parameter=KEY> VALUE </parameter> </function> ---- */

static bool schema_allows(const json_t *schema, const char *type) {
    static const char *const lists[] = {"type", "anyOf", "oneOf"};
    if (json_is_string(schema)) return span_is(span_of_json(schema), type);
    bool allows = false;
    for (size_t i = 0; i < json_array_size(schema); i++)
        allows |= schema_allows(json_array_get(schema, i), type);
    for (int i = 0; json_is_object(schema) && i < COUNT_OF(lists); i++)
        allows |= schema_allows(json_object_get(schema, lists[i]), type);
    return allows;
}

/* Strings have no quotes in this format, so only the schema tells "1" from 1. */
static void add_value(call_reader *reader, span text, const json_t *schema, text_buffer *out) {
    text = span_from(text, text.length && *text.bytes == '\n');
    text.length -= text.length && text.bytes[text.length - 1] == '\n';
    span json = span_trim(text, TRIM_BOTH);
    json = span_is(json, "True")    ? span_of("true")
           : span_is(json, "False") ? span_of("false")
           : span_is(json, "None")  ? span_of("null")
                                    : json;
    int type = type_of(reader, json);
    if (type >= 0 &&
        (!schema_allows(schema, "string") || (type == JSON_NULL && schema_allows(schema, "null"))))
        span_append(out, json);
    else
        json_text_quote(out, text.bytes, text.length);
}

static bool read_function(call_reader *reader, const json_t *tools, text_buffer *name,
                          text_buffer *arguments) {
    span called, key, value;
    if (!take_until(reader, ">", &called)) return false;
    span_append(name, called);
    const json_t *parameters = json_object_get(tool_named(tools, called), "parameters");
    const json_t *schemas = json_object_get(parameters, "properties");
    text_buffer key_string = {0};
    text_add(arguments, "{");
    for (const char *comma = ""; take(reader, "<parameter="); comma = ", ") {
        if (!take_until(reader, ">", &key) || !take_until(reader, "</parameter>", &value)) {
            reader->rest.length = 0;
            break;
        }
        text_add(arguments, comma);
        json_text_quote(arguments, key.bytes, key.length);
        text_add(arguments, ": ");
        text_truncate(&key_string, 0);
        span_append(&key_string, key);
        add_value(reader, value, json_object_get(schemas, text_string(&key_string)), arguments);
    }
    text_add(arguments, "}");
    arguments->failed |= key_string.failed;
    text_free(&key_string);
    return take(reader, "</function>");
}

pli_status tool_call_parse(span text, call_format format, const json_t *tools, json_t **call) {
    call_reader reader = {text, PLI_OK};
    text_buffer name = {0}, arguments = {0};
    bool is_call = take(&reader, "{") ? read_object(&reader, &name, &arguments)
                                      : take(&reader, "<function=") &&
                                            read_function(&reader, tools, &name, &arguments);
    if (format == CALLS_TAGGED && !arguments.length) text_add(&arguments, "{}");
    is_call = is_call && is_at_end(&reader) && name.length &&
              type_of(&reader, buffer_span(&arguments)) == JSON_OBJECT &&
              (format == CALLS_TAGGED || tool_named(tools, buffer_span(&name)));
    bool failed = reader.status != PLI_OK || name.failed || arguments.failed;
    *call = is_call && !failed ? json_pack("{ss% ss%}", "name", name.bytes, name.length,
                                           "arguments", arguments.bytes, arguments.length)
                               : NULL;
    text_free(&name);
    text_free(&arguments);
    return failed || (is_call && !*call) ? mem_fail(text.length) : PLI_OK;
}
