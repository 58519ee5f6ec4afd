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

/* For a record: it may hold NUL but no key twice, and numbers stay what they are in Python. Down to
 * the depth of a message's fields, NaN is how pandas writes a missing value, and is read as null.
 */
json_t *json_text_parse_record(const char *text, size_t length, json_error_t *error);

/* A record's number that jansson cannot hold is an object with one reserved key. For such a value
 * this gives the digits of an integer beyond 64 bits, "Infinity", "-Infinity" or "NaN", and for any
 * other NULL. */
const char *json_text_exact_number(const json_t *value);

/* Appends a value. NULL stands for one that memory ran out for. */
void json_text_print(text_buffer *out, const json_t *value, size_t flags);

/* False unless the value is a whole number that fits. */
bool json_text_int32(const json_t *value, int32_t *number);

typedef struct {
    char text[64];
} json_description;

/* A value in a few words, for a message. */
json_description json_text_describe(const json_t *value);

#endif
