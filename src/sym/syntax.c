/* Prints and parses syms, in Python's syntax. */
#include "sym/intern.h"

#include "base/error.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_NESTING = 200, QUOTED_BYTES = 20 };

/* ---- Printing ---- */

typedef struct {
    text_buffer *out;
    bool unfolds; /* writes a name's definition in its place */
} printer;

static void print(const printer *p, const sym *x);

static void print_grouped(const printer *p, const sym *x, bool grouped) {
    text_add(p->out, grouped ? "(" : "");
    print(p, x);
    text_add(p->out, grouped ? ")" : "");
}

static bool is_division(const sym *x) { return x->kind == SYM_FLOOR_DIV || x->kind == SYM_MOD; }

static void print_term(const printer *p, int64_t coefficient, const sym *monomial, bool first) {
    text_buffer *out = p->out;
    bool subtracted = coefficient < 0 && coefficient != INT64_MIN; /* INT64_MIN cannot be negated */
    int64_t shown = subtracted ? -coefficient : coefficient;
    text_add(out, subtracted ? (first ? "-" : " - ") : (first ? "" : " + "));
    if (shown != 1 || !monomial) text_printf(out, "%" PRId64 "%s", shown, monomial ? "*" : "");
    if (monomial) print_grouped(p, monomial, is_division(monomial) && coefficient != 1);
}

/* What is added comes before what is subtracted. */
static void print_sum(const printer *p, const sym *x) {
    bool first = true;
    for (int negative = 0; negative < 2; negative++)
        for (int i = 0; i <= x->term_count; i++) {
            sym_term term = i < x->term_count ? x->terms[i] : (sym_term){x->constant, NULL};
            if (term.coefficient == 0 || (term.coefficient < 0) != negative) continue;
            print_term(p, term.coefficient, term.monomial, first);
            first = false;
        }
}

static void print(const printer *p, const sym *x) {
    text_buffer *out = p->out;
    switch (x->kind) {
    case SYM_CONSTANT: text_printf(out, "%" PRId64, x->constant); break;
    case SYM_SUM: print_sum(p, x); break;
    case SYM_SYMBOL: text_add(out, x->name); break;
    case SYM_LOOP: text_printf(out, "i%d", x->index); break;
    case SYM_NAME:
        if (p->unfolds)
            print_grouped(p, x->a, true);
        else
            text_printf(out, "$%d", x->index);
        break;
    case SYM_PRODUCT:
    case SYM_FLOOR_DIV:
    case SYM_MOD:
        print_grouped(p, x->a, x->a->kind == SYM_SUM || is_division(x->a));
        text_add(out, x->kind == SYM_PRODUCT ? "*" : x->kind == SYM_MOD ? " % " : " // ");
        print_grouped(p, x->b,
                      x->b->kind == SYM_SUM || is_division(x->b) ||
                          (is_division(x) && x->b->kind == SYM_PRODUCT));
        break;
    case SYM_MIN:
    case SYM_MAX:
        text_add(out, x->kind == SYM_MIN ? "min(" : "max(");
        print(p, x->a);
        text_add(out, ", ");
        print(p, x->b);
        text_add(out, ")");
        break;
    default:
        text_add(out, "(");
        print(p, x->a);
        text_add(out, x->kind == SYM_IS_ZERO ? " == 0)" : " >= 0)");
    }
}

void sym_print(text_buffer *out, const sym *x) {
    print(&(printer){out, x->unfolded_weight <= SYM_MAX_WEIGHT}, x);
}

void sym_print_with_names(text_buffer *out, const sym *x) { print(&(printer){out, false}, x); }

/* ---- Parsing ---- */

typedef struct {
    sym_pool *pool;
    const char *at;
    bool declare, failed;
    int nesting;
} parser;

static bool is_digit(char c) { return c >= '0' && c <= '9'; }

size_t sym_name_length(const char *string) {
    return is_digit(*string)
               ? 0
               : strspn(string, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_");
}

void sym_syntax_error(const char *problem, const char *detail, const char *rest) {
    int length = (int)strnlen(rest, QUOTED_BYTES);
    while (length > 1 && (rest[length] & 0xc0) == 0x80) length--; /* whole UTF-8 characters */
    if (length)
        pli_fail(PLI_ERROR_FORMAT, "%s%s at \"%.*s\"", problem, detail, length, rest);
    else
        pli_fail(PLI_ERROR_FORMAT, "%s%s at the end", problem, detail);
}

static const sym *complain(parser *p, const char *problem) {
    if (!p->failed && p->pool->status == PLI_OK) sym_syntax_error(problem, "", p->at);
    p->failed = true;
    return sym_constant(p->pool, 0);
}

static bool take(parser *p, const char *token) {
    p->at += strspn(p->at, " \t");
    if (p->failed || strncmp(p->at, token, strlen(token)) != 0) return false;
    p->at += strlen(token);
    return true;
}

static const sym *parse_sum(parser *p);

static const sym *parse_comparison(parser *p) {
    const sym *a = parse_sum(p);
    if (take(p, "==")) return sym_eq(p->pool, a, parse_sum(p));
    if (take(p, "!=")) return sym_ne(p->pool, a, parse_sum(p));
    if (take(p, "<=")) return sym_le(p->pool, a, parse_sum(p));
    if (take(p, ">=")) return sym_le(p->pool, parse_sum(p), a);
    if (take(p, "<")) return sym_lt(p->pool, a, parse_sum(p));
    if (take(p, ">")) return sym_lt(p->pool, parse_sum(p), a);
    return a;
}

static const sym *closed(parser *p, const sym *x) {
    return take(p, ")") ? x : complain(p, "expected )");
}

static const sym *parse_extremum(parser *p,
                                 const sym *(*make)(sym_pool *, const sym *, const sym *)) {
    const sym *a = parse_sum(p);
    return take(p, ",") ? closed(p, make(p->pool, a, parse_sum(p)))
                        : complain(p, "expected a comma");
}

static const sym *parse_number(parser *p) {
    char *end;
    errno = 0;
    int64_t value = strtoll(p->at, &end, 10);
    if (errno) return complain(p, "the number is too large");
    p->at = end;
    return sym_constant(p->pool, value);
}

static const sym *declare_size(sym_pool *pool, const char *name, size_t length) {
    char *copy = ARENA_NEW(pool->memory, char, length + 1);
    if (copy) return sym_symbol(pool, memcpy(copy, name, length), 0, INT64_MAX, 1);
    pool->status = PLI_ERROR_MEMORY;
    return sym_constant(pool, 0);
}

static const sym *parse_name(parser *p) {
    bool is_name = *p->at == '$';
    size_t length = is_name ? 1 + strspn(p->at + 1, "0123456789") : sym_name_length(p->at);
    if (length == 0) return complain(p, "expected a size");
    const sym *symbol = sym_find(p->pool, p->at, length);
    if (!symbol && (!p->declare || is_name)) return complain(p, "unknown symbol");
    if (!symbol) symbol = declare_size(p->pool, p->at, length);
    p->at += length;
    return symbol;
}

static const sym *parse_factor(parser *p) {
    if (++p->nesting > MAX_NESTING) return complain(p, "too deeply nested");
    const sym *x;
    if (take(p, "("))
        x = closed(p, parse_comparison(p));
    else if (is_digit(p->at[*p->at == '-']))
        x = parse_number(p);
    else if (take(p, "-"))
        x = sym_times(p->pool, parse_factor(p), -1);
    else if (take(p, "min("))
        x = parse_extremum(p, sym_min);
    else if (take(p, "max("))
        x = parse_extremum(p, sym_max);
    else
        x = parse_name(p);
    p->nesting--;
    return x;
}

static const sym *parse_divisor(parser *p) {
    const sym *divisor = parse_factor(p);
    return sym_is(divisor, 0) ? complain(p, "division by zero") : divisor;
}

static const sym *parse_product(parser *p) {
    for (const sym *x = parse_factor(p);;) {
        if (take(p, "*"))
            x = sym_mul(p->pool, x, parse_factor(p));
        else if (take(p, "//"))
            x = sym_floor_div(p->pool, x, parse_divisor(p));
        else if (take(p, "%"))
            x = sym_mod(p->pool, x, parse_divisor(p));
        else
            return x;
    }
}

static const sym *parse_sum(parser *p) {
    for (const sym *x = parse_product(p);;) {
        if (take(p, "+"))
            x = sym_add(p->pool, x, parse_product(p));
        else if (take(p, "-"))
            x = sym_sub(p->pool, x, parse_product(p));
        else
            return x;
    }
}

const sym *sym_parse(sym_pool *pool, const char **cursor, bool declare) {
    parser p = {.pool = pool, .at = *cursor, .declare = declare};
    const sym *x = parse_sum(&p);
    *cursor = p.at;
    if (pool->status == PLI_ERROR_MEMORY) pli_fail(PLI_ERROR_MEMORY, "out of memory");
    return p.failed || pool->status != PLI_OK ? NULL : x;
}
