/* Methods of strings and dicts. */
#include "lm/template/value.h"
#include "lm/tokenizer/unicode.h"

#include <utf8proc.h>

static bool has_character(work *self, span set, span text, size_t start, size_t end) {
    work_scan(self, set.length);
    return memmem(set.bytes, set.length, text.bytes + start, end - start) != NULL;
}

static span strip(work *self, span text, value characters, int sides) {
    if (value_is_absent(characters)) return span_trim(text, sides);
    span set = value_expect_text(self, characters);
    size_t start = 0, end = text.length;
    for (size_t at = 0; sides & TRIM_START && at < end; start = at) {
        utf8_next(text, &at);
        if (!has_character(self, set, text, start, at)) break;
    }
    for (size_t at = end; sides & TRIM_END && at > start; end = at) {
        utf8_previous(text, &at);
        if (!has_character(self, set, text, at, end)) break;
    }
    return (span){text.bytes + start, end - start};
}

/* The length of the text before the separator, or before white space if that has no bytes. */
static size_t length_before(span text, span separator) {
    if (separator.bytes) {
        const char *found = memmem(text.bytes, text.length, separator.bytes, separator.length);
        return found ? (size_t)(found - text.bytes) : text.length;
    }
    size_t length = 0;
    for (size_t at = 0; at < text.length && !is_python_space(utf8_next(text, &at));) length = at;
    return length;
}

static value split(work *self, span text, value separator, value limit) {
    bool spaces = value_is_absent(separator);
    span mark = spaces ? (span){0} : value_expect_text(self, separator);
    if (!spaces && !mark.length) work_fail(self, PLI_ERROR_UNSUPPORTED, "the separator is empty");
    int64_t most = value_is_absent(limit) ? -1 : value_expect_integer(self, limit);
    value list = value_empty(self, VALUE_LIST);
    for (;;) {
        if (spaces && !(text = span_trim(text, TRIM_START)).length) return list;
        size_t length =
            (int64_t)list.items->count == most ? text.length : length_before(text, mark);
        value_push(self, list, value_text((span){text.bytes, length}));
        if (length == text.length) return list;
        text = span_from(text, length + mark.length);
    }
}

static span replace(work *self, span text, const call_arguments *given) {
    value old = value_text(value_expect_text(self, call_argument(self, given, 0, "old")));
    span replacement = value_expect_text(self, call_argument(self, given, 1, "new"));
    const sequence *pieces = split(self, text, old, call_argument(self, given, 2, "count")).items;
    writer out = {0};
    for (size_t i = 0; i < pieces->count; i++) {
        if (i) writer_add(self, &out, replacement);
        writer_add(self, &out, pieces->at[i].text);
    }
    return writer_span(&out);
}

static bool has_affix(work *self, span text, value affix, bool at_end) {
    const value *each = affix.kind == VALUE_LIST ? affix.items->at : &affix;
    for (size_t left = affix.kind == VALUE_LIST ? affix.items->count : 1; left > 0; left--) {
        span part = value_expect_text(self, *each++);
        if (part.length <= text.length &&
            span_starts_with(span_from(text, at_end ? text.length - part.length : 0), part))
            return true;
    }
    return false;
}

static span change_case(work *self, span text, span style) {
    bool upper = span_is(style, "upper"), title = span_is(style, "title");
    bool starts = title || span_is(style, "capitalize");
    writer out = {0};
    for (size_t at = 0; at < text.length;) {
        int32_t code = utf8_next(text, &at), large = utf8proc_toupper(code),
                small = utf8proc_tolower(code);
        if (code == 0xDF && (upper || starts))
            writer_put(self, &out, upper ? "SS" : "Ss");
        else
            writer_put_character(self, &out, upper || starts ? large : small);
        starts = title && large == small;
    }
    return writer_span(&out);
}

static value text_method(work *self, span name, span text, const call_arguments *given) {
    value first = call_argument(self, given, 0, span_is(name, "split") ? "sep" : "chars");
    if (span_is(name, "strip")) return value_text(strip(self, text, first, TRIM_BOTH));
    if (span_is(name, "lstrip")) return value_text(strip(self, text, first, TRIM_START));
    if (span_is(name, "rstrip")) return value_text(strip(self, text, first, TRIM_END));
    if (span_is(name, "split"))
        return split(self, text, first, call_argument(self, given, 1, "maxsplit"));
    if (span_is(name, "replace")) return value_text(replace(self, text, given));
    if (span_among(name, "startswith endswith") && given->positional.count == 1)
        return value_bool(has_affix(self, text, first, *name.bytes == 'e'));
    if (span_among(name, "upper lower capitalize title"))
        return value_text(change_case(self, text, name));
    if (span_is(name, "join")) {
        value separator = value_text(text);
        return call_filter(self, name, first,
                           &(call_arguments){{.at = &separator, .count = 1}, given->named});
    }
    LACKING(self, "the method", name);
}

static value dict_method(work *self, span name, value dict, const call_arguments *given) {
    if (span_is(name, "items")) return value_entries(self, dict);
    if (span_is(name, "get")) {
        const value *found = value_find(self, dict, call_argument(self, given, 0, "key"));
        if (found) return *found;
        return given->positional.count > 1 ? given->positional.at[1] : (value){.kind = VALUE_NONE};
    }
    if (!span_among(name, "keys values")) LACKING(self, "the method", name);
    value list = value_empty(self, VALUE_LIST);
    for (size_t i = span_is(name, "values"); i < dict.items->count; i += 2)
        value_push(self, list, dict.items->at[i]);
    return list;
}

value call_method(work *self, span name, value object, const call_arguments *given) {
    if (object.kind == VALUE_TEXT)
        return text_method(self, name, value_expect_text(self, object), given);
    if (object.kind == VALUE_DICT) return dict_method(self, name, object, given);
    if (value_is_absent(object)) value_refuse(self, "a method call", object);
    LACKING(self, "the method", name);
}
