/* Making, comparing and indexing values. */
#include "lm/text/template/value.h"

#include "lm/common/json_text.h"
#include "lm/common/unicode.h"

#include <errno.h>
#include <stdlib.h>

value value_empty(jinja_state *state, value_kind kind) {
    return (value){kind, .items = STATE_NEW(state, sequence, 1)};
}

void value_push(jinja_state *state, value list, value item) {
    sequence *items = list.items;
    state_use_fuel(state, 1);
    state_reserve(state, &items->at, items->count, &items->capacity, items->count + 1, sizeof item);
    items->at[items->count++] = item;
}

value value_pair(jinja_state *state, value first, value second) {
    value pair = value_empty(state, VALUE_LIST);
    pair.items->tuple = true;
    value_push(state, pair, first);
    value_push(state, pair, second);
    return pair;
}

value value_from_json(jinja_state *state, json_t *json) {
    if (json_is_string(json))
        return value_text((span){json_string_value(json), json_string_length(json)});
    if (json_is_integer(json)) return value_integer(json_integer_value(json));
    if (json_is_real(json)) return value_real(json_real_value(json));
    const char *exact = json_text_exact_number(json);
    if (exact)
        return (value){VALUE_REAL, .real = strtod(exact, NULL),
                       .digits = strpbrk(exact, "IN") ? NULL : exact};
    if (json_is_boolean(json)) return value_bool(json_is_true(json));
    if (json_is_null(json)) return (value){.kind = VALUE_NONE};
    state_enter(state);
    value result = value_empty(state, json_is_array(json) ? VALUE_LIST : VALUE_DICT);
    for (size_t i = 0; i < json_array_size(json); i++)
        value_push(state, result, value_from_json(state, json_array_get(json, i)));
    const char *key;
    json_t *item;
    json_object_foreach(json, key, item) {
        value_push(state, result, value_text(span_of(key)));
        value_push(state, result, value_from_json(state, item));
    }
    state_leave(state);
    return result;
}

value value_parse_number(span text) {
    char digits[64] = "", *end;
    text = span_trim(text, TRIM_BOTH);
    if (!text.length || text.length >= sizeof digits) return (value){0};
    memcpy(digits, text.bytes, text.length);
    errno = 0;
    int64_t integer = strtoll(digits, &end, 10);
    if (end == digits + text.length) return errno ? (value){0} : value_integer(integer);
    double real = strtod(digits, &end);
    return end == digits + text.length && !strpbrk(digits, "xX") ? value_real(real) : (value){0};
}

value *value_find(jinja_state *state, value dict, value key) {
    for (size_t i = 0; i < dict.items->count; i += 2)
        if (value_equals(state, dict.items->at[i], key)) return &dict.items->at[i + 1];
    return NULL;
}

void value_put(jinja_state *state, value dict, value key, value item) {
    value *known = value_find(state, dict, key);
    if (known) {
        *known = item;
        return;
    }
    value_push(state, dict, key);
    value_push(state, dict, item);
}

bool value_is_true(value v) {
    if (value_is_number(v)) return value_number(v) != 0;
    if (v.kind == VALUE_TEXT) return v.text.length > 0;
    if (v.kind == VALUE_LIST || v.kind == VALUE_DICT) return v.items->count > 0 || v.items->lazy;
    return !value_is_absent(v);
}

static bool items_equal(jinja_state *state, value a, value b) {
    if (a.items->count != b.items->count || a.items->tuple != b.items->tuple) return false;
    bool equal = true, dict = a.kind == VALUE_DICT;
    state_enter(state);
    for (size_t i = 0; equal && i < a.items->count; i += 1 + dict) {
        const value *other = dict ? value_find(state, b, a.items->at[i]) : &b.items->at[i];
        equal = other && value_equals(state, a.items->at[i + dict], *other);
    }
    state_leave(state);
    return equal;
}

bool value_equals(jinja_state *state, value a, value b) {
    if (value_is_integral(a) && value_is_integral(b))
        return state_use_fuel(state, 1), a.integer == b.integer;
    bool texts = a.kind == VALUE_TEXT && b.kind == VALUE_TEXT && a.text.length == b.text.length;
    state_use_fuel_for_bytes(state, texts ? a.text.length : 0);
    if (value_is_number(a) && value_is_number(b)) return value_number(a) == value_number(b);
    if (a.kind != b.kind) return false;
    switch (a.kind) {
    case VALUE_TEXT: return texts && span_starts_with(a.text, b.text);
    case VALUE_LIST:
    case VALUE_DICT: return items_equal(state, a, b);
    case VALUE_NAMESPACE: return a.items == b.items;
    case VALUE_MACRO: return a.macro.definition == b.macro.definition;
    default: return value_is_absent(a);
    }
}

#define ORDER(a, b) (((a) > (b)) - ((a) < (b)))

int value_compare(jinja_state *state, value a, value b) {
    if (value_is_integral(a) && value_is_integral(b)) return ORDER(a.integer, b.integer);
    if (value_is_number(a) && value_is_number(b)) return ORDER(value_number(a), value_number(b));
    if (a.kind == VALUE_TEXT && b.kind == VALUE_TEXT) {
        size_t common = a.text.length < b.text.length ? a.text.length : b.text.length;
        state_use_fuel_for_bytes(state, common);
        int order = memcmp(a.text.bytes, b.text.bytes, common);
        return order ? order : ORDER(a.text.length, b.text.length);
    }
    if (a.kind != VALUE_LIST || b.kind != VALUE_LIST)
        value_refuse(state, "this comparison", value_is_absent(b) ? b : a);
    for (size_t i = 0; i < a.items->count && i < b.items->count; i++)
        if (!value_equals(state, a.items->at[i], b.items->at[i]))
            return value_compare(state, a.items->at[i], b.items->at[i]);
    return ORDER(a.items->count, b.items->count);
}

const sequence *value_iterate(jinja_state *state, value v) {
    if (v.kind == VALUE_LIST) return v.items;
    value list = value_empty(state, VALUE_LIST);
    if (v.kind == VALUE_DICT) {
        for (size_t i = 0; i < v.items->count; i += 2) value_push(state, list, v.items->at[i]);
    } else if (v.kind == VALUE_TEXT) {
        for (size_t at = 0, width; at < v.text.length; at += width) {
            width = utf8_width(v.text.bytes[at]);
            value_push(state, list, value_text((span){v.text.bytes + at, width}));
        }
    } else if (v.kind != VALUE_UNDEFINED) {
        value_refuse(state, "a loop", v);
    }
    return list.items;
}

value value_entries(jinja_state *state, value dict) {
    if (dict.kind != VALUE_DICT) value_refuse(state, "listing a dict's items", dict);
    value list = value_empty(state, VALUE_LIST);
    for (size_t i = 0; i < dict.items->count; i += 2)
        value_push(state, list, value_pair(state, dict.items->at[i], dict.items->at[i + 1]));
    return list;
}

value value_item(jinja_state *state, value object, value key) {
    value missing = value_undefined(key.kind == VALUE_TEXT ? key.text : span_of("an item"));
    if (object.kind == VALUE_UNDEFINED) value_refuse(state, "indexing", object);
    if (object.kind == VALUE_DICT || object.kind == VALUE_NAMESPACE) {
        const value *found = value_find(state, object, key);
        return found ? *found : missing;
    }
    if (!value_is_integral(key) || (object.kind != VALUE_LIST && object.kind != VALUE_TEXT))
        return missing;
    const sequence *items = value_iterate(state, object);
    int64_t index = key.integer < 0 ? key.integer + (int64_t)items->count : key.integer;
    return index >= 0 && (size_t)index < items->count ? items->at[index] : missing;
}

static int64_t slice_bound(jinja_state *state, value given, int64_t count, bool backward,
                           bool is_start) {
    int64_t low = backward ? -1 : 0, high = count + low;
    if (given.kind == VALUE_NONE) return is_start == backward ? high : low;
    int64_t index = value_expect_integer(state, given);
    if (index < 0) index += count;
    return index < low ? low : index > high ? high : index;
}

value value_slice(jinja_state *state, value object, value start, value stop, value step) {
    if (object.kind != VALUE_LIST && object.kind != VALUE_TEXT)
        value_refuse(state, "slicing", object);
    const sequence *items = value_iterate(state, object);
    int64_t stride = step.kind == VALUE_NONE ? 1 : value_expect_integer(state, step);
    if (!stride) FAIL_INVALID(state, "a slice's step is 0");
    int64_t count = (int64_t)items->count, end = slice_bound(state, stop, count, stride < 0, false);
    stride = stride > count ? count + 1 : stride < -count ? -count - 1 : stride;
    value list = value_empty(state, VALUE_LIST);
    writer text = {0};
    list.items->tuple = items->tuple;
    for (int64_t i = slice_bound(state, start, count, stride < 0, true);
         stride > 0 ? i < end : i > end; i += stride)
        if (object.kind == VALUE_TEXT)
            writer_add(state, &text, items->at[i].text);
        else
            value_push(state, list, items->at[i]);
    return object.kind == VALUE_TEXT ? value_text(writer_span(&text)) : list;
}

void value_refuse(jinja_state *state, const char *action, value v) {
    static const char *const kinds[] = {
        "",       "none",   "a boolean",   "an integer", "a float",   "a string",
        "a list", "a dict", "a namespace", "a macro",    "a function"};
    if (v.kind != VALUE_UNDEFINED) FAIL_INVALID(state, "%s cannot take %s", action, kinds[v.kind]);
    span name = v.text.bytes ? v.text : span_of("a value");
    FAIL_INVALID(state, "\"%.*s\" is undefined", SPAN_SHOWN(name));
}

span value_expect_text(jinja_state *state, value v) {
    if (v.kind != VALUE_TEXT) value_refuse(state, "what needs a string", v);
    state_use_fuel_for_bytes(state, v.text.length);
    return v.text;
}

int64_t value_expect_integer(jinja_state *state, value v) {
    if (!value_is_integral(v)) value_refuse(state, "what needs an integer", v);
    return v.integer;
}
