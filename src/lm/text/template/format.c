/* Formatting strings: %, str.format, indenting, and the escapes of HTML. */
#include "lm/text/template/value.h"

#include <stdio.h>

/* Moves `text` past the first of `stops`, and gives what came before it. *stop is 0 at the end. */
static span take_until(span *text, const char *stops, char *stop) {
    size_t length = 0;
    while (length < text->length && !(text->bytes[length] && strchr(stops, text->bytes[length])))
        length++;
    span before = {text->bytes, length};
    *stop = length < text->length ? text->bytes[length] : 0;
    *text = span_from(*text, length + (*stop != 0));
    return before;
}

/* A width or a precision may have at most two digits. */
static void write_number(jinja_state *state, writer *out, span flags, char letter, value number) {
    char pattern[16], digits[512];
    size_t run = 0;
    for (size_t i = 0; i < flags.length && run < 3; i++)
        run = flags.bytes[i] == '.' ? 0 : run + (flags.bytes[i] != '0' || run);
    if (!value_is_number(number)) value_refuse(state, "formatting a number", number);
    const char *dot = memchr(flags.bytes, '.', flags.length);
    if (flags.length > 6 || run > 2 ||
        (dot && (letter != 'f' || dot != memrchr(flags.bytes, '.', flags.length))) ||
        (letter != 'f' && !value_is_integral(number)))
        FAIL_UNIMPLEMENTED(state, "this number with the format", flags);
    snprintf(pattern, sizeof pattern, "%%%.*s%s", (int)flags.length, flags.bytes,
             letter == 'f' ? "f" : "lld");
    if (letter == 'f')
        snprintf(digits, sizeof digits, pattern, value_number(number));
    else
        snprintf(digits, sizeof digits, pattern, (long long)number.integer);
    writer_put(state, out, digits);
}

static span take_flags(span *text) {
    size_t length = 0;
    while (length < text->length && text->bytes[length] &&
           strchr("0123456789.", text->bytes[length]))
        length++;
    span flags = {text->bytes, length};
    *text = span_from(*text, length);
    return flags;
}

span format_percent(jinja_state *state, span text, value given) {
    bool many = given.kind == VALUE_LIST && given.items->tuple;
    size_t count = many ? given.items->count : 1, used = 0;
    writer out = {0};
    for (char stop; writer_add(state, &out, take_until(&text, "%", &stop)), stop;) {
        state_use_fuel(state, 1);
        value item = {0};
        if (span_starts_with(text, span_of("("))) {
            text = span_from(text, 1);
            item = value_item(state, given, value_text(take_until(&text, ")", &stop)));
            if (item.kind == VALUE_UNDEFINED) value_refuse(state, "formatting", item);
        }
        span flags = take_flags(&text), letter = {text.bytes, text.length > 0};
        if (!span_among(letter, flags.length ? "d f" : "s r d f %"))
            FAIL_UNIMPLEMENTED(state, "the format", text);
        text = span_from(text, 1);
        if (*letter.bytes == '%') {
            writer_put(state, &out, "%");
            continue;
        }
        if (item.kind == VALUE_UNDEFINED && used == count)
            FAIL_INVALID(state, "a format has too few values");
        if (item.kind == VALUE_UNDEFINED) item = many ? given.items->at[used] : given, used++;
        if (span_among(letter, "d f"))
            write_number(state, &out, flags, *letter.bytes, item);
        else
            writer_add(state, &out,
                       *letter.bytes == 's' ? value_string(state, item)
                                            : value_json(state, item, NULL));
    }
    if (used < count && (many || (given.kind != VALUE_DICT && given.kind != VALUE_LIST)))
        FAIL_INVALID(state, "a format has too many values");
    return writer_span(&out);
}

static void write_field(jinja_state *state, writer *out, span field, const call_arguments *given,
                        size_t *next) {
    char colon;
    span name = take_until(&field, ":", &colon);
    value index = name.length ? value_parse_number(name) : value_integer((int64_t)(*next)++);
    const value *item =
        index.kind != VALUE_INTEGER ? value_find(state, given->named, value_text(name))
        : (size_t)index.integer < given->positional.count ? &given->positional.at[index.integer]
                                                          : NULL;
    if (!item) FAIL_INVALID(state, "a format has no value for {%.*s}", SPAN_SHOWN(name));
    span flags = take_flags(&field);
    if (!flags.length && !field.length)
        writer_add(state, out, value_string(state, *item));
    else if (span_among(field, "d f"))
        write_number(state, out, flags, *field.bytes, *item);
    else
        FAIL_UNIMPLEMENTED(state, "the format", field);
}

span format_braces(jinja_state *state, span text, const call_arguments *given) {
    writer out = {0};
    size_t next = 0;
    for (char brace, stop; writer_add(state, &out, take_until(&text, "{}", &brace)), brace;) {
        state_use_fuel(state, 1);
        if (text.length && *text.bytes == brace) {
            writer_add(state, &out, (span){text.bytes, 1});
            text = span_from(text, 1);
            continue;
        }
        span field = take_until(&text, "}", &stop);
        if (brace == '}' || !stop) FAIL_INVALID(state, "a format has a single \"%c\"", brace);
        write_field(state, &out, field, given, &next);
    }
    return writer_span(&out);
}

value format_indent(jinja_state *state, value subject, const call_arguments *given) {
    value width = call_argument(state, given, 0, "width");
    if (width.kind == VALUE_UNDEFINED) width = value_integer(4);
    if (width.kind != VALUE_TEXT)
        width = value_operate(state, span_of("*"), value_text(span_of(" ")), width);
    bool first = value_is_true(call_argument(state, given, 1, "first"));
    bool blank = value_is_true(call_argument(state, given, 2, "blank"));
    value ended = value_operate(state, span_of("+"), subject, value_text(span_of("\n")));
    const sequence *lines = split_lines(state, value_expect_text(state, ended)).items;
    writer out = {0};
    for (size_t i = 0; i < lines->count; i++) {
        if (i) writer_put(state, &out, "\n");
        if (i ? blank || lines->at[i].text.length : first)
            writer_add(state, &out, value_expect_text(state, width));
        writer_add(state, &out, lines->at[i].text);
    }
    return (value){VALUE_TEXT, .markup = subject.markup, .text = writer_span(&out)};
}

value format_escape(jinja_state *state, value subject) {
    static const char marks[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;",
                                                               "&#34;"};
    if (subject.markup) return subject;
    span text = value_string(state, subject);
    state_use_fuel_for_bytes(state, text.length);
    writer out = {0};
    for (char mark; writer_add(state, &out, take_until(&text, marks, &mark)), mark;)
        writer_put(state, &out, entities[strchr(marks, mark) - marks]);
    return (value){VALUE_TEXT, .markup = true, .text = writer_span(&out)};
}
