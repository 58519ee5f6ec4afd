/* Parsing JSON, and naming its values in messages. */
#include "lm/common/json_text.h"

#include "lm/common/unicode.h"

#include <math.h>
#include <string.h>

size_t json_text_mark_bytes(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

json_t *json_text_parse(const char *text, size_t length, size_t flags, json_error_t *error) {
    size_t mark = json_text_mark_bytes(text, length);
    return json_parse(text + mark, length - mark, flags | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL,
                      error);
}

/* The key that marks an exact number. It is a noncharacter, which Unicode reserves for a program's
 * own use. */
#define EXACT_KEY "\xEF\xB7\x90"

/* NaN means a missing value down to the depth of a message's fields: record, list, message. */
enum { DEEPEST_MISSING_VALUE = 3 };

/* If jansson cannot hold the number, returns how Python's JSON spells it, and else a NULL span. */
static span exact_spelling(span word) {
    if (span_is(word, "NaN") || span_is(word, "Infinity") || span_is(word, "-Infinity"))
        return word;
    json_error_t error;
    json_t *number = json_parse(word.bytes, word.length, JSON_DECODE_ANY, &error);
    json_decref(number);
    if (number || json_error_code(&error) != json_error_numeric_overflow ||
        (size_t)error.position != word.length)
        return (span){0};
    for (size_t i = 0; i < word.length; i++)
        if (strchr(".eE", word.bytes[i]))
            return span_of(*word.bytes == '-' ? "-Infinity" : "Infinity");
    return word;
}

/* The length of the string, the word or the one other character that the text starts with. */
static size_t token_length(span text) {
    size_t length = 0;
    if (*text.bytes == '"') {
        for (length = 1; length < text.length && text.bytes[length] != '"'; length++)
            length += text.bytes[length] == '\\';
        return length < text.length ? length + 1 : text.length;
    }
    while (length < text.length && !strchr("\"[]{},: \t\r\n", text.bytes[length])) length++;
    return length ? length : 1;
}

static void respell_numbers(span text, text_buffer *out) {
    for (int64_t depth = 0; text.length;) {
        span token = {text.bytes, token_length(text)};
        char first = *token.bytes;
        span exact = first && strchr("-0123456789NI", first) ? exact_spelling(token) : (span){0};
        depth += (first == '{' || first == '[') - (first == '}' || first == ']');
        if (span_is(token, "NaN") && depth <= DEEPEST_MISSING_VALUE) {
            text_add(out, "null");
        } else if (exact.bytes) {
            text_add(out, "{\"" EXACT_KEY "\":\"");
            span_append(out, exact);
            text_add(out, "\"}");
        } else {
            span_append(out, token);
        }
        text = span_from(text, token.length);
    }
}

json_t *json_text_parse_record(const char *text, size_t length, json_error_t *error) {
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES;
    json_t *value = json_parse(text, length, flags, error);
    if (value || !error->text[0]) return value;
    text_buffer respelt = {0};
    respell_numbers((span){text, length}, &respelt);
    if (respelt.failed)
        *error = (json_error_t){0};
    else
        value = json_parse(text_string(&respelt), respelt.length, flags, error);
    text_free(&respelt);
    return value;
}

const char *json_text_exact_number(const json_t *value) {
    const char *text = json_string_value(json_object_get(value, EXACT_KEY));
    if (!text || json_object_size(value) != 1) return NULL;
    const char *size = text + (*text == '-');
    bool is_whole = *size && !size[strspn(size, "0123456789")];
    return is_whole || strcmp(size, "Infinity") == 0 || strcmp(text, "NaN") == 0 ? text : NULL;
}

static int append_to(const char *bytes, size_t length, void *out) {
    text_append(out, bytes, length);
    return 0;
}

/* json_dumps will not do, as it silently leaves a key out if memory runs out. */
void json_text_print(text_buffer *out, const json_t *value, size_t flags) {
    if (!value || json_dump_callback(value, append_to, out, flags) != 0) out->failed = true;
}

void json_text_quote(text_buffer *out, const char *text, size_t length) {
    text_buffer valid = {0};
    for (span rest = {text, length}; rest.length;) {
        size_t good = utf8_valid_length(rest);
        text_append(&valid, rest.bytes, good);
        if (good < rest.length) utf8_append(&valid, 0xFFFD), good++;
        rest = span_from(rest, good);
    }
    json_t *string = valid.failed ? NULL : json_stringn_nocheck(text_string(&valid), valid.length);
    json_text_print(out, string, JSON_ENCODE_ANY);
    json_decref(string);
    text_free(&valid);
}

bool json_text_int32(const json_t *value, int32_t *number) {
    double real = json_number_value(value);
    if (!json_is_number(value) || real != floor(real) || real < INT32_MIN || real > INT32_MAX)
        return false;
    *number = (int32_t)real;
    return true;
}

json_description json_text_describe(const json_t *value) {
    enum { LONGEST_QUOTE = 40 };
    static const char *const kinds[] = {
        [JSON_OBJECT] = "an object", [JSON_ARRAY] = "a list", [JSON_STRING] = "a string",
        [JSON_TRUE] = "true",        [JSON_FALSE] = "false",  [JSON_NULL] = "null"};
    json_description out;
    const char *string = json_string_value(value);
    if (json_text_exact_number(value))
        snprintf(out.text, sizeof out.text, "%s", json_text_exact_number(value));
    else if (json_is_number(value))
        snprintf(out.text, sizeof out.text, "%.15g", json_number_value(value));
    else if (string && strlen(string) <= LONGEST_QUOTE && !strchr(string, '\n'))
        snprintf(out.text, sizeof out.text, "\"%s\"", string);
    else
        snprintf(out.text, sizeof out.text, "%s", value ? kinds[json_typeof(value)] : "absent");
    return out;
}
