/* Global functions, and the tests of `is`. */
#include "lm/common/unicode.h"
#include "lm/text/template/template.h"
#include "lm/text/template/value.h"

#include <time.h>

value call_argument(jinja_state *state, const call_arguments *given, size_t position,
                    const char *name) {
    if (position < given->positional.count) return given->positional.at[position];
    return value_item(state, given->named, value_text(span_of(name)));
}

static value range(jinja_state *state, const sequence *bounds) {
    enum { MOST_ITEMS = 100000 }; /* as in Jinja's sandbox */
    int64_t numbers[3] = {0, 0, 1};
    if (bounds->count < 1 || bounds->count > 3) FAIL_INVALID(state, "range takes 1 to 3 arguments");
    for (size_t i = 0; i < bounds->count; i++)
        numbers[i + (bounds->count == 1)] = value_expect_integer(state, bounds->at[i]);
    int64_t next = numbers[0], stop = numbers[1], step = numbers[2];
    if (!step) FAIL_INVALID(state, "a range's step is 0");
    value list = value_empty(state, VALUE_LIST);
    while (step > 0 ? next < stop : next > stop) {
        if (list.items->count == MOST_ITEMS)
            state_fail(state, PLI_ERROR_UNSUPPORTED, "a range is over the limit of %d", MOST_ITEMS);
        value_push(state, list, value_integer(next));
        if (__builtin_add_overflow(next, step, &next)) break;
    }
    return list;
}

int64_t template_date(time_t moment) {
    struct tm local;
    return localtime_r(&moment, &local) ? moment + local.tm_gmtoff : moment;
}

static value format_now(jinja_state *state, span format) {
    size_t room = 64 + 16 * format.length;
    char *pattern = STATE_NEW(state, char, format.length + 1), *text = STATE_NEW(state, char, room);
    memcpy(pattern, format.bytes, format.length);
    time_t date = state->date ? state->date : template_date(time(NULL));
    struct tm local;
    size_t length = gmtime_r(&date, &local) ? strftime(text, room, pattern, &local) : 0;
    span result = {text, length};
    return value_text((span){text, utf8_valid_length(result)});
}

static void put_all(jinja_state *state, value dict, value source) {
    const sequence *entries = value_entries(state, source).items;
    for (size_t i = 0; i < entries->count; i++)
        value_put(state, dict, entries->at[i].items->at[0], entries->at[i].items->at[1]);
}

value call_function(jinja_state *state, span name, const call_arguments *given) {
    if (span_is(name, "range")) return range(state, &given->positional);
    if (span_is(name, "strftime_now"))
        return format_now(state,
                          value_expect_text(state, call_argument(state, given, 0, "format")));
    if (span_is(name, "raise_exception")) {
        span message = value_string(state, call_argument(state, given, 0, "message"));
        FAIL_INVALID(state, "the template refuses this chat: %.*s", SPAN_SHOWN(message));
    }
    if (span_is(name, "joiner")) {
        value separator = call_argument(state, given, 0, "sep");
        value joiner =
            value_pair(state, value_text(span_of("sep")),
                       value_is_absent(separator) ? value_text(span_of(", ")) : separator);
        joiner.kind = VALUE_NAMESPACE;
        joiner.items->joiner = true;
        return joiner;
    }
    if (!span_among(name, "namespace dict")) FAIL_UNIMPLEMENTED(state, "the function", name);
    value made = value_empty(state, span_is(name, "dict") ? VALUE_DICT : VALUE_NAMESPACE);
    if (given->positional.count) put_all(state, made, given->positional.at[0]);
    put_all(state, made, given->named);
    return made;
}

#define KIND(name) (1u << VALUE_##name)
#define COLLECTIONS (KIND(UNDEFINED) | KIND(TEXT) | KIND(LIST) | KIND(DICT))

bool call_test(jinja_state *state, span name, value subject, const call_arguments *given) {
    static const struct {
        const char *name;
        unsigned kinds;
    } of_kind[] = {{"defined", ~KIND(UNDEFINED)},
                   {"undefined", KIND(UNDEFINED)},
                   {"none", KIND(NONE)},
                   {"boolean", KIND(BOOL)},
                   {"integer", KIND(INTEGER)},
                   {"float", KIND(REAL)},
                   {"number", KIND(BOOL) | KIND(INTEGER) | KIND(REAL)},
                   {"string", KIND(TEXT)},
                   {"mapping", KIND(DICT)},
                   {"iterable", COLLECTIONS},
                   {"sequence", COLLECTIONS},
                   {"callable", KIND(UNDEFINED) | KIND(MACRO) | KIND(FUNCTION)}};
    static const char *const operators[][2] = {{"== eq equalto", "=="},
                                               {"!= ne", "!="},
                                               {"< lt lessthan", "<"},
                                               {"<= le", "<="},
                                               {">= ge", ">="},
                                               {"> gt greaterthan", ">"},
                                               {"in", "in"}};
    value_kind kind = value_is_big_integer(subject) ? VALUE_INTEGER : subject.kind;
    for (int i = 0; i < COUNT_OF(of_kind); i++)
        if (span_is(name, of_kind[i].name)) return of_kind[i].kinds >> kind & 1;
    if (span_among(name, "true false"))
        return subject.kind == VALUE_BOOL && subject.integer == span_is(name, "true");
    value other = call_argument(state, given, 0, "other");
    for (int i = 0; i < COUNT_OF(operators); i++)
        if (span_among(name, operators[i][0]))
            return value_is_true(value_operate(state, span_of(operators[i][1]), subject, other));
    if (span_is(name, "sameas") && (other.kind == VALUE_NONE || other.kind == VALUE_BOOL))
        return subject.kind == other.kind && value_equals(state, subject, other);
    if (!span_among(name, "odd even divisibleby")) FAIL_UNIMPLEMENTED(state, "the test", name);
    if (!span_is(name, "divisibleby")) other = value_integer(2);
    value remainder = value_operate(state, span_of("%"), subject, other);
    return value_equals(state, remainder, value_integer(span_is(name, "odd")));
}
