/* Parses a template's statements. */
#include "lm/text/template/syntax.h"
#include "lm/text/template/template.h"

static syntax *parse_body(parser *in, const char *endings);

static void close_tag(parser *in) {
    if (in->next->kind != TOKEN_CLOSE) parser_refuse(in, "the tag's end");
    in->next++;
}

/* Parses from the end of an opening tag through the name in the closing tag. */
static syntax *parse_block(parser *in, const char *ending) {
    close_tag(in);
    syntax *body = parse_body(in, ending);
    in->next++;
    return body;
}

/* Parses a body in which break and continue cannot reach an outer loop. */
static syntax *parse_closed_block(parser *in, const char *ending) {
    int loops = in->loops;
    in->loops = 0;
    syntax *body = parse_block(in, ending);
    in->loops = loops;
    return body;
}

static syntax *parse_target(parser *in) {
    syntax *node = syntax_new(in, SYNTAX_NAME, NULL, NULL);
    if (parser_take(in, "(")) {
        state_enter(in->state);
        node = parse_tuple(in, parse_target);
        state_leave(in->state);
        parser_expect(in, ")");
        return node;
    }
    node->name = parser_name(in);
    if (!parser_take(in, ".")) return node;
    node = syntax_new(in, SYNTAX_ATTRIBUTE, node, NULL);
    node->name = parser_name(in);
    return node;
}

static syntax *parse_if(parser *in) {
    syntax *first = NULL, **branch = &first;
    do {
        syntax *node = *branch = syntax_new(in, SYNTAX_IF, parse_unconditional(in), NULL);
        close_tag(in);
        node->b = parse_body(in, "elif else endif");
        branch = &node->c;
    } while (parser_take(in, "elif"));
    if (!parser_take(in, "else"))
        in->next++;
    else
        *branch = parse_block(in, "endif");
    return first;
}

static syntax *parse_for(parser *in) {
    syntax *node = syntax_new(in, SYNTAX_FOR, parse_tuple(in, parse_target), NULL);
    parser_expect(in, "in");
    node->b = parse_tuple(in, parse_unconditional);
    if (parser_take(in, "if")) node->a->next = parse_expression(in);
    if (parser_take(in, "recursive"))
        FAIL_UNIMPLEMENTED(in->state, "the loop option", span_of("recursive"));
    close_tag(in);
    in->loops++;
    node->c = parse_body(in, "else endfor");
    in->loops--;
    if (!parser_take(in, "else"))
        in->next++;
    else
        node->d = parse_block(in, "endfor");
    return node;
}

/* Parses the rest of {% set name | filters %} or {% filter filters %}, and its body. */
static syntax *parse_capture(parser *in, bool filtered, const char *ending) {
    syntax *capture = syntax_new(in, SYNTAX_CAPTURE, NULL, NULL), *node = capture;
    for (; filtered; filtered = parser_take(in, "|")) node = parse_filter(in, node);
    capture->a = parse_closed_block(in, ending);
    return node;
}

static syntax *parse_set(parser *in) {
    syntax *node = syntax_new(in, SYNTAX_SET, parse_tuple(in, parse_target), NULL);
    node->b = parser_take(in, "=") ? parse_tuple(in, parse_expression)
                                   : parse_capture(in, parser_take(in, "|"), "endset");
    return node;
}

/* Parses a macro's parameters, from just after the opening bracket. */
static syntax *parse_parameters(parser *in) {
    syntax *first = NULL;
    for (syntax **end = &first; !parser_take(in, ")"); end = &(*end)->next) {
        if (first) parser_expect(in, ",");
        *end = syntax_new(in, SYNTAX_NAME, NULL, NULL);
        (*end)->name = parser_name(in);
        if (parser_take(in, "=")) (*end)->a = parse_expression(in);
    }
    return first;
}

static syntax *parse_macro_body(parser *in, span name, syntax *parameters, const char *ending) {
    syntax *node = syntax_new(in, SYNTAX_MACRO, parameters, NULL);
    const token *word = in->next;
    node->name = name;
    node->b = parse_closed_block(in, ending);
    for (; word < in->next; word++) {
        state_use_fuel(in->state, 1);
        node->varargs |= word->kind == TOKEN_NAME && span_is(word->text, "varargs");
        node->kwargs |= word->kind == TOKEN_NAME && span_is(word->text, "kwargs");
    }
    return node;
}

static syntax *parse_macro(parser *in) {
    span name = parser_name(in);
    parser_expect(in, "(");
    return parse_macro_body(in, name, parse_parameters(in), "endmacro");
}

/* The block's body is a macro, which the call passes as "caller". */
static syntax *parse_call(parser *in) {
    syntax *parameters = parser_take(in, "(") ? parse_parameters(in) : NULL;
    syntax *call = parse_expression(in);
    if (call->kind != SYNTAX_CALL) FAIL_INVALID(in->state, "a call block needs a call");
    syntax *caller = parse_macro_body(in, span_of("caller"), parameters, "endcall");
    caller->keyword = caller->name;
    caller->next = call->b;
    call->b = caller;
    return syntax_new(in, SYNTAX_PRINT, call, NULL);
}

static syntax *parse_with(parser *in) {
    syntax *node = syntax_new(in, SYNTAX_WITH, NULL, NULL);
    for (syntax **end = &node->a; in->next->kind != TOKEN_CLOSE; end = &(*end)->next) {
        if (node->a) parser_expect(in, ",");
        *end = syntax_new(in, SYNTAX_SET, parse_target(in), NULL);
        parser_expect(in, "=");
        (*end)->b = parse_expression(in);
    }
    node->b = parse_block(in, "endwith");
    return node;
}

static syntax *parse_statement(parser *in) {
    in->state->line = in->next->line;
    span name = parser_name(in);
    if (span_is(name, "if")) return parse_if(in);
    if (span_is(name, "for")) return parse_for(in);
    if (span_is(name, "set")) return parse_set(in);
    if (span_is(name, "macro")) return parse_macro(in);
    if (span_is(name, "call")) return parse_call(in);
    if (span_is(name, "with")) return parse_with(in);
    if (span_is(name, "filter"))
        return syntax_new(in, SYNTAX_PRINT, parse_capture(in, true, "endfilter"), NULL);
    if (span_is(name, "generation")) {
        return syntax_new(in, SYNTAX_GENERATION, parse_closed_block(in, "endgeneration"), NULL);
    }
    if (span_among(name, "break continue") && in->loops)
        return syntax_new(in, span_is(name, "break") ? SYNTAX_BREAK : SYNTAX_CONTINUE, NULL, NULL);
    if (span_starts_with(name, span_of("end")) || span_among(name, "elif else break continue"))
        FAIL_INVALID(in->state, "\"%.*s\" is out of place", SPAN_SHOWN(name));
    FAIL_UNIMPLEMENTED(in->state, "the tag", name);
}

/* Stops at the name of a tag among `endings`, or if that list is empty, at the end of the template.
 */
static syntax *parse_body(parser *in, const char *endings) {
    syntax *first = NULL;
    state_enter(in->state);
    for (syntax **end = &first;; end = &(*end)->next) {
        const token *opening = in->next;
        if (opening->kind == TOKEN_END && *endings)
            FAIL_INVALID(in->state, "the template ends, but expected one of: %s", endings);
        if (opening->kind == TOKEN_END) break;
        in->next++;
        if (opening->kind == TOKEN_TEXT) {
            *end = syntax_new(in, SYNTAX_PRINT, syntax_new(in, SYNTAX_LITERAL, NULL, NULL), NULL);
            (*end)->a->literal = value_text(opening->text);
            continue;
        }
        if (opening->kind == TOKEN_STATEMENT && span_among(in->next->text, endings)) break;
        *end = opening->kind == TOKEN_STATEMENT
                   ? parse_statement(in)
                   : syntax_new(in, SYNTAX_PRINT, parse_tuple(in, parse_expression), NULL);
        close_tag(in);
    }
    state_leave(in->state);
    return first;
}

typedef struct {
    parsed_template *parsed;
    span source;
} parse_job;

static void parse(jinja_state *state, void *context) {
    parse_job *job = context;
    parser in = {.state = state, .next = lex_template(state, job->source)};
    job->parsed->body = parse_body(&in, "");
}

pli_status template_parse(parsed_template *parsed, span source) {
    jinja_state state = {.memory = &parsed->memory, .line = 1};
    parsed->reads_date =
        memmem(source.bytes, source.length, "strftime_now", strlen("strftime_now"));
    return state_run(&state, parse, &(parse_job){parsed, source});
}
