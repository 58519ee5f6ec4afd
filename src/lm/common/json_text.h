/* JSON as people and Python write it, for settings and for records. */
#ifndef PLIANT_LM_COMMON_JSON_TEXT_H
#define PLIANT_LM_COMMON_JSON_TEXT_H

#include "base/json.h"
#include "base/text.h"

/* How many bytes at the start are a UTF-8 byte-order mark: 3 or 0. */
size_t json_text_mark_bytes(const char *text, size_t length);

/* json_parse, after any byte-order mark. Every number is read as a real, since Python's integers
 * have no bound. */
json_t *json_text_parse(const char *text, size_t length, size_t flags, json_error_t *error);

/* Parses a record. Strings may hold NUL, a key may not repeat, and numbers keep the value that they
 * have in Python. Down to the depth of a message's fields, NaN is read as null, since that is how
 * pandas writes a missing value. */
json_t *json_text_parse_record(const char *text, size_t length, json_error_t *error);

/* A number that jansson cannot hold is parsed as an object with one reserved key. For such a value
 * this returns the digits of an integer beyond 64 bits, "Infinity", "-Infinity" or "NaN". For any
 * other value it returns NULL. */
const char *json_text_exact_number(const json_t *value);

/* Unlike json_is_object, this is false for such a number. */
static inline bool json_text_is_object(const json_t *json) {
    return json_is_object(json) && !json_text_exact_number(json);
}

/* Appends a value. A NULL value counts as a failed allocation. */
void json_text_print(text_buffer *out, const json_t *value, size_t flags);

/* Appends a JSON string. Bytes that are not UTF-8 become U+FFFD. */
void json_text_quote(text_buffer *out, const char *text, size_t length);

/* False unless the value is a whole number that fits. */
bool json_text_int32(const json_t *value, int32_t *number);

typedef struct {
    char text[64];
} json_description;

/* A value in a few words, for a message. */
json_description json_text_describe(const json_t *value);

#endif
