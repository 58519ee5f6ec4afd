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

/* Of the widths and precisions, only those of one or two digits are implemented. */
static void write_number(work *self, writer *out, span flags, char letter, value number) {
    char pattern[16], digits[512];
    size_t run = 0;
    for (size_t i = 0; i < flags.length && run < 3; i++)
        run = flags.bytes[i] == '.' ? 0 : run + (flags.bytes[i] != '0' || run);
    if (!value_is_number(number)) value_refuse(self, "formatting a number", number);
    const char *dot = memchr(flags.bytes, '.', flags.length);
    if (flags.length > 6 || run > 2 ||
        (dot && (letter != 'f' || dot != memrchr(flags.bytes, '.', flags.length))) ||
        (letter != 'f' && !value_is_whole(number)))
        LACKING(self, "this number with the format", flags);
    snprintf(pattern, sizeof pattern, "%%%.*s%s", (int)flags.length, flags.bytes,
             letter == 'f' ? "f" : "lld");
    if (letter == 'f')
        snprintf(digits, sizeof digits, pattern, value_number(number));
    else
        snprintf(digits, sizeof digits, pattern, (long long)number.integer);
    writer_put(self, out, digits);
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

span format_percent(work *self, span text, value given) {
    bool many = given.kind == VALUE_LIST && given.items->tuple;
    size_t count = many ? given.items->count : 1, used = 0;
    writer out = {0};
    for (char stop; writer_add(self, &out, take_until(&text, "%", &stop)), stop;) {
        work_spend(self, 1);
        value item = {0};
        if (span_starts_with(text, span_of("("))) {
            text = span_from(text, 1);
            item = value_item(self, given, value_text(take_until(&text, ")", &stop)));
            if (item.kind == VALUE_UNDEFINED) value_refuse(self, "formatting", item);
        }
        span flags = take_flags(&text), letter = {text.bytes, text.length > 0};
        if (!span_among(letter, flags.length ? "d f" : "s r d f %"))
            LACKING(self, "the format", text);
        text = span_from(text, 1);
        if (*letter.bytes == '%') {
            writer_put(self, &out, "%");
            continue;
        }
        if (item.kind == VALUE_UNDEFINED && used == count)
            WRONG(self, "a format has too few values");
        if (item.kind == VALUE_UNDEFINED) item = many ? given.items->at[used] : given, used++;
        if (span_among(letter, "d f"))
            write_number(self, &out, flags, *letter.bytes, item);
        else
            writer_add(self, &out,
                       *letter.bytes == 's' ? value_string(self, item)
                                            : value_json(self, item, NULL));
    }
    if (used < count && (many || (given.kind != VALUE_DICT && given.kind != VALUE_LIST)))
        WRONG(self, "a format has too many values");
    return writer_span(&out);
}

static void write_field(work *self, writer *out, span field, const call_arguments *given,
                        size_t *next) {
    char colon;
    span name = take_until(&field, ":", &colon);
    value index = name.length ? value_parse_number(name) : value_integer((int64_t)(*next)++);
    const value *item =
        index.kind != VALUE_INTEGER ? value_find(self, given->named, value_text(name))
        : (size_t)index.integer < given->positional.count ? &given->positional.at[index.integer]
                                                          : NULL;
    if (!item) WRONG(self, "a format has no value for {%.*s}", SPAN_SHOWN(name));
    span flags = take_flags(&field);
    if (!flags.length && !field.length)
        writer_add(self, out, value_string(self, *item));
    else if (span_among(field, "d f"))
        write_number(self, out, flags, *field.bytes, *item);
    else
        LACKING(self, "the format", field);
}

span format_braces(work *self, span text, const call_arguments *given) {
    writer out = {0};
    size_t next = 0;
    for (char brace, stop; writer_add(self, &out, take_until(&text, "{}", &brace)), brace;) {
        work_spend(self, 1);
        if (text.length && *text.bytes == brace) {
            writer_add(self, &out, (span){text.bytes, 1});
            text = span_from(text, 1);
            continue;
        }
        span field = take_until(&text, "}", &stop);
        if (brace == '}' || !stop) WRONG(self, "a format has a single \"%c\"", brace);
        write_field(self, &out, field, given, &next);
    }
    return writer_span(&out);
}

value format_indent(work *self, value subject, const call_arguments *given) {
    value width = call_argument(self, given, 0, "width");
    if (width.kind == VALUE_UNDEFINED) width = value_integer(4);
    if (width.kind != VALUE_TEXT)
        width = value_operate(self, span_of("*"), value_text(span_of(" ")), width);
    bool first = value_is_true(call_argument(self, given, 1, "first"));
    bool blank = value_is_true(call_argument(self, given, 2, "blank"));
    value ended = value_operate(self, span_of("+"), subject, value_text(span_of("\n")));
    const sequence *lines = split_lines(self, value_expect_text(self, ended)).items;
    writer out = {0};
    for (size_t i = 0; i < lines->count; i++) {
        if (i) writer_put(self, &out, "\n");
        if (i ? blank || lines->at[i].text.length : first)
            writer_add(self, &out, value_expect_text(self, width));
        writer_add(self, &out, lines->at[i].text);
    }
    return (value){VALUE_TEXT, .markup = subject.markup, .text = writer_span(&out)};
}

value format_escape(work *self, value subject) {
    static const char marks[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;",
                                                               "&#34;"};
    if (subject.markup) return subject;
    span text = value_string(self, subject);
    work_scan(self, text.length);
    writer out = {0};
    for (char mark; writer_add(self, &out, take_until(&text, marks, &mark)), mark;)
        writer_put(self, &out, entities[strchr(marks, mark) - marks]);
    return (value){VALUE_TEXT, .markup = true, .text = writer_span(&out)};
}
