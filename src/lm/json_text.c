/* Parsing JSON, and naming its values in messages. */
#include "lm/json_text.h"

#include <math.h>
#include <string.h>

size_t json_text_mark_bytes(const char *text, size_t length) {
    return length >= 3 && memcmp(text, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
}

static bool is_utf16(const char *text, size_t length) {
    if (length < 2) return false;
    return memcmp(text, "\xFF\xFE", 2) == 0 || memcmp(text, "\xFE\xFF", 2) == 0 ||
           (text[0] == '\0') != (text[1] == '\0');
}

json_t *json_text_parse(const char *text, size_t length, size_t flags, json_error_t *error) {
    if (is_utf16(text, length)) {
        *error = (json_error_t){.line = 1, .text = "the text looks like UTF-16; save it as UTF-8"};
        return NULL;
    }
    size_t mark = json_text_mark_bytes(text, length);
    return json_parse(text + mark, length - mark, flags | JSON_DECODE_ANY | JSON_DECODE_INT_AS_REAL,
                      error);
}

json_t *json_text_parse_record(const char *text, size_t length, json_error_t *error) {
    size_t flags = JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_REJECT_DUPLICATES;
    json_t *value = json_parse(text, length, flags, error);
    if (value || json_error_code(error) != json_error_numeric_overflow) return value;
    return json_parse(text, length, flags | JSON_DECODE_INT_AS_REAL, error);
}

static int append_to(const char *bytes, size_t length, void *out) {
    text_append(out, bytes, length);
    return 0;
}

/* Not json_dumps, which leaves a key out if it has no memory for it. */
void json_text_print(text_buffer *out, const json_t *value, size_t flags) {
    if (!value || json_dump_callback(value, append_to, out, flags) != 0) out->failed = true;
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
    if (json_is_number(value))
        snprintf(out.text, sizeof out.text, "%.15g", json_number_value(value));
    else if (string && strlen(string) <= LONGEST_QUOTE && !strchr(string, '\n'))
        snprintf(out.text, sizeof out.text, "\"%s\"", string);
    else
        snprintf(out.text, sizeof out.text, "%s", value ? kinds[json_typeof(value)] : "absent");
    return out;
}
