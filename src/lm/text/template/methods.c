/* Methods of strings, lists and dicts. */
#include "lm/common/unicode.h"
#include "lm/text/template/value.h"

#include <utf8proc.h>

static bool has_character(jinja_state *state, span set, span text, size_t start, size_t end) {
    state_use_fuel_for_bytes(state, set.length);
    return memmem(set.bytes, set.length, text.bytes + start, end - start) != NULL;
}

static span strip(jinja_state *state, span text, value characters, int sides) {
    if (value_is_absent(characters)) return span_trim(text, sides);
    span set = value_expect_text(state, characters);
    size_t start = 0, end = text.length;
    for (size_t at = 0; sides & TRIM_START && at < end; start = at) {
        utf8_next(text, &at);
        if (!has_character(state, set, text, start, at)) break;
    }
    for (size_t at = end; sides & TRIM_END && at > start; end = at) {
        utf8_previous(text, &at);
        if (!has_character(state, set, text, at, end)) break;
    }
    return (span){text.bytes + start, end - start};
}

/* The length of the text before the separator, or before white space if the separator is NULL. */
static size_t length_before(span text, span separator) {
    if (separator.bytes) {
        const char *found = memmem(text.bytes, text.length, separator.bytes, separator.length);
        return found ? (size_t)(found - text.bytes) : text.length;
    }
    size_t length = 0;
    for (size_t at = 0; at < text.length && !is_python_space(utf8_next(text, &at));) length = at;
    return length;
}

static value split(jinja_state *state, span text, value separator, value limit) {
    bool spaces = value_is_absent(separator);
    span mark = spaces ? (span){0} : value_expect_text(state, separator);
    if (!spaces && !mark.length) state_fail(state, PLI_ERROR_UNSUPPORTED, "the separator is empty");
    int64_t most = value_is_absent(limit) ? -1 : value_expect_integer(state, limit);
    value list = value_empty(state, VALUE_LIST);
    for (;;) {
        if (spaces && !(text = span_trim(text, TRIM_START)).length) return list;
        size_t length =
            (int64_t)list.items->count == most ? text.length : length_before(text, mark);
        value_push(state, list, value_text((span){text.bytes, length}));
        if (length == text.length) return list;
        text = span_from(text, length + mark.length);
    }
}

static span replace(jinja_state *state, span text, const call_arguments *given) {
    value old = value_text(value_expect_text(state, call_argument(state, given, 0, "old")));
    span replacement = value_expect_text(state, call_argument(state, given, 1, "new"));
    const sequence *pieces = split(state, text, old, call_argument(state, given, 2, "count")).items;
    writer out = {0};
    for (size_t i = 0; i < pieces->count; i++) {
        if (i) writer_add(state, &out, replacement);
        writer_add(state, &out, pieces->at[i].text);
    }
    return writer_span(&out);
}

static bool has_affix(jinja_state *state, span text, value affix, bool at_end) {
    const value *each = affix.kind == VALUE_LIST ? affix.items->at : &affix;
    for (size_t left = affix.kind == VALUE_LIST ? affix.items->count : 1; left > 0; left--) {
        span part = value_expect_text(state, *each++);
        if (part.length <= text.length &&
            span_starts_with(span_from(text, at_end ? text.length - part.length : 0), part))
            return true;
    }
    return false;
}

static span change_case(jinja_state *state, span text, span style) {
    bool upper = span_is(style, "upper"), title = span_among(style, "title |title");
    bool starts = title || span_is(style, "capitalize");
    writer out = {0};
    for (size_t at = 0; at < text.length;) {
        int32_t code = utf8_next(text, &at), large = utf8proc_toupper(code),
                small = utf8proc_tolower(code);
        if (code == 0xDF && (upper || starts))
            writer_put(state, &out, upper ? "SS" : "Ss");
        else
            writer_put_character(state, &out, upper || starts ? large : small);
        /* The filter's words start only after white space, a hyphen or an opening bracket. */
        starts = span_is(style, "|title")
                     ? is_python_space(code) || (code && code < 0x80 && strchr("-({[<", code))
                     : title && large == small;
    }
    return writer_span(&out);
}

value split_lines(jinja_state *state, span text) {
    value list = value_empty(state, VALUE_LIST);
    size_t start = 0;
    for (size_t at = 0, end = 0; at < text.length; end = at) {
        int32_t code = utf8_next(text, &at);
        if (!is_python_space(code) ||
            !((code >= '\n' && code < 0x1F) || code == 0x85 || code == 0x2028 || code == 0x2029))
            continue;
        at += code == '\r' && at < text.length && text.bytes[at] == '\n';
        value_push(state, list, value_text((span){text.bytes + start, end - start}));
        start = at;
    }
    if (start < text.length) value_push(state, list, value_text(span_from(text, start)));
    return list;
}

static value reversed(jinja_state *state, value v) {
    return value_is_absent(v) ? v : call_filter(state, span_of("reverse"), v, NULL);
}

static value split_from_end(jinja_state *state, span text, value separator, value limit) {
    value parts =
        split(state, reversed(state, value_text(text)).text, reversed(state, separator), limit);
    for (size_t i = 0; i < parts.items->count; i++)
        parts.items->at[i] = reversed(state, parts.items->at[i]);
    return reversed(state, parts);
}

/* Implements find, index and partition, and their "r" variants, which search from the end. */
static value search(jinja_state *state, span name, span text, value wanted) {
    bool backward = *name.bytes == 'r';
    value_expect_text(state, wanted);
    const sequence *sides =
        (backward ? split_from_end : split)(state, text, wanted, value_integer(1)).items;
    bool found = sides->count == 2;
    if (span_among(name, "partition rpartition")) {
        value none = value_text(span_of(""));
        value parts =
            value_pair(state, !found && backward ? none : sides->at[0], found ? wanted : none);
        value_push(state, parts, !found && !backward ? none : sides->at[found]);
        return parts;
    }
    if (!found && span_among(name, "index rindex"))
        FAIL_INVALID(state, "the substring is not found");
    return found ? call_filter(state, span_of("length"), sides->at[0], NULL) : value_integer(-1);
}

static bool is_all(span name, span text) {
    for (size_t at = 0; at < text.length;) {
        int32_t code = utf8_next(text, &at);
        utf8proc_category_t category = utf8proc_category(code);
        if (span_is(name, "isspace") ? !is_python_space(code)
            : span_is(name, "isdigit")
                ? category != UTF8PROC_CATEGORY_ND
                : category < UTF8PROC_CATEGORY_LU || category > UTF8PROC_CATEGORY_LO)
            return false;
    }
    return text.length > 0;
}

static value remove_affix(jinja_state *state, span text, value affix, bool at_end) {
    size_t length = value_expect_text(state, affix).length;
    if (!has_affix(state, text, affix, at_end)) return value_text(text);
    return value_text((span){text.bytes + (at_end ? 0 : length), text.length - length});
}

static value text_method(jinja_state *state, span name, span text, const call_arguments *given) {
    value first =
        call_argument(state, given, 0, span_among(name, "split rsplit") ? "sep" : "chars");
    if (span_is(name, "strip")) return value_text(strip(state, text, first, TRIM_BOTH));
    if (span_is(name, "lstrip")) return value_text(strip(state, text, first, TRIM_START));
    if (span_is(name, "rstrip")) return value_text(strip(state, text, first, TRIM_END));
    if (span_among(name, "split rsplit"))
        return (span_is(name, "split") ? split : split_from_end)(
            state, text, first, call_argument(state, given, 1, "maxsplit"));
    if (span_is(name, "replace")) return value_text(replace(state, text, given));
    if (span_among(name, "startswith endswith") && given->positional.count == 1)
        return value_bool(has_affix(state, text, first, *name.bytes == 'e'));
    if (span_among(name, "upper lower capitalize title |title"))
        return value_text(change_case(state, text, name));
    if (span_is(name, "format")) return value_text(format_braces(state, text, given));
    if (span_is(name, "splitlines") && !value_is_true(call_argument(state, given, 0, "keepends")))
        return split_lines(state, text);
    if (span_among(name, "isspace isdigit isalpha")) return value_bool(is_all(name, text));
    if (span_among(name, "removeprefix removesuffix"))
        return remove_affix(state, text, first, span_is(name, "removesuffix"));
    if (span_among(name, "find rfind index rindex partition rpartition") &&
        given->positional.count == 1)
        return search(state, name, text, first);
    if (span_is(name, "count") && given->positional.count == 1 && first.kind == VALUE_TEXT)
        return value_integer((int64_t)split(state, text, first, (value){0}).items->count - 1);
    if (span_is(name, "join")) {
        value separator = value_text(text);
        return call_filter(state, name, first,
                           &(call_arguments){{.at = &separator, .count = 1}, given->named});
    }
    FAIL_UNIMPLEMENTED(state, "the method", name);
}

static value dict_method(jinja_state *state, span name, value dict, const call_arguments *given) {
    if (span_is(name, "copy")) return dict;
    if (span_is(name, "items")) return value_entries(state, dict);
    if (span_is(name, "get")) {
        const value *found = value_find(state, dict, call_argument(state, given, 0, "key"));
        if (found) return *found;
        return given->positional.count > 1 ? given->positional.at[1] : (value){.kind = VALUE_NONE};
    }
    if (!span_among(name, "keys values")) FAIL_UNIMPLEMENTED(state, "the method", name);
    value list = value_empty(state, VALUE_LIST);
    for (size_t i = span_is(name, "values"); i < dict.items->count; i += 2)
        value_push(state, list, dict.items->at[i]);
    return list;
}

static value list_method(jinja_state *state, span name, value list, const call_arguments *given) {
    if (span_is(name, "copy")) return list;
    if (!span_among(name, "index count") || given->positional.count != 1)
        FAIL_UNIMPLEMENTED(state, "the method", name);
    int64_t count = 0;
    for (size_t i = 0; i < list.items->count; i++) {
        count += value_equals(state, list.items->at[i], given->positional.at[0]);
        if (count && span_is(name, "index")) return value_integer((int64_t)i);
    }
    if (span_is(name, "index")) FAIL_INVALID(state, "the item is not in the list");
    return value_integer(count);
}

static value cycle(jinja_state *state, value loop, const sequence *choices) {
    int64_t index =
        value_expect_integer(state, value_item(state, loop, value_text(span_of("index0"))));
    if (!choices->count) FAIL_INVALID(state, "loop.cycle has nothing to cycle through");
    return choices->at[(size_t)index % choices->count];
}

value call_method(jinja_state *state, span name, value object, const call_arguments *given) {
    if (object.kind == VALUE_TEXT) {
        if (object.markup && span_among(name, "join format replace"))
            FAIL_UNIMPLEMENTED(state, "on a safe string, the method", name);
        value result = text_method(state, name, value_expect_text(state, object), given);
        result.markup = object.markup && result.kind == VALUE_TEXT && !span_is(name, "|title");
        return result;
    }
    if (object.kind == VALUE_DICT) return dict_method(state, name, object, given);
    if (object.kind == VALUE_LIST) return list_method(state, name, object, given);
    if (object.kind == VALUE_NAMESPACE && span_is(name, "cycle"))
        return cycle(state, object, &given->positional);
    if (value_is_absent(object)) value_refuse(state, "a method call", object);
    FAIL_UNIMPLEMENTED(state, "the method", name);
}
