/* The filters of `|`. */
#include "lm/common/unicode.h"
#include "lm/text/template/value.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    jinja_state *state;
    span name;
    value subject;
    const call_arguments *given;
} filter_call;

static value argument(const filter_call *call, size_t position, const char *name) {
    return call_argument(call->state, call->given, position, name);
}

static bool flag(const filter_call *call, size_t position, const char *name) {
    return value_is_true(argument(call, position, name));
}

static call_arguments arguments_after(const filter_call *call, size_t count) {
    call_arguments rest = *call->given;
    if (count > rest.positional.count) count = rest.positional.count;
    if (count) rest.positional.at += count;
    rest.positional.count -= count;
    return rest;
}

/* Follows a path such as "function.name". With no path it gives the item. */
static value attribute_of(jinja_state *state, value item, value path) {
    if (value_is_absent(path)) return item;
    if (path.kind != VALUE_TEXT) return value_item(state, item, path);
    for (span rest = path.text;;) {
        const char *dot = memchr(rest.bytes, '.', rest.length);
        span part = {rest.bytes, dot ? (size_t)(dot - rest.bytes) : rest.length};
        value index = value_parse_number(part);
        item = value_item(state, item, index.kind == VALUE_INTEGER ? index : value_text(part));
        if (!dot) return item;
        rest = span_from(rest, part.length + 1);
    }
}

/* ---- Single values ---- */

static value filter_string(const filter_call *call) {
    value text = value_text(value_string(call->state, call->subject));
    text.markup =
        call->subject.markup || (span_is(call->name, "safe") && !call->state->safe_is_plain);
    return text;
}

static value filter_escape(const filter_call *call) {
    return format_escape(call->state, call->subject);
}

static value filter_indent(const filter_call *call) {
    return format_indent(call->state, call->subject, call->given);
}

static value filter_format(const filter_call *call) {
    sequence values = call->given->positional;
    values.tuple = true;
    value given = values.count ? (value){VALUE_LIST, .items = &values} : call->given->named;
    return value_operate(call->state, span_of("%"), filter_string(call), given);
}

static value filter_method(const filter_call *call) {
    span method = span_is(call->name, "trim") ? span_of("strip") : call->name;
    value text = filter_string(call);
    if (span_is(call->name, "replace")) text.markup = false;
    if (span_is(call->name, "title")) method = span_of("|title");
    return call_method(call->state, method, text, call->given);
}

static value filter_default(const filter_call *call) {
    if (call->subject.kind != VALUE_UNDEFINED &&
        (!flag(call, 1, "boolean") || value_is_true(call->subject)))
        return call->subject;
    value fallback = argument(call, 0, "default_value");
    return fallback.kind == VALUE_UNDEFINED && !call->given->positional.count
               ? value_text(span_of(""))
               : fallback;
}

static value filter_number(const filter_call *call) {
    bool whole = span_is(call->name, "int");
    value number = call->subject, fallback = argument(call, 0, "default");
    if (number.kind == VALUE_UNDEFINED) value_refuse(call->state, "conversion", number);
    if (number.kind == VALUE_TEXT)
        number = value_parse_number(value_expect_text(call->state, number));
    if (value_is_number(number) && !whole) return value_real(value_number(number));
    if (value_is_big_integer(number)) return number;
    if (value_is_integral(number)) return value_integer(number.integer);
    if (number.kind == VALUE_REAL && fabs(number.real) < 0x1p63)
        return value_integer((int64_t)number.real);
    return fallback.kind != VALUE_UNDEFINED ? fallback : whole ? value_integer(0) : value_real(0);
}

static value filter_abs(const filter_call *call) {
    int sign = value_compare(call->state, call->subject, value_integer(0)) < 0 ? -1 : 1;
    return value_operate(call->state, span_of("*"), call->subject, value_integer(sign));
}

/* Python rounds the exact value, and ties to even, as printf does. */
static value filter_round(const filter_call *call) {
    value places = argument(call, 0, "precision"), method = argument(call, 1, "method");
    int64_t digits = value_is_absent(places) ? 0 : value_expect_integer(call->state, places);
    span way = value_is_absent(method) ? span_of("common") : value_expect_text(call->state, method);
    if (!value_is_number(call->subject)) value_refuse(call->state, "rounding", call->subject);
    if (digits < 0 || digits > 17 || !span_among(way, "common ceil floor"))
        FAIL_UNIMPLEMENTED(call->state, "this way to", call->name);
    double scale = pow(10, (double)digits), real = value_number(call->subject);
    if (!span_is(way, "common"))
        return value_real((span_is(way, "ceil") ? ceil : floor)(real * scale) / scale);
    if (call->subject.kind != VALUE_REAL) return call->subject;
    char text[384];
    snprintf(text, sizeof text, "%.*f", (int)digits, real);
    return value_real(strtod(text, NULL));
}

/* transformers replaces Jinja's tojson with one that takes the arguments of json.dumps. */
static value filter_tojson(const filter_call *call) {
    jinja_state *state = call->state;
    value indent = argument(call, 1, "indent"), separators = argument(call, 2, "separators");
    json_style style = {.ascii = flag(call, 0, "ensure_ascii"),
                        .sorted = flag(call, 3, "sort_keys"),
                        .comma = span_of(value_is_absent(indent) ? ", " : ","),
                        .colon = span_of(": ")};
    if (value_is_integral(indent))
        indent = value_operate(state, span_of("*"), value_text(span_of(" ")), indent);
    if (!value_is_absent(indent)) style.indent = value_expect_text(state, indent);
    if (!value_is_absent(separators)) {
        style.comma = value_expect_text(state, value_item(state, separators, value_integer(0)));
        style.colon = value_expect_text(state, value_item(state, separators, value_integer(1)));
    }
    return value_text(value_json(state, call->subject, &style));
}

/* ---- Collections ---- */

static value filter_length(const filter_call *call) {
    if (call->subject.kind != VALUE_TEXT)
        return value_integer((int64_t)value_iterate(call->state, call->subject)->count);
    span text = value_expect_text(call->state, call->subject);
    int64_t count = 0;
    for (size_t at = 0; at < text.length; at += utf8_width(text.bytes[at])) count++;
    return value_integer(count);
}

static value filter_list(const filter_call *call) {
    sequence *items = STATE_NEW(call->state, sequence, 1);
    const sequence *source = value_iterate(call->state, call->subject);
    *items = (sequence){.at = source->at, .count = source->count};
    return (value){VALUE_LIST, .items = items};
}

static value filter_first_or_last(const filter_call *call) {
    return value_item(call->state, filter_list(call),
                      value_integer(span_is(call->name, "last") ? -1 : 0));
}

static value filter_reverse(const filter_call *call) {
    value none = {.kind = VALUE_NONE};
    value subject = call->subject.kind == VALUE_TEXT ? call->subject : filter_list(call);
    return value_slice(call->state, subject, none, none, value_integer(-1));
}

static value filter_items(const filter_call *call) {
    return call->subject.kind == VALUE_UNDEFINED ? filter_list(call)
                                                 : value_entries(call->state, call->subject);
}

static value filter_join(const filter_call *call) {
    jinja_state *state = call->state;
    span separator = value_string(state, argument(call, 0, "d"));
    value path = argument(call, 1, "attribute");
    const sequence *items = value_iterate(state, call->subject);
    writer out = {0};
    state_use_fuel(state, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i) writer_add(state, &out, separator);
        writer_add(state, &out, value_string(state, attribute_of(state, items->at[i], path)));
    }
    return value_text(writer_span(&out));
}

static value filter_sum(const filter_call *call) {
    const sequence *items = value_iterate(call->state, call->subject);
    value path = argument(call, 0, "attribute"), sum = argument(call, 1, "start");
    if (sum.kind == VALUE_UNDEFINED) sum = value_integer(0);
    state_use_fuel(call->state, items->count);
    for (size_t i = 0; i < items->count; i++)
        sum = value_operate(call->state, span_of("+"), sum,
                            attribute_of(call->state, items->at[i], path));
    return sum;
}

static value lazy_list(jinja_state *state) {
    value list = value_empty(state, VALUE_LIST);
    list.items->lazy = true;
    return list;
}

static value filter_select(const filter_call *call) {
    jinja_state *state = call->state;
    size_t by_attribute = span_among(call->name, "selectattr rejectattr");
    value path = by_attribute ? argument(call, 0, "") : (value){0},
          test = argument(call, by_attribute, "");
    call_arguments rest = arguments_after(call, by_attribute + 1);
    value list = lazy_list(state);
    if (!value_is_true(call->subject)) return list;
    const sequence *items = value_iterate(state, call->subject);
    state_use_fuel(state, items->count);
    for (size_t i = 0; i < items->count; i++) {
        value tested = attribute_of(state, items->at[i], path);
        bool passes = test.kind == VALUE_UNDEFINED
                          ? value_is_true(tested)
                          : call_test(state, value_expect_text(state, test), tested, &rest);
        if (passes == (*call->name.bytes == 's')) value_push(state, list, items->at[i]);
    }
    return list;
}

static value filter_map(const filter_call *call) {
    jinja_state *state = call->state;
    value filter = argument(call, 0, ""), path = argument(call, SIZE_MAX, "attribute");
    value fallback = argument(call, SIZE_MAX, "default"), list = lazy_list(state);
    call_arguments rest = arguments_after(call, 1);
    if (!value_is_true(call->subject)) return list;
    const sequence *items = value_iterate(state, call->subject);
    for (size_t i = 0; i < items->count; i++) {
        value item = path.kind == VALUE_UNDEFINED
                         ? call_filter(state, value_expect_text(state, filter), items->at[i], &rest)
                         : attribute_of(state, items->at[i], path);
        value_push(state, list,
                   item.kind == VALUE_UNDEFINED && !value_is_absent(fallback) ? fallback : item);
    }
    return list;
}

/* ---- Order ---- */

value sort_by_keys(jinja_state *state, const sequence *items, const sequence *keys, bool reverse) {
    size_t *order = STATE_NEW(state, size_t, items->count);
    for (size_t i = 0, place; i < items->count; order[place] = i++)
        for (place = i; place > 0; place--) {
            state_use_fuel(state, 1);
            int before = value_compare(state, keys->at[order[place - 1]], keys->at[i]);
            if (reverse ? before >= 0 : before <= 0) break;
            order[place] = order[place - 1];
        }
    value list = value_empty(state, VALUE_LIST);
    for (size_t i = 0; i < items->count; i++) value_push(state, list, items->at[order[i]]);
    return list;
}

static const sequence *keys_of(const filter_call *call, const sequence *items, value path,
                               bool exact) {
    value keys = value_empty(call->state, VALUE_LIST);
    for (size_t i = 0; i < items->count; i++) {
        value key = attribute_of(call->state, items->at[i], path);
        if (key.kind == VALUE_TEXT && !exact)
            key = call_method(call->state, span_of("lower"), key, call->given);
        value_push(call->state, keys, key);
    }
    return keys.items;
}

static value filter_sort(const filter_call *call) {
    const sequence *items = value_iterate(call->state, call->subject);
    const sequence *keys =
        keys_of(call, items, argument(call, 2, "attribute"), flag(call, 1, "case_sensitive"));
    return sort_by_keys(call->state, items, keys, flag(call, 0, "reverse"));
}

static value filter_dictsort(const filter_call *call) {
    const sequence *items = value_entries(call->state, call->subject).items;
    bool by_value =
        value_equals(call->state, argument(call, 1, "by"), value_text(span_of("value")));
    const sequence *keys =
        keys_of(call, items, value_integer(by_value), flag(call, 0, "case_sensitive"));
    return sort_by_keys(call->state, items, keys, flag(call, 2, "reverse"));
}

/* Implements unique, min and max. */
static value filter_by_key(const filter_call *call) {
    jinja_state *state = call->state;
    const sequence *items = value_iterate(state, call->subject);
    const sequence *keys =
        keys_of(call, items, argument(call, 1, "attribute"), flag(call, 0, "case_sensitive"));
    if (!span_is(call->name, "unique"))
        return value_item(state, sort_by_keys(state, items, keys, span_is(call->name, "max")),
                          value_integer(0));
    value list = lazy_list(state);
    for (size_t i = 0; i < items->count; i++) {
        size_t first = 0;
        while (first < i && !value_equals(state, keys->at[first], keys->at[i])) first++;
        if (first == i) value_push(state, list, items->at[i]);
    }
    return list;
}

value call_filter(jinja_state *state, span name, value subject, const call_arguments *given) {
    static const struct {
        const char *names;
        value (*apply)(const filter_call *);
    } filters[] = {{"trim upper lower capitalize title replace", filter_method},
                   {"length count", filter_length},
                   {"tojson", filter_tojson},
                   {"string safe", filter_string},
                   {"default d", filter_default},
                   {"int float", filter_number},
                   {"abs", filter_abs},
                   {"round", filter_round},
                   {"sum", filter_sum},
                   {"escape e", filter_escape},
                   {"indent", filter_indent},
                   {"format", filter_format},
                   {"list", filter_list},
                   {"first last", filter_first_or_last},
                   {"reverse", filter_reverse},
                   {"items", filter_items},
                   {"join", filter_join},
                   {"select reject selectattr rejectattr", filter_select},
                   {"map", filter_map},
                   {"sort", filter_sort},
                   {"dictsort", filter_dictsort},
                   {"unique min max", filter_by_key}};
    for (int i = 0; i < COUNT_OF(filters); i++) {
        if (!span_among(name, filters[i].names)) continue;
        state_enter(state);
        value result = filters[i].apply(&(filter_call){state, name, subject, given});
        state_leave(state);
        return result;
    }
    FAIL_UNIMPLEMENTED(state, "the filter", name);
}
