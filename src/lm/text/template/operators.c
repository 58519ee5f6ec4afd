/* Binary operators. */
#include "lm/text/template/value.h"

#include <math.h>

static bool contains(work *self, value whole, value part) {
    if (whole.kind == VALUE_DICT) return value_find(self, whole, part) != NULL;
    if (whole.kind == VALUE_TEXT) {
        span text = value_expect_text(self, whole), wanted = value_expect_text(self, part);
        return memmem(text.bytes, text.length, wanted.bytes, wanted.length) != NULL;
    }
    const sequence *items = value_iterate(self, whole);
    for (size_t i = 0; i < items->count; i++)
        if (value_equals(self, items->at[i], part)) return true;
    return false;
}

/* `times` copies of a, and then b if there is one. Both are strings, or both are lists. */
static value join(work *self, value a, int64_t times, const value *b) {
    work_spend(self, times > 0 ? (size_t)times : 0);
    if (a.kind == VALUE_TEXT) {
        writer text = {0};
        size_t length = (times > 0 ? (size_t)times : 0) * a.text.length + (b ? b->text.length : 0);
        work_reserve(self, &text.bytes, 0, &text.capacity, length, 1);
        for (int64_t i = 0; i < times; i++) writer_add(self, &text, a.text);
        if (b) writer_add(self, &text, b->text);
        return value_text(writer_span(&text));
    }
    value list = value_empty(self, VALUE_LIST);
    list.items->tuple = a.items->tuple;
    for (int64_t i = 0; i < times; i++)
        for (size_t j = 0; j < a.items->count; j++) value_push(self, list, a.items->at[j]);
    for (size_t j = 0; b && j < b->items->count; j++) value_push(self, list, b->items->at[j]);
    return list;
}

static int64_t integer_arithmetic(work *self, span sign, int64_t a, int64_t b) {
    int64_t result = 1;
    bool overflow = false;
    if (span_is(sign, "+")) {
        overflow = __builtin_add_overflow(a, b, &result);
    } else if (span_is(sign, "-")) {
        overflow = __builtin_sub_overflow(a, b, &result);
    } else if (span_is(sign, "**")) {
        work_spend(self, (size_t)b);
        while (b-- > 0 && !overflow) overflow = __builtin_mul_overflow(result, a, &result);
    } else if (!span_among(sign, "// %")) {
        overflow = __builtin_mul_overflow(a, b, &result);
    } else if (a == INT64_MIN || b == 0) {
        overflow = true;
    } else {
        bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
        result = span_is(sign, "%") ? a % b + (rounded_up ? b : 0) : a / b - rounded_up;
    }
    if (overflow) work_fail(self, PLI_ERROR_UNSUPPORTED, "an integer needs more than 64 bits");
    return result;
}

static double real_arithmetic(span sign, double a, double b) {
    if (span_is(sign, "+")) return a + b;
    if (span_is(sign, "-")) return a - b;
    if (span_is(sign, "/")) return a / b;
    if (span_is(sign, "**")) return pow(a, b);
    if (!span_among(sign, "// %")) return a * b;
    double remainder = fmod(a, b);
    if (remainder != 0 && (remainder < 0) != (b < 0)) remainder += b;
    return span_is(sign, "%") ? remainder : round((a - remainder) / b);
}

static bool is_sequence(value v) { return v.kind == VALUE_TEXT || v.kind == VALUE_LIST; }

value value_operate(work *self, span sign, value a, value b) {
    if (span_among(sign, "== !="))
        return value_bool(value_equals(self, a, b) == (*sign.bytes == '='));
    if (span_is(sign, "in")) return value_bool(contains(self, b, a));
    if (span_among(sign, "< <= > >=")) {
        int order = value_compare(self, a, b);
        return value_bool(order ? (order < 0) == (*sign.bytes == '<') : sign.length == 2);
    }
    if (span_is(sign, "~")) {
        a = value_text(value_string(self, a));
        b = value_text(value_string(self, b));
    }
    if (span_is(sign, "+") && a.kind == VALUE_TEXT && b.kind == VALUE_TEXT &&
        (a.markup || b.markup)) {
        b = format_escape(self, b);
        value sum = join(self, format_escape(self, a), 1, &b);
        sum.markup = true;
        return sum;
    }
    if (span_among(sign, "+ ~") && is_sequence(a) && a.kind == b.kind) return join(self, a, 1, &b);
    if (span_is(sign, "*") && is_sequence(a) && value_is_whole(b))
        return join(self, a, b.integer, NULL);
    if (span_is(sign, "*") && is_sequence(b) && value_is_whole(a))
        return join(self, b, a.integer, NULL);
    if (span_is(sign, "%") && a.kind == VALUE_TEXT)
        return value_text(format_percent(self, value_expect_text(self, a), b));
    if (!value_is_number(a) || !value_is_number(b))
        value_refuse(self, "this operator", a.kind == VALUE_TEXT || value_is_number(a) ? b : a);
    if (value_is_huge(a) || value_is_huge(b)) LACKING(self, "integers beyond 64 bits with", sign);
    if (span_among(sign, "/ // %") && !value_is_true(b)) WRONG(self, "division by zero");
    if (value_is_whole(a) && value_is_whole(b) && !span_is(sign, "/") &&
        !(span_is(sign, "**") && b.integer < 0))
        return value_integer(integer_arithmetic(self, sign, a.integer, b.integer));
    return value_real(real_arithmetic(sign, value_number(a), value_number(b)));
}
