/* Splitting a template into tokens, with Jinja's trim_blocks and lstrip_blocks. */
#include "lm/common/unicode.h"
#include "lm/text/template/syntax.h"

#include <stdlib.h>

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

typedef struct {
    jinja_state *state;
    const char *start, *at; /* the source ends in its only NUL */
    token *tokens;
    size_t count, capacity;
} lexer;

static void advance(lexer *in, size_t bytes) {
    for (; bytes > 0; bytes--) in->state->line += *in->at++ == '\n';
}

static bool sees(const lexer *in, const char *text) {
    return strncmp(in->at, text, strlen(text)) == 0;
}

static token *emit(lexer *in, token_kind kind, size_t length) {
    state_reserve(in->state, &in->tokens, in->count, &in->capacity, in->count + 1, sizeof(token));
    token *added = &in->tokens[in->count++];
    *added = (token){.kind = kind, .line = in->state->line, .text = {in->at, length}};
    advance(in, length);
    return added;
}

static void skip_space(lexer *in) {
    for (size_t width = 0; *in->at && is_python_space(utf8_next((span){in->at, 4}, &width));) {
        advance(in, width);
        width = 0;
    }
}

/* Reads what follows a backslash, as Python does, and returns where it ends. */
static const char *unescape(lexer *in, const char *at, writer *out) {
    static const char names[] = "abfnrtv\\'\"", meanings[] = "\a\b\f\n\r\t\v\\'\"";
    const char *name = strchr(names, *at);
    if (name) writer_add(in->state, out, (span){meanings + (name - names), 1});
    if (name || *at == '\n') return at + 1;
    size_t hex = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    char digits[9] = "";
    size_t count = 0;
    for (at += hex > 0;
         count < (hex ? hex : 3) && *at && strchr(hex ? DIGITS "abcdefABCDEF" : "01234567", *at);)
        digits[count++] = *at++;
    if (count < hex) FAIL_INVALID(in->state, "an escape in a string is cut short");
    writer_put_character(in->state, out,
                         count ? (int32_t)strtoll(digits, NULL, hex ? 16 : 8) : '\\');
    return at;
}

static void lex_string(lexer *in) {
    writer text = {0};
    const char *at = in->at + 1;
    while (*at != *in->at) {
        if (!*at || (*at == '\\' && !at[1])) FAIL_INVALID(in->state, "a string is never closed");
        if (*at == '\\')
            at = unescape(in, at + 1, &text);
        else
            writer_add(in->state, &text, (span){at++, 1});
    }
    emit(in, TOKEN_LITERAL, (size_t)(at + 1 - in->at))->literal = value_text(writer_span(&text));
}

static void lex_number(lexer *in) {
    size_t whole = strspn(in->at, DIGITS), length = whole;
    bool attribute = in->at[-1] == '.';
    if (!attribute && in->at[length] == '.' && strspn(in->at + length + 1, DIGITS))
        length += 1 + strspn(in->at + length + 1, DIGITS);
    if (in->at[length] == 'e' || in->at[length] == 'E') {
        size_t sign = 1 + (in->at[length + 1] == '-' || in->at[length + 1] == '+');
        size_t exponent = strspn(in->at + length + sign, DIGITS);
        length += exponent ? sign + exponent : 0;
    }
    value number = value_parse_number((span){in->at, length});
    if (number.kind == VALUE_UNDEFINED) FAIL_INVALID(in->state, "a number is too large");
    emit(in, TOKEN_LITERAL, length)->literal = number;
}

/* Moves past a tag's closing delimiter. `modifier` is the character just before it. */
static void close_tag(lexer *in, char modifier, bool block) {
    advance(in, 2);
    if (modifier == '-') skip_space(in);
    if (block && modifier != '-' && modifier != '+' && *in->at == '\n') advance(in, 1);
}

static void lex_tag(lexer *in, bool block) {
    for (int braces = 0;;) {
        skip_space(in);
        char first = *in->at;
        if (!first) FAIL_INVALID(in->state, "a tag is never closed");
        size_t modified = first == '-' || (first == '+' && block);
        if (braces <= 0 && strncmp(in->at + modified, block ? "%}" : "}}", 2) == 0) {
            emit(in, TOKEN_CLOSE, modified);
            close_tag(in, first, block);
            return;
        }
        braces += (first == '{') - (first == '}');
        if (first == '"' || first == '\'')
            lex_string(in);
        else if (strchr(DIGITS, first))
            lex_number(in);
        else if (strchr(LETTERS, first))
            emit(in, TOKEN_NAME, strspn(in->at, LETTERS DIGITS));
        else if (span_among((span){in->at, 2}, "== != <= >= // **"))
            emit(in, TOKEN_OPERATOR, 2);
        else
            emit(in, TOKEN_OPERATOR, utf8_width(first));
    }
}

static void skip_comment(lexer *in) {
    const char *end = strstr(in->at, "#}");
    if (!end) FAIL_INVALID(in->state, "a comment is never closed");
    const char *modifier = end > in->at ? end - 1 : end;
    advance(in, (size_t)(end - in->at));
    close_tag(in, *modifier, true);
}

/* If the tag at `at` holds just this word, returns its closing delimiter, and otherwise NULL. */
static const char *bare_tag_end(const char *at, const char *word) {
    if (strncmp(at, "{%", 2) != 0) return NULL;
    at += 2 + (at[2] == '-' || at[2] == '+');
    at += strspn(at, " \t\n");
    if (strncmp(at, word, strlen(word)) != 0) return NULL;
    at += strlen(word);
    at += strspn(at, " \t\n");
    at += *at == '-' || *at == '+';
    return strncmp(at, "%}", 2) == 0 ? at : NULL;
}

/* Emits the text up to the next tag, without the white space that the tag strips. In a raw block,
 * only endraw is a tag. */
static void lex_text(lexer *in, bool raw) {
    const char *tag = in->at;
    while (*tag && !(raw ? bare_tag_end(tag, "endraw") != NULL
                         : tag[0] == '{' && tag[1] && strchr("{%#", tag[1])))
        tag++;
    span text = {in->at, (size_t)(tag - in->at)};
    size_t kept = text.length, trimmed = span_trim(text, TRIM_END).length;
    if (*tag && tag[2] == '-') {
        kept = trimmed;
    } else if (*tag && tag[1] != '{' && tag[2] != '+') {
        const char *line = tag;
        while (line > in->at + trimmed && line[-1] != '\n') line--;
        if (line == in->start || line[-1] == '\n') kept = (size_t)(line - in->at);
    }
    if (kept) emit(in, TOKEN_TEXT, kept);
    advance(in, text.length - kept);
}

/* trim_blocks applies to a raw block's closing tag, and not to its opening one. */
static void lex_raw(lexer *in, const char *end) {
    advance(in, (size_t)(end - in->at));
    close_tag(in, end[-1], false);
    lex_text(in, true);
    if (!(end = bare_tag_end(in->at, "endraw")))
        FAIL_INVALID(in->state, "a raw block is never closed");
    advance(in, (size_t)(end - in->at));
    close_tag(in, end[-1], true);
}

/* Jinja reads every kind of line end as LF, and drops one that ends the template. */
static const char *normalize(jinja_state *state, span source) {
    if (utf8_valid_length(source) < source.length || memchr(source.bytes, 0, source.length))
        FAIL_INVALID(state, "the template is not UTF-8 text");
    char *copy = STATE_NEW(state, char, source.length + 2), *end = copy;
    for (size_t i = 0; i < source.length; i++) {
        if (source.bytes[i] == '\n' && i > 0 && source.bytes[i - 1] == '\r') continue;
        *end = source.bytes[i];
        if (*end++ == '\r') end[-1] = '\n';
    }
    if (end > copy && end[-1] == '\n') end[-1] = '\0';
    return copy;
}

const token *lex_template(jinja_state *state, span source) {
    lexer in = {.state = state};
    in.start = in.at = normalize(state, source);
    for (lex_text(&in, false); *in.at; lex_text(&in, false)) {
        const char *raw = bare_tag_end(in.at, "raw");
        bool comment = sees(&in, "{#"), block = sees(&in, "{%");
        size_t length = 2 + (in.at[2] == '-' || in.at[2] == '+');
        if (raw) {
            lex_raw(&in, raw);
        } else if (comment) {
            advance(&in, length);
            skip_comment(&in);
        } else {
            emit(&in, block ? TOKEN_STATEMENT : TOKEN_PRINT, length);
            lex_tag(&in, block);
        }
    }
    emit(&in, TOKEN_END, 0);
    return in.tokens;
}
