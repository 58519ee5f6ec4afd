/* Binary operators. */
#include "lm/text/template/value.h"

#include <math.h>

static bool contains(jinja_state *state, value whole, value part) {
    if (whole.kind == VALUE_DICT) return value_find(state, whole, part) != NULL;
    if (whole.kind == VALUE_TEXT) {
        span text = value_expect_text(state, whole), wanted = value_expect_text(state, part);
        return memmem(text.bytes, text.length, wanted.bytes, wanted.length) != NULL;
    }
    const sequence *items = value_iterate(state, whole);
    for (size_t i = 0; i < items->count; i++)
        if (value_equals(state, items->at[i], part)) return true;
    return false;
}

/* Concatenates `times` copies of a, and then b if it is not NULL. Both are strings, or both are
 * lists. */
static value join(jinja_state *state, value a, int64_t times, const value *b) {
    state_use_fuel(state, times > 0 ? (size_t)times : 0);
    if (a.kind == VALUE_TEXT) {
        writer text = {0};
        size_t length = (times > 0 ? (size_t)times : 0) * a.text.length + (b ? b->text.length : 0);
        state_reserve(state, &text.bytes, 0, &text.capacity, length, 1);
        for (int64_t i = 0; i < times; i++) writer_add(state, &text, a.text);
        if (b) writer_add(state, &text, b->text);
        return value_text(writer_span(&text));
    }
    value list = value_empty(state, VALUE_LIST);
    list.items->tuple = a.items->tuple;
    for (int64_t i = 0; i < times; i++)
        for (size_t j = 0; j < a.items->count; j++) value_push(state, list, a.items->at[j]);
    for (size_t j = 0; b && j < b->items->count; j++) value_push(state, list, b->items->at[j]);
    return list;
}

static int64_t integer_arithmetic(jinja_state *state, span symbol, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflow = false;
    if (span_is(symbol, "+")) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (span_is(symbol, "-")) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (span_is(symbol, "**")) {
        state_use_fuel(state, (size_t)b);
        while (b-- > 0 && !overflow) overflow = __builtin_mul_overflow(result, a, &result);
    } else if (!span_among(symbol, "// %")) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (a == INT64_MIN || b == 0) {
        overflow = true;
    } else {
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = span_is(symbol, "%") ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflow) state_fail(state, PLI_ERROR_UNSUPPORTED, "an integer needs more than 64 bits");
    return result;
}

static double real_arithmetic(span symbol, double a, double b) {
    if (span_is(symbol, "+")) return a + b;
    if (span_is(symbol, "-")) return a - b;
    if (span_is(symbol, "/")) return a / b;
    if (span_is(symbol, "**")) return pow(a, b);
    if (!span_among(symbol, "// %")) return a * b;
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return span_is(symbol, "%") ? remainder : round((a - remainder) / b);
}

static bool is_sequence(value v) { return v.kind == VALUE_TEXT || v.kind == VALUE_LIST; }

value value_operate(jinja_state *state, span symbol, value a, value b) {
    if (span_among(symbol, "== !="))
        return value_bool(value_equals(state, a, b) == (*symbol.bytes == '='));
    if (span_is(symbol, "in")) return value_bool(contains(state, b, a));
    if (span_among(symbol, "< <= > >=")) {
        int order = value_compare(state, a, b);
        return value_bool(order ? (order < 0) == (*symbol.bytes == '<') : symbol.length == 2);
    }
    if (span_is(symbol, "~")) {
        a = value_text(value_string(state, a));
        b = value_text(value_string(state, b));
    }
    if (span_is(symbol, "+") && a.kind == VALUE_TEXT && b.kind == VALUE_TEXT &&
        (a.markup || b.markup)) {
        b = format_escape(state, b);
        value sum = join(state, format_escape(state, a), 1, &b);
        sum.markup = true;
        return sum;
    }
    if (span_among(symbol, "+ ~") && is_sequence(a) && a.kind == b.kind)
        return join(state, a, 1, &b);
    if (span_is(symbol, "*") && is_sequence(a) && value_is_integral(b))
        return join(state, a, b.integer, NULL);
    if (span_is(symbol, "*") && is_sequence(b) && value_is_integral(a))
        return join(state, b, a.integer, NULL);
    if (span_is(symbol, "%") && a.kind == VALUE_TEXT)
        return value_text(format_percent(state, value_expect_text(state, a), b));
    if (!value_is_number(a) || !value_is_number(b))
        value_refuse(state, "this operator", a.kind == VALUE_TEXT || value_is_number(a) ? b : a);
    if (value_is_big_integer(a) || value_is_big_integer(b))
        FAIL_UNIMPLEMENTED(state, "integers beyond 64 bits with", symbol);
    if (span_among(symbol, "/ // %") && !value_is_true(b)) FAIL_INVALID(state, "division by zero");
    if (value_is_integral(a) && value_is_integral(b) && !span_is(symbol, "/") &&
        !(span_is(symbol, "**") && b.integer < 0))
        return value_integer(integer_arithmetic(state, symbol, a.integer, b.integer));
    return value_real(real_arithmetic(symbol, value_number(a), value_number(b)));
}
