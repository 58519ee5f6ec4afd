/* The filters of `|`. */
#include "lm/common/unicode.h"
#include "lm/text/template/value.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct {
    work *work;
    span name;
    value subject;
    const call_arguments *given;
} filter_call;

static value argument(const filter_call *call, size_t position, const char *name) {
    return call_argument(call->work, call->given, position, name);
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

/* Follows a path such as "function.name". With none it gives the item. */
static value attribute_of(work *self, value item, value path) {
    if (value_is_absent(path)) return item;
    if (path.kind != VALUE_TEXT) return value_item(self, item, path);
    for (span rest = path.text;;) {
        const char *dot = memchr(rest.bytes, '.', rest.length);
        span part = {rest.bytes, dot ? (size_t)(dot - rest.bytes) : rest.length};
        value index = value_parse_number(part);
        item = value_item(self, item, index.kind == VALUE_INTEGER ? index : value_text(part));
        if (!dot) return item;
        rest = span_from(rest, part.length + 1);
    }
}

/* ---- Single values ---- */

static value filter_same(const filter_call *call) {
    value text = value_text(value_string(call->work, call->subject));
    text.markup = call->subject.markup || (span_is(call->name, "safe") && !call->work->plain_safe);
    return text;
}

static value filter_escape(const filter_call *call) {
    return format_escape(call->work, call->subject);
}

static value filter_indent(const filter_call *call) {
    return format_indent(call->work, call->subject, call->given);
}

static value filter_format(const filter_call *call) {
    sequence values = call->given->positional;
    values.tuple = true;
    value given = values.count ? (value){VALUE_LIST, .items = &values} : call->given->named;
    return value_operate(call->work, span_of("%"), filter_same(call), given);
}

static value filter_method(const filter_call *call) {
    span method = span_is(call->name, "trim") ? span_of("strip") : call->name;
    value text = filter_same(call);
    if (span_is(call->name, "replace")) text.markup = false;
    if (span_is(call->name, "title")) method = span_of("|title");
    return call_method(call->work, method, text, call->given);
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
    if (number.kind == VALUE_UNDEFINED) value_refuse(call->work, "conversion", number);
    if (number.kind == VALUE_TEXT)
        number = value_parse_number(value_expect_text(call->work, number));
    if (value_is_number(number) && !whole) return value_real(value_number(number));
    if (value_is_huge(number)) return number;
    if (value_is_whole(number)) return value_integer(number.integer);
    if (number.kind == VALUE_REAL && fabs(number.real) < 0x1p63)
        return value_integer((int64_t)number.real);
    return fallback.kind != VALUE_UNDEFINED ? fallback : whole ? value_integer(0) : value_real(0);
}

static value filter_abs(const filter_call *call) {
    int sign = value_compare(call->work, call->subject, value_integer(0)) < 0 ? -1 : 1;
    return value_operate(call->work, span_of("*"), call->subject, value_integer(sign));
}

/* Python rounds the exact value, and ties to even, as printf does. */
static value filter_round(const filter_call *call) {
    value places = argument(call, 0, "precision"), method = argument(call, 1, "method");
    int64_t digits = value_is_absent(places) ? 0 : value_expect_integer(call->work, places);
    span way = value_is_absent(method) ? span_of("common") : value_expect_text(call->work, method);
    if (!value_is_number(call->subject)) value_refuse(call->work, "rounding", call->subject);
    if (digits < 0 || digits > 17 || !span_among(way, "common ceil floor"))
        LACKING(call->work, "this way to", call->name);
    double scale = pow(10, (double)digits), real = value_number(call->subject);
    if (!span_is(way, "common"))
        return value_real((span_is(way, "ceil") ? ceil : floor)(real * scale) / scale);
    if (call->subject.kind != VALUE_REAL) return call->subject;
    char text[384];
    snprintf(text, sizeof text, "%.*f", (int)digits, real);
    return value_real(strtod(text, NULL));
}

/* With transformers' arguments, which are not Jinja's. */
static value filter_tojson(const filter_call *call) {
    work *self = call->work;
    value indent = argument(call, 1, "indent"), separators = argument(call, 2, "separators");
    json_style style = {.ascii = flag(call, 0, "ensure_ascii"),
                        .sorted = flag(call, 3, "sort_keys"),
                        .comma = span_of(value_is_absent(indent) ? ", " : ","),
                        .colon = span_of(": ")};
    if (value_is_whole(indent))
        indent = value_operate(self, span_of("*"), value_text(span_of(" ")), indent);
    if (!value_is_absent(indent)) style.indent = value_expect_text(self, indent);
    if (!value_is_absent(separators)) {
        style.comma = value_expect_text(self, value_item(self, separators, value_integer(0)));
        style.colon = value_expect_text(self, value_item(self, separators, value_integer(1)));
    }
    return value_text(value_json(self, call->subject, &style));
}

/* ---- Collections ---- */

static value filter_length(const filter_call *call) {
    if (call->subject.kind != VALUE_TEXT)
        return value_integer((int64_t)value_iterate(call->work, call->subject)->count);
    span text = value_expect_text(call->work, call->subject);
    int64_t count = 0;
    for (size_t at = 0; at < text.length; at += utf8_width(text.bytes[at])) count++;
    return value_integer(count);
}

static value filter_list(const filter_call *call) {
    sequence *items = WORK_NEW(call->work, sequence, 1);
    const sequence *source = value_iterate(call->work, call->subject);
    *items = (sequence){.at = source->at, .count = source->count};
    return (value){VALUE_LIST, .items = items};
}

static value filter_end(const filter_call *call) {
    return value_item(call->work, filter_list(call),
                      value_integer(span_is(call->name, "last") ? -1 : 0));
}

static value filter_reverse(const filter_call *call) {
    value none = {.kind = VALUE_NONE};
    value subject = call->subject.kind == VALUE_TEXT ? call->subject : filter_list(call);
    return value_slice(call->work, subject, none, none, value_integer(-1));
}

static value filter_items(const filter_call *call) {
    return call->subject.kind == VALUE_UNDEFINED ? filter_list(call)
                                                 : value_entries(call->work, call->subject);
}

static value filter_join(const filter_call *call) {
    work *self = call->work;
    span separator = value_string(self, argument(call, 0, "d"));
    value path = argument(call, 1, "attribute");
    const sequence *items = value_iterate(self, call->subject);
    writer out = {0};
    work_spend(self, items->count);
    for (size_t i = 0; i < items->count; i++) {
        if (i) writer_add(self, &out, separator);
        writer_add(self, &out, value_string(self, attribute_of(self, items->at[i], path)));
    }
    return value_text(writer_span(&out));
}

static value filter_sum(const filter_call *call) {
    const sequence *items = value_iterate(call->work, call->subject);
    value path = argument(call, 0, "attribute"), sum = argument(call, 1, "start");
    if (sum.kind == VALUE_UNDEFINED) sum = value_integer(0);
    work_spend(call->work, items->count);
    for (size_t i = 0; i < items->count; i++)
        sum = value_operate(call->work, span_of("+"), sum,
                            attribute_of(call->work, items->at[i], path));
    return sum;
}

static value lazy_list(work *self) {
    value list = value_empty(self, VALUE_LIST);
    list.items->lazy = true;
    return list;
}

static value filter_select(const filter_call *call) {
    work *self = call->work;
    size_t by_attribute = span_among(call->name, "selectattr rejectattr");
    value path = by_attribute ? argument(call, 0, "") : (value){0},
          test = argument(call, by_attribute, "");
    call_arguments rest = arguments_after(call, by_attribute + 1);
    value list = lazy_list(self);
    if (!value_is_true(call->subject)) return list;
    const sequence *items = value_iterate(self, call->subject);
    work_spend(self, items->count);
    for (size_t i = 0; i < items->count; i++) {
        value tested = attribute_of(self, items->at[i], path);
        bool passes = test.kind == VALUE_UNDEFINED
                          ? value_is_true(tested)
                          : call_test(self, value_expect_text(self, test), tested, &rest);
        if (passes == (*call->name.bytes == 's')) value_push(self, list, items->at[i]);
    }
    return list;
}

static value filter_map(const filter_call *call) {
    work *self = call->work;
    value filter = argument(call, 0, ""), path = argument(call, SIZE_MAX, "attribute");
    value fallback = argument(call, SIZE_MAX, "default"), list = lazy_list(self);
    call_arguments rest = arguments_after(call, 1);
    if (!value_is_true(call->subject)) return list;
    const sequence *items = value_iterate(self, call->subject);
    for (size_t i = 0; i < items->count; i++) {
        value item = path.kind == VALUE_UNDEFINED
                         ? call_filter(self, value_expect_text(self, filter), items->at[i], &rest)
                         : attribute_of(self, items->at[i], path);
        value_push(self, list,
                   item.kind == VALUE_UNDEFINED && !value_is_absent(fallback) ? fallback : item);
    }
    return list;
}

/* ---- Order ---- */

value sort_by_keys(work *self, const sequence *items, const sequence *keys, bool reverse) {
    size_t *order = WORK_NEW(self, size_t, items->count);
    for (size_t i = 0, place; i < items->count; order[place] = i++)
        for (place = i; place > 0; place--) {
            work_spend(self, 1);
            int before = value_compare(self, keys->at[order[place - 1]], keys->at[i]);
            if (reverse ? before >= 0 : before <= 0) break;
            order[place] = order[place - 1];
        }
    value list = value_empty(self, VALUE_LIST);
    for (size_t i = 0; i < items->count; i++) value_push(self, list, items->at[order[i]]);
    return list;
}

static const sequence *keys_of(const filter_call *call, const sequence *items, value path,
                               bool exact) {
    value keys = value_empty(call->work, VALUE_LIST);
    for (size_t i = 0; i < items->count; i++) {
        value key = attribute_of(call->work, items->at[i], path);
        if (key.kind == VALUE_TEXT && !exact)
            key = call_method(call->work, span_of("lower"), key, call->given);
        value_push(call->work, keys, key);
    }
    return keys.items;
}

static value filter_sort(const filter_call *call) {
    const sequence *items = value_iterate(call->work, call->subject);
    const sequence *keys =
        keys_of(call, items, argument(call, 2, "attribute"), flag(call, 1, "case_sensitive"));
    return sort_by_keys(call->work, items, keys, flag(call, 0, "reverse"));
}

static value filter_dictsort(const filter_call *call) {
    const sequence *items = value_entries(call->work, call->subject).items;
    bool by_value = value_equals(call->work, argument(call, 1, "by"), value_text(span_of("value")));
    const sequence *keys =
        keys_of(call, items, value_integer(by_value), flag(call, 0, "case_sensitive"));
    return sort_by_keys(call->work, items, keys, flag(call, 2, "reverse"));
}

/* unique, min and max */
static value filter_by_key(const filter_call *call) {
    work *self = call->work;
    const sequence *items = value_iterate(self, call->subject);
    const sequence *keys =
        keys_of(call, items, argument(call, 1, "attribute"), flag(call, 0, "case_sensitive"));
    if (!span_is(call->name, "unique"))
        return value_item(self, sort_by_keys(self, items, keys, span_is(call->name, "max")),
                          value_integer(0));
    value list = lazy_list(self);
    for (size_t i = 0; i < items->count; i++) {
        size_t first = 0;
        while (first < i && !value_equals(self, keys->at[first], keys->at[i])) first++;
        if (first == i) value_push(self, list, items->at[i]);
    }
    return list;
}

value call_filter(work *self, span name, value subject, const call_arguments *given) {
    static const struct {
        const char *names;
        value (*apply)(const filter_call *);
    } filters[] = {{"trim upper lower capitalize title replace", filter_method},
                   {"length count", filter_length},
                   {"tojson", filter_tojson},
                   {"string safe", filter_same},
                   {"default d", filter_default},
                   {"int float", filter_number},
                   {"abs", filter_abs},
                   {"round", filter_round},
                   {"sum", filter_sum},
                   {"escape e", filter_escape},
                   {"indent", filter_indent},
                   {"format", filter_format},
                   {"list", filter_list},
                   {"first last", filter_end},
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
        work_enter(self);
        value result = filters[i].apply(&(filter_call){self, name, subject, given});
        work_leave(self);
        return result;
    }
    LACKING(self, "the filter", name);
}
