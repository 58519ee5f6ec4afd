/* Values as Python's str, repr and json.dumps write them. */
#include "lm/common/unicode.h"
#include "lm/text/template/template.h"
#include "lm/text/template/value.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <utf8proc.h>

typedef struct {
    jinja_state *state;
    writer out;
    const json_style *json; /* NULL for repr */
    int level;
} printer;

static void put(printer *to, const char *text) { writer_put(to->state, &to->out, text); }

static void put_code(printer *to, char letter, int digits, int32_t code) {
    char text[16];
    snprintf(text, sizeof text, "\\%c%0*x", letter, digits, (unsigned)code);
    put(to, text);
}

real_digits python_real(double real) {
    real_digits out;
    int decimals = 0;
    do snprintf(out.text, sizeof out.text, "%.*e", decimals, real);
    while (strtod(out.text, NULL) != real && ++decimals < 17);
    int exponent = (int)strtol(strchr(out.text, 'e') + 1, NULL, 10);
    if (exponent >= -4 && exponent < 16)
        snprintf(out.text, sizeof out.text, "%.*f", decimals > exponent ? decimals - exponent : 1,
                 real);
    return out;
}

static void print_real(printer *to, double real) {
    if (!isfinite(real)) {
        if (real < 0) put(to, "-");
        put(to, isnan(real) ? to->json ? "NaN" : "nan" : to->json ? "Infinity" : "inf");
        return;
    }
    real_digits digits = python_real(real);
    state_use_fuel(to->state, 8 * strlen(digits.text));
    put(to, digits.text);
}

static bool needs_code(const printer *to, int32_t code) {
    if (to->json) return code < ' ' || (to->json->ascii && code > '~');
    utf8proc_category_t category = utf8proc_category(code);
    return code != ' ' && (category == UTF8PROC_CATEGORY_CN || category >= UTF8PROC_CATEGORY_ZS);
}

static void print_quoted(printer *to, span text) {
    static const char controls[] = "\n\r\t\b\f", letters[] = "nrtbf";
    state_use_fuel_for_bytes(to->state, text.length);
    bool doubled = to->json ||
                   (memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length));
    const char *quote = doubled ? "\"" : "'";
    put(to, quote);
    for (size_t at = 0; at < text.length;) {
        int32_t code = utf8_next(text, &at);
        const char *control = code < ' ' ? memchr(controls, code, to->json ? 5 : 3) : NULL;
        if (control || code == '\\' || code == (uint8_t)*quote) {
            put(to, "\\");
            writer_put_character(to->state, &to->out, control ? letters[control - controls] : code);
        } else if (!needs_code(to, code)) {
            writer_put_character(to->state, &to->out, code);
        } else if (code < 0x100 && !to->json) {
            put_code(to, 'x', 2, code);
        } else if (code < 0x10000) {
            put_code(to, 'u', 4, code);
        } else if (to->json) {
            put_code(to, 'u', 4, 0xD800 + ((code - 0x10000) >> 10));
            put_code(to, 'u', 4, 0xDC00 + (code & 0x3FF));
        } else {
            put_code(to, 'U', 8, code);
        }
    }
    put(to, quote);
}

static void start_line(printer *to) {
    if (!to->json || !to->json->indent.bytes) return;
    put(to, "\n");
    for (int i = 0; i < to->level; i++) writer_add(to->state, &to->out, to->json->indent);
}

static void print(printer *to, value v);

static void print_items(printer *to, value v) {
    bool dict = v.kind == VALUE_DICT, tuple = v.items->tuple && !to->json;
    const sequence *items = dict ? value_entries(to->state, v).items : v.items;
    if (dict && to->json && to->json->sorted)
        items = sort_by_keys(to->state, items, value_iterate(to->state, v), false).items;
    put(to, dict ? "{" : tuple ? "(" : "[");
    to->level++;
    for (size_t i = 0; i < items->count; i++) {
        value item = items->at[i];
        if (i) writer_add(to->state, &to->out, to->json ? to->json->comma : span_of(", "));
        start_line(to);
        if (dict) {
            value key = item.items->at[0];
            if (to->json && key.kind != VALUE_TEXT)
                key = value_text(value_json(to->state, key, to->json));
            print(to, key);
            writer_add(to->state, &to->out, to->json ? to->json->colon : span_of(": "));
        }
        print(to, dict ? item.items->at[1] : item);
    }
    to->level--;
    if (items->count) start_line(to);
    put(to, dict ? "}" : !tuple ? "]" : items->count == 1 ? ",)" : ")");
}

static void print(printer *to, value v) {
    static const char *const truths[2][2] = {{"False", "True"}, {"false", "true"}};
    char digits[24];
    state_enter(to->state);
    switch (v.kind) {
    case VALUE_NONE: put(to, to->json ? "null" : "None"); break;
    case VALUE_BOOL: put(to, truths[to->json != NULL][v.integer]); break;
    case VALUE_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, v.integer);
        put(to, digits);
        break;
    case VALUE_REAL: v.digits ? put(to, v.digits) : print_real(to, v.real); break;
    case VALUE_TEXT: print_quoted(to, v.text); break;
    case VALUE_LIST:
    case VALUE_DICT: print_items(to, v); break;
    default:
        if (v.kind != VALUE_UNDEFINED || to->json) value_refuse(to->state, "printing", v);
        put(to, "Undefined");
    }
    state_leave(to->state);
}

span value_json(jinja_state *state, value v, const json_style *style) {
    printer to = {.state = state, .json = style};
    print(&to, v);
    return writer_span(&to.out);
}

span value_string(jinja_state *state, value v) {
    if (v.kind == VALUE_TEXT) return v.text;
    return v.kind == VALUE_UNDEFINED ? span_of("") : value_json(state, v, NULL);
}
