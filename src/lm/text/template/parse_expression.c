/* Parses expressions by recursive descent, with Jinja's precedence. */
#include "lm/text/template/syntax.h"

syntax *syntax_new(parser *in, syntax_kind kind, syntax *a, syntax *b) {
    syntax *node = STATE_NEW(in->state, syntax, 1);
    *node = (syntax){.kind = kind, .line = in->next->line, .a = a, .b = b};
    in->state->line = node->line;
    return node;
}

static syntax *named(parser *in, syntax_kind kind, span name, syntax *a, syntax *b) {
    syntax *node = syntax_new(in, kind, a, b);
    node->name = name;
    return node;
}

static syntax *constant(parser *in, value literal) {
    syntax *node = syntax_new(in, SYNTAX_LITERAL, NULL, NULL);
    node->literal = literal;
    return node;
}

static bool is_among(const token *given, const char *words) {
    return (given->kind == TOKEN_NAME || given->kind == TOKEN_OPERATOR) &&
           span_among(given->text, words);
}

bool parser_take(parser *in, const char *word) {
    bool found = is_among(in->next, word);
    in->next += found;
    return found;
}

void parser_refuse(parser *in, const char *expected) {
    in->state->line = in->next->line;
    if (in->next->kind == TOKEN_CLOSE)
        FAIL_INVALID(in->state, "expected %s before the tag's end", expected);
    FAIL_INVALID(in->state, "expected %s, not \"%.*s\"", expected, SPAN_SHOWN(in->next->text));
}

void parser_expect(parser *in, const char *word) {
    if (!parser_take(in, word)) parser_refuse(in, word);
}

span parser_name(parser *in) {
    if (in->next->kind != TOKEN_NAME) parser_refuse(in, "a name");
    return in->next++->text;
}

/* Parses items up to `close`. Before ")" they may have keywords, and before "}" they are pairs. */
static syntax *parse_items(parser *in, const char *close) {
    syntax *first = NULL, **end = &first;
    while (!parser_take(in, close)) {
        if (first) parser_expect(in, ",");
        if (first && parser_take(in, close)) break;
        span keyword = {0};
        if (*close == ')' && is_among(in->next, "* **")) {
            keyword = in->next++->text;
        } else if (*close == ')' && in->next->kind == TOKEN_NAME && is_among(in->next + 1, "=")) {
            keyword = parser_name(in);
            in->next++;
        }
        *end = parse_expression(in);
        (*end)->keyword = keyword;
        end = &(*end)->next;
        if (*close != '}') continue;
        parser_expect(in, ":");
        *end = parse_expression(in);
        end = &(*end)->next;
    }
    return first;
}

syntax *parse_tuple(parser *in, syntax *(*parse_item)(parser *)) {
    syntax *first = parse_item(in), *last = first;
    if (!is_among(in->next, ",")) return first;
    while (parser_take(in, ",") && in->next->kind != TOKEN_CLOSE && !is_among(in->next, ") in"))
        last = last->next = parse_item(in);
    return syntax_new(in, SYNTAX_TUPLE, first, NULL);
}

static syntax *parse_primary(parser *in) {
    if (in->next->kind == TOKEN_LITERAL) {
        value literal = in->next++->literal;
        while (literal.kind == VALUE_TEXT && in->next->literal.kind == VALUE_TEXT)
            literal = value_operate(in->state, span_of("+"), literal, in->next++->literal);
        return constant(in, literal);
    }
    if (parser_take(in, "true True")) return constant(in, value_bool(true));
    if (parser_take(in, "false False")) return constant(in, value_bool(false));
    if (parser_take(in, "none None")) return constant(in, (value){.kind = VALUE_NONE});
    if (in->next->kind == TOKEN_NAME) return named(in, SYNTAX_NAME, parser_name(in), NULL, NULL);
    if (parser_take(in, "[")) return syntax_new(in, SYNTAX_LIST, parse_items(in, "]"), NULL);
    if (parser_take(in, "{")) return syntax_new(in, SYNTAX_DICT, parse_items(in, "}"), NULL);
    if (!parser_take(in, "(")) parser_refuse(in, "an expression");
    if (parser_take(in, ")")) return syntax_new(in, SYNTAX_TUPLE, NULL, NULL);
    syntax *inner = parse_tuple(in, parse_expression);
    parser_expect(in, ")");
    return inner;
}

static syntax *parse_subscript(parser *in, syntax *object) {
    syntax *node = syntax_new(in, SYNTAX_ITEM, object, NULL);
    if (!is_among(in->next, ":")) node->b = parse_expression(in);
    if (parser_take(in, ":")) {
        node->kind = SYNTAX_SLICE;
        if (!is_among(in->next, ": ]")) node->c = parse_expression(in);
        if (parser_take(in, ":") && !is_among(in->next, "]")) node->d = parse_expression(in);
    }
    parser_expect(in, "]");
    return node;
}

static syntax *parse_postfix(parser *in, syntax *node) {
    for (;;) {
        if (parser_take(in, "["))
            node = parse_subscript(in, node);
        else if (parser_take(in, "("))
            node = syntax_new(in, SYNTAX_CALL, node, parse_items(in, ")"));
        else if (!parser_take(in, "."))
            return node;
        else if (in->next->literal.kind == VALUE_INTEGER)
            node = syntax_new(in, SYNTAX_ITEM, node, parse_primary(in));
        else
            node = named(in, SYNTAX_ATTRIBUTE, parser_name(in), node, NULL);
    }
}

syntax *parse_filter(parser *in, syntax *subject) {
    syntax *node = named(in, SYNTAX_FILTER, parser_name(in), subject, NULL);
    if (parser_take(in, "(")) node->b = parse_items(in, ")");
    return node;
}

static syntax *parse_test(parser *in, syntax *subject) {
    bool negated = parser_take(in, "not");
    syntax *node = named(in, SYNTAX_TEST, parser_name(in), subject, NULL);
    if (parser_take(in, "("))
        node->b = parse_items(in, ")");
    else if (in->next->kind == TOKEN_LITERAL || is_among(in->next, "[ {") ||
             (in->next->kind == TOKEN_NAME && !is_among(in->next, "else or and")))
        node->b = parse_postfix(in, parse_primary(in));
    return negated ? syntax_new(in, SYNTAX_NOT, node, NULL) : node;
}

/* A sign binds tighter than a filter: -1 | abs is 1. */
static syntax *parse_signed(parser *in) {
    if (!is_among(in->next, "- +")) return parse_postfix(in, parse_primary(in));
    syntax *sign = constant(in, value_integer(is_among(in->next++, "-") ? -1 : 1));
    state_enter(in->state);
    syntax *operand = parse_signed(in);
    state_leave(in->state);
    return named(in, SYNTAX_OPERATOR, span_of("sign"), sign, operand);
}

static syntax *parse_filtered(parser *in) {
    for (syntax *node = parse_signed(in);;) {
        if (parser_take(in, "|"))
            node = parse_filter(in, node);
        else if (parser_take(in, "is"))
            node = parse_test(in, node);
        else
            return node;
    }
}

static syntax *parse_arithmetic(parser *in, int level) {
    static const char *const levels[] = {"+ -", "~", "* / // %", "**"};
    if (level == COUNT_OF(levels)) return parse_filtered(in);
    syntax *node = parse_arithmetic(in, level + 1);
    while (is_among(in->next, levels[level])) {
        span symbol = in->next++->text;
        node = named(in, SYNTAX_OPERATOR, symbol, node, parse_arithmetic(in, level + 1));
    }
    return node;
}

static syntax *parse_comparison(parser *in) {
    syntax *left = parse_arithmetic(in, 0), *chain = NULL;
    for (;;) {
        bool negated = is_among(in->next, "not") && is_among(in->next + 1, "in");
        in->next += negated;
        if (!is_among(in->next, "== != < <= > >= in")) return chain ? chain : left;
        span symbol = in->next++->text;
        syntax *right = parse_arithmetic(in, 0);
        syntax *link = named(in, SYNTAX_OPERATOR, symbol, left, right);
        if (negated) link = syntax_new(in, SYNTAX_NOT, link, NULL);
        chain = chain ? syntax_new(in, SYNTAX_AND, chain, link) : link;
        left = right;
    }
}

static syntax *parse_not(parser *in) {
    state_enter(in->state);
    syntax *node = parser_take(in, "not") ? syntax_new(in, SYNTAX_NOT, parse_not(in), NULL)
                                          : parse_comparison(in);
    state_leave(in->state);
    return node;
}

static syntax *parse_and(parser *in) {
    syntax *node = parse_not(in);
    while (parser_take(in, "and")) node = syntax_new(in, SYNTAX_AND, node, parse_not(in));
    return node;
}

syntax *parse_unconditional(parser *in) {
    syntax *node = parse_and(in);
    while (parser_take(in, "or")) node = syntax_new(in, SYNTAX_OR, node, parse_and(in));
    return node;
}

syntax *parse_expression(parser *in) {
    state_enter(in->state);
    syntax *node = parse_unconditional(in);
    while (parser_take(in, "if")) {
        node = syntax_new(in, SYNTAX_CONDITIONAL, parse_unconditional(in), node);
        if (parser_take(in, "else")) node->c = parse_expression(in);
    }
    state_leave(in->state);
    return node;
}
