/* Values, which behave as Python's do. Only a namespace ever changes. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_VALUE_H
#define PLIANT_LM_TEXT_TEMPLATE_VALUE_H

#include "lm/text/template/work.h"

#include <jansson.h>

typedef enum {
    VALUE_UNDEFINED,
    VALUE_NONE,
    VALUE_BOOL,
    VALUE_INTEGER,
    VALUE_REAL,
    VALUE_TEXT,
    VALUE_LIST,
    VALUE_DICT,
    VALUE_NAMESPACE,
    VALUE_MACRO,
    VALUE_FUNCTION,
} value_kind;

typedef struct sequence sequence;

typedef struct {
    value_kind kind;
    bool markup; /* of a string that is `safe`: adding another to it escapes that as HTML */
    union {
        int64_t integer; /* also of a bool */
        struct {
            double real;
            const char *digits; /* of an integer beyond 64 bits, for which `real` stands in */
        };
        span text;       /* also the name of a function, or of what is undefined */
        sequence *items; /* of a dict or a namespace, keys and values in turn */
        struct {
            const struct syntax *definition;
            struct scope *scope;
        } macro;
    };
} value;

struct sequence {
    value *at;
    size_t count, capacity;
    bool tuple;
    bool joiner;     /* a namespace that can be called */
    bool lazy;       /* a generator, which is true even if it is empty */
    int64_t message; /* for one of the chat's messages, its index plus 1 */
};

static inline value value_bool(bool truth) { return (value){VALUE_BOOL, .integer = truth}; }
static inline value value_integer(int64_t n) { return (value){VALUE_INTEGER, .integer = n}; }
static inline value value_real(double real) { return (value){VALUE_REAL, .real = real}; }
static inline value value_text(span text) { return (value){VALUE_TEXT, .text = text}; }
static inline value value_undefined(span name) { return (value){VALUE_UNDEFINED, .text = name}; }
static inline bool value_is_whole(value v) {
    return v.kind == VALUE_BOOL || v.kind == VALUE_INTEGER;
}
static inline bool value_is_huge(value v) { return v.kind == VALUE_REAL && v.digits; }
static inline bool value_is_number(value v) { return value_is_whole(v) || v.kind == VALUE_REAL; }
static inline bool value_is_absent(value v) { return v.kind <= VALUE_NONE; }
static inline double value_number(value v) {
    return v.kind == VALUE_REAL ? v.real : (double)v.integer;
}

/* ---- value.c ---- */

value value_empty(work *self, value_kind kind);
void value_push(work *self, value list, value item);
value value_pair(work *self, value first, value second);
value value_from_json(work *self, json_t *json);
value value_parse_number(span text); /* undefined if it is none */

/* Of a dict or a namespace. NULL if the key is absent. */
value *value_find(work *self, value dict, value key);
void value_put(work *self, value dict, value key, value item);

bool value_is_true(value v);
bool value_equals(work *self, value a, value b);
int value_compare(work *self, value a, value b);

/* What a loop goes over: items, keys or characters. */
const sequence *value_iterate(work *self, value v);
value value_entries(work *self, value dict); /* a list of pairs */
value value_item(work *self, value object, value key);
value value_slice(work *self, value object, value start, value stop, value step);

/* Fails, saying that `action` cannot take this value. */
_Noreturn void value_refuse(work *self, const char *action, value v);
span value_expect_text(work *self, value v);
int64_t value_expect_integer(work *self, value v);

/* ---- operators.c ---- */

value value_operate(work *self, span sign, value a, value b);

/* ---- print.c ---- */

span value_string(work *self, value v);

typedef struct {
    bool ascii, sorted;
    span indent; /* has no bytes for one line */
    span comma, colon;
} json_style;

span value_json(work *self, value v, const json_style *style);

/* ---- Calls: filters.c, methods.c and functions.c ---- */

typedef struct {
    sequence positional;
    value named; /* a dict */
} call_arguments;

/* Undefined if it was not given. */
value call_argument(work *self, const call_arguments *given, size_t position, const char *name);

value call_filter(work *self, span name, value subject, const call_arguments *given);
bool call_test(work *self, span name, value subject, const call_arguments *given);
value call_method(work *self, span name, value object, const call_arguments *given);
value call_function(work *self, span name, const call_arguments *given);

value split_lines(work *self, span text);

/* ---- format.c ---- */

span format_percent(work *self, span text, value given);
span format_braces(work *self, span text, const call_arguments *given);
value format_indent(work *self, value subject, const call_arguments *given);
value format_escape(work *self, value subject);

#define FUNCTION_NAMES "namespace dict range raise_exception strftime_now cycler joiner lipsum"

/* A stable sort of `items`, by the key at the same place in `keys`. */
value sort_by_keys(work *self, const sequence *items, const sequence *keys, bool reverse);

#endif
