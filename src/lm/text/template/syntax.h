/* A template's tokens and its tree. */
#ifndef PLIANT_LM_TEXT_TEMPLATE_SYNTAX_H
#define PLIANT_LM_TEXT_TEMPLATE_SYNTAX_H

#include "lm/text/template/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_PRINT,     /* {{ */
    TOKEN_STATEMENT, /* {% */
    TOKEN_CLOSE,     /* }} or %} */
    TOKEN_NAME,
    TOKEN_OPERATOR,
    TOKEN_LITERAL,
} token_kind;

typedef struct {
    token_kind kind;
    int line;
    span text;
    value literal;
} token;

/* The last token is TOKEN_END. */
const token *lex_template(jinja_state *state, span source);

/* Each comment lists what the node keeps in a, b, c and d. A list is linked through `next`. */
typedef enum {
    SYNTAX_LITERAL,
    SYNTAX_NAME,
    SYNTAX_LIST,        /* items */
    SYNTAX_TUPLE,       /* items */
    SYNTAX_DICT,        /* keys and values in turn */
    SYNTAX_ATTRIBUTE,   /* object */
    SYNTAX_ITEM,        /* object, key */
    SYNTAX_SLICE,       /* object, start, stop, step */
    SYNTAX_CALL,        /* callee, arguments */
    SYNTAX_FILTER,      /* subject, arguments */
    SYNTAX_TEST,        /* subject, arguments */
    SYNTAX_NOT,         /* operand */
    SYNTAX_AND,         /* left, right */
    SYNTAX_OR,          /* left, right */
    SYNTAX_OPERATOR,    /* left, right */
    SYNTAX_CONDITIONAL, /* condition, value if so, value if not */
    SYNTAX_CAPTURE,     /* statements, whose output is the value */

    SYNTAX_PRINT,      /* value */
    SYNTAX_IF,         /* condition, statements if so, statements if not */
    SYNTAX_FOR,        /* target with any condition as its next, items, body, else */
    SYNTAX_SET,        /* target, value */
    SYNTAX_MACRO,      /* parameters, each a name with any default as its a; body */
    SYNTAX_WITH,       /* assignments, body */
    SYNTAX_GENERATION, /* body */
    SYNTAX_BREAK,
    SYNTAX_CONTINUE,
} syntax_kind;

typedef struct syntax {
    syntax_kind kind;
    int line;
    span name;    /* also of an operator, attribute, filter or test */
    span keyword; /* an argument's keyword, or "*" or "**" to unpack it */
    value literal;
    bool varargs, kwargs; /* A macro that uses these names takes more arguments in them. */
    struct syntax *a, *b, *c, *d, *next;
} syntax;

typedef struct {
    jinja_state *state;
    const token *next;
    int loops; /* how many loops are open */
} parser;

syntax *syntax_new(parser *in, syntax_kind kind, syntax *a, syntax *b);

/* Each of these consumes a name or an operator, if it comes next. */
bool parser_take(parser *in, const char *word);
void parser_expect(parser *in, const char *word);
span parser_name(parser *in);
_Noreturn void parser_refuse(parser *in, const char *expected);

syntax *parse_expression(parser *in);
syntax *parse_unconditional(parser *in); /* leaves an "if" for the statement */
syntax *parse_tuple(parser *in, syntax *(*parse_item)(parser *)); /* or one item, with no comma */
syntax *parse_filter(parser *in, syntax *subject);

#endif
