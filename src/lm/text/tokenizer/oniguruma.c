/* Rewriting a pattern construct by construct. What is not known to agree is refused. */
#include "lm/text/tokenizer/oniguruma.h"

#include "base/error.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

/* Outside brackets, Oniguruma's \w also takes Latin-1's superscripts and fractions. */
#define CLASS_BARE_WORD CLASS_WORD "\\x{B2}\\x{B3}\\x{B9}\\x{BC}-\\x{BE}"
#define DIGITS "0123456789"

typedef struct {
    const char *next;
    int class_depth;
    text_buffer *out;
} rewriter;

static pli_status refuse(const rewriter *in, size_t length) {
    return FAIL(PLI_ERROR_UNSUPPORTED, "%.*s is not supported", (int)length, in->next);
}

static pli_status replace(rewriter *in, size_t length, const char *replacement) {
    text_add(in->out, replacement);
    in->next += length;
    return PLI_OK;
}

static pli_status keep(rewriter *in, size_t length) {
    text_append(in->out, in->next, length);
    in->next += length;
    return PLI_OK;
}

static bool is_one_of(char c, const char *set) { return c && strchr(set, c); }

static pli_status rewrite_property(rewriter *in) {
    if (in->next[2] != '{') return refuse(in, 2);
    size_t opening = in->next[3] == '^' ? 4 : 3, name_length = strcspn(in->next + opening, "}");
    if (!in->next[opening + name_length]) return refuse(in, opening + name_length);
    bool is_category = name_length <= 2 && strncmp(in->next + opening, "Yi", 2) != 0;
    keep(in, opening);
    /* From 10.40, a bare script name also takes the punctuation that scripts share. */
    if (!is_category && (PCRE2_MAJOR > 10 || PCRE2_MINOR >= 40)) text_add(in->out, "sc:");
    return keep(in, name_length + 1);
}

static pli_status rewrite_escape(rewriter *in) {
    char c = in->next[1];
    bool in_class = in->class_depth > 0;
    switch (c) {
    case '\0': return refuse(in, 1);
    case 's': return replace(in, 2, in_class ? CLASS_SPACE : "[" CLASS_SPACE "]");
    case 'S': return replace(in, 2, in_class ? "\\x{180E}\\S" : "[^" CLASS_SPACE "]");
    case 'w': return replace(in, 2, in_class ? CLASS_WORD : "[" CLASS_BARE_WORD "]");
    case 'W': return in_class ? refuse(in, 2) : replace(in, 2, "[^" CLASS_BARE_WORD "]");
    case 'v': return replace(in, 2, "\\x{B}");
    case 'p':
    case 'P': return rewrite_property(in);
    case 'u':
        if (strspn(in->next + 2, DIGITS "abcdefABCDEF") < 4) return refuse(in, 2);
        text_printf(in->out, "\\x{%.4s}", in->next + 2);
        return replace(in, 6, "");
    case 'x': /* from \x80 up, Oniguruma means a byte and PCRE2 a character */
        if (in->next[2] == '{') return keep(in, 3);
        return is_one_of(in->next[2], "01234567") ? keep(in, 2) : refuse(in, 2);
    default: break;
    }
    bool is_named = (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z');
    return !is_named || is_one_of(c, "dDtnrfaeAzZ") ? keep(in, 2) : refuse(in, 2);
}

static pli_status rewrite_class_member(rewriter *in) {
    const char *at = in->next;
    if (at[0] == '&' && at[1] == '&') return refuse(in, 2);
    if (at[0] == '[') { /* a class within a class is a union */
        if (is_one_of(at[1], ":^]-")) return refuse(in, 2);
        in->class_depth++;
        return replace(in, 1, "");
    }
    if (at[0] == ']' && --in->class_depth > 0)
        return at[1] == '-' || at[-1] == '-' ? refuse(in, 1) : replace(in, 1, "");
    return at[0] == '^' ? replace(in, 1, "\\^") : keep(in, 1);
}

static pli_status open_class(rewriter *in) {
    size_t length = in->next[1] == '^' ? 2 : 1;
    in->class_depth = 1;
    return keep(in, length + (in->next[length] == ']'));
}

static pli_status open_group(rewriter *in) {
    static const char *const shared[] = {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>"};
    if (!is_one_of(in->next[1], "?*")) return keep(in, 1);
    for (int i = 0; i < COUNT_OF(shared); i++)
        if (strncmp(in->next, shared[i], strlen(shared[i])) == 0)
            return keep(in, strlen(shared[i]));
    return refuse(in, strnlen(in->next, 4));
}

/* Oniguruma reads {1,3}+ and {3}? as a repeat of a repeat, and {,3} as {0,3}. */
static pli_status rewrite_interval(rewriter *in) {
    size_t inside = strspn(in->next + 1, DIGITS ","), length = inside + 2;
    if (!inside || in->next[inside + 1] != '}') return keep(in, 1);
    bool exact = !memchr(in->next, ',', length);
    if (in->next[length] == '+' || (exact && in->next[length] == '?'))
        return refuse(in, length + 1);
    return in->next[1] == ',' && inside > 1 ? replace(in, 1, "{0") : keep(in, 1);
}

static pli_status rewrite_construct(rewriter *in) {
    if (*in->next == '\\') return rewrite_escape(in);
    if (in->class_depth) return rewrite_class_member(in);
    switch (*in->next) {
    case '[': return open_class(in);
    case '(': return open_group(in);
    case '{': return rewrite_interval(in);
    default: return keep(in, 1);
    }
}

pli_status oniguruma_to_pcre2(span source, text_buffer *out) {
    rewriter in = {.next = source.bytes, .out = out};
    text_add(out, "(*LF)(?m)"); /* ^ and $ match at every line */
    while (in.next < source.bytes + source.length) TRY(rewrite_construct(&in));
    return buffer_status(out);
}
