/* Values, which behave as Python's do. Only a namespace ever changes. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_VALUE_H
#define PLIANT_LM_TEXT_TEMPLATE_VALUE_H

#include "lm/text/template/state.h"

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
    bool markup; /* The string is `safe`, so a string that is added to it gets HTML escapes. */
    union {
        int64_t integer; /* also a bool's value */
        struct {
            double real;
            const char *digits; /* an integer beyond 64 bits, which `real` approximates */
        };
        span text;       /* also the name of a function, or of an undefined value */
        sequence *items; /* In a dict or a namespace, keys and values alternate. */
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
static inline bool value_is_integral(value v) {
    return v.kind == VALUE_BOOL || v.kind == VALUE_INTEGER;
}
static inline bool value_is_big_integer(value v) { return v.kind == VALUE_REAL && v.digits; }
static inline bool value_is_number(value v) { return value_is_integral(v) || v.kind == VALUE_REAL; }
static inline bool value_is_absent(value v) { return v.kind <= VALUE_NONE; }
static inline double value_number(value v) {
    return v.kind == VALUE_REAL ? v.real : (double)v.integer;
}

/* ---- value.c ---- */

value value_empty(jinja_state *state, value_kind kind);
void value_push(jinja_state *state, value list, value item);
value value_pair(jinja_state *state, value first, value second);
value value_from_json(jinja_state *state, json_t *json);
value value_parse_number(span text); /* undefined if the text is not a number */

/* Looks a key up in a dict or a namespace, and returns NULL if it is absent. */
value *value_find(jinja_state *state, value dict, value key);
void value_put(jinja_state *state, value dict, value key, value item);

bool value_is_true(value v);
bool value_equals(jinja_state *state, value a, value b);
int value_compare(jinja_state *state, value a, value b);

/* What a loop goes over: items, keys or characters. */
const sequence *value_iterate(jinja_state *state, value v);
value value_entries(jinja_state *state, value dict); /* a list of pairs */
value value_item(jinja_state *state, value object, value key);
value value_slice(jinja_state *state, value object, value start, value stop, value step);

/* Fails, saying that `action` cannot take this value. */
_Noreturn void value_refuse(jinja_state *state, const char *action, value v);
span value_expect_text(jinja_state *state, value v);
int64_t value_expect_integer(jinja_state *state, value v);

/* ---- operators.c ---- */

value value_operate(jinja_state *state, span symbol, value a, value b);

/* ---- print.c ---- */

span value_string(jinja_state *state, value v);

typedef struct {
    bool ascii, sorted;
    span indent; /* With NULL bytes, the output is one line. */
    span comma, colon;
} json_style;

span value_json(jinja_state *state, value v, const json_style *style);

/* ---- Calls: filters.c, methods.c and functions.c ---- */

typedef struct {
    sequence positional;
    value named; /* a dict */
} call_arguments;

/* Finds an argument by position or by name. It is undefined if it was not given. */
value call_argument(jinja_state *state, const call_arguments *given, size_t position,
                    const char *name);

value call_filter(jinja_state *state, span name, value subject, const call_arguments *given);
bool call_test(jinja_state *state, span name, value subject, const call_arguments *given);
value call_method(jinja_state *state, span name, value object, const call_arguments *given);
value call_function(jinja_state *state, span name, const call_arguments *given);

value split_lines(jinja_state *state, span text);

/* ---- format.c ---- */

span format_percent(jinja_state *state, span text, value given);
span format_braces(jinja_state *state, span text, const call_arguments *given);
value format_indent(jinja_state *state, value subject, const call_arguments *given);
value format_escape(jinja_state *state, value subject);

#define FUNCTION_NAMES "namespace dict range raise_exception strftime_now cycler joiner lipsum"

/* A stable sort of `items`, by the key at the same place in `keys`. */
value sort_by_keys(jinja_state *state, const sequence *items, const sequence *keys, bool reverse);

#endif
