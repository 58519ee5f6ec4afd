/* Parses a graph's text form. Every node goes through shape inference again, so text cannot
 * describe a graph that the constructors would refuse. */
#include "graph/loop.h"

#include "base/memory.h"

#include <inttypes.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    pli_graph *graph; /* the graph or body that is being read */
    map values;       /* by label */
    pli_graph *body;  /* a body that has just ended, for the loop on the next line */
    struct {
        pli_graph *graph;
        map values;
    } outer[PLI_MAX_NESTING];
    int depth;
    arena memory;
    const char *at;
    bool ended;
} parser;

static bool take_from(const char **cursor, const char *token) {
    *cursor += strspn(*cursor, " \t");
    size_t length = strlen(token);
    if (strncmp(*cursor, token, length) != 0 ||
        (sym_name_length(token) && sym_name_length(*cursor) != length))
        return false;
    *cursor += length;
    return true;
}

pli_status parse_type(sym_pool *syms, const char **cursor, bool declare, pli_value *type) {
    type->dtype = PLI_BOOL;
    while (dtype_is_valid(type->dtype) && !take_from(cursor, pli_dtype_name(type->dtype)))
        type->dtype++;
    if (!dtype_is_valid(type->dtype))
        return FAIL(PLI_ERROR_FORMAT, "expected bool, i8 to i64, u8 to u64, f16, bf16, f32 or f64");
    type->rank = 0;
    if (!take_from(cursor, "[") || take_from(cursor, "]")) return PLI_OK;
    do {
        if (type->rank == PLI_MAX_RANK)
            return FAIL(PLI_ERROR_FORMAT, "the rank is above the limit of %d", PLI_MAX_RANK);
        type->shape[type->rank] = sym_parse(syms, cursor, declare);
        if (!type->shape[type->rank++]) return pli_last_status();
    } while (take_from(cursor, ","));
    return take_from(cursor, "]") ? PLI_OK : FAIL(PLI_ERROR_FORMAT, "expected , or ]");
}

/* ---- Tokens ---- */

static bool take(parser *p, const char *token) { return take_from(&p->at, token); }

static bool sees(parser *p, const char *token) {
    take(p, "");
    return strncmp(p->at, token, strlen(token)) == 0;
}

static pli_status expected(const parser *p, const char *what) {
    sym_syntax_error("expected ", what, p->at);
    return PLI_ERROR_FORMAT;
}

static pli_status need(parser *p, const char *token) {
    return take(p, token) ? PLI_OK : expected(p, token);
}

static pli_status read_sym(parser *p, const sym **x) {
    *x = sym_parse(&p->graph->syms, &p->at, false);
    return *x ? PLI_OK : pli_last_status();
}

static pli_status read_integer(parser *p, int64_t *value) {
    const sym *x;
    TRY(read_sym(p, &x));
    *value = x->constant;
    return sym_is_constant(x) ? PLI_OK : FAIL(PLI_ERROR_FORMAT, "expected a number");
}

static pli_status read_real(parser *p, double *value) {
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    if (!plain) return mem_fail(0);
    char *end;
    *value = strtod_l(p->at, &end, plain);
    freelocale(plain);
    if (end == p->at) return expected(p, "a number");
    p->at = end;
    return PLI_OK;
}

static pli_status read_string(parser *p, const char **string) {
    TRY(need(p, "\""));
    char *out = ARENA_NEW(&p->memory, char, strcspn(p->at, "\"") + 1);
    if (!out) return PLI_ERROR_MEMORY;
    for (*string = out; *p->at && *p->at != '"'; out++) {
        *out = *p->at++;
        if (*out != '\\') continue;
        if (strspn(p->at, "0123456789abcdefABCDEF") < 2 || strncmp(p->at, "00", 2) == 0)
            return expected(p, "two hexadecimal digits");
        *out = (char)strtol((char[]){p->at[0], p->at[1], '\0'}, NULL, 16);
        p->at += 2;
    }
    return need(p, "\"");
}

static pli_status read_word(parser *p, const char **word) {
    take(p, "");
    size_t length = 0;
    while (sym_name_length(p->at + length) || (p->at[length] >= '0' && p->at[length] <= '9'))
        length += strspn(p->at + length, "0123456789") + sym_name_length(p->at + length);
    if (length == 0) return expected(p, "a name");
    char *copy = ARENA_NEW(&p->memory, char, length + 1);
    if (!copy) return PLI_ERROR_MEMORY;
    *word = memcpy(copy, p->at, length);
    p->at += length;
    return PLI_OK;
}

static pli_status read_value(parser *p, pli_value **value) {
    const char *label;
    TRY(need(p, "%"));
    TRY(read_word(p, &label));
    *value = map_get(&p->values, label, strlen(label));
    return *value ? PLI_OK : FAIL(PLI_ERROR_FORMAT, "%%%s is not defined", label);
}

/* ---- Lines ---- */

static pli_status read_symbol(parser *p) {
    const char *name;
    int64_t min = INT64_MIN, max = INT64_MAX, divisor = 1;
    TRY(read_word(p, &name));
    if (take(p, "min")) TRY(read_integer(p, &min));
    if (take(p, "max")) TRY(read_integer(p, &max));
    if (take(p, "divisor")) TRY(read_integer(p, &divisor));
    pli_symbol(p->graph, name, min, max, divisor);
    return PLI_OK;
}

static pli_status read_definition(parser *p) {
    sym_pool *syms = &p->graph->syms;
    const char *label = p->at - 1;
    size_t length = 1 + strspn(p->at, "0123456789");
    const sym *size;
    if (length == 1) return expected(p, "a number");
    p->at = label + length;
    TRY(need(p, "="));
    TRY(read_sym(p, &size));
    if (sym_find(syms, label, length))
        return FAIL(PLI_ERROR_FORMAT, "%.*s is defined twice", (int)length, label);
    return map_put(&syms->by_name, syms->memory, label, length, (void *)sym_name(syms, size))
               ? PLI_OK
               : PLI_ERROR_MEMORY;
}

static pli_status read_argument(parser *p) {
    const char *name;
    TRY(read_word(p, &name));
    const sym *symbol = sym_find(&p->graph->syms, name, strlen(name));
    if (!symbol) return FAIL(PLI_ERROR_FORMAT, "%s is not a symbol", name);
    size_input_make(p->graph, symbol);
    return PLI_OK;
}

static pli_status read_requirement(parser *p) {
    graph_requirement rule = {.count = sym_constant(&p->graph->syms, 1)};
    TRY(read_sym(p, &rule.left));
    while (rule.kind < RELATION_COUNT && !take(p, relation_name(rule.kind))) rule.kind++;
    if (rule.kind == RELATION_COUNT) return expected(p, "==, !=, <= or multiple_of");
    TRY(read_sym(p, &rule.right));
    if (take(p, "if")) TRY(read_sym(p, &rule.count));
    TRY(read_string(p, &rule.what));
    if (!graph_add_requirement(p->graph, rule)) graph_reject(p->graph, "this can never hold");
    return PLI_OK;
}

static pli_status read_check(parser *p) {
    graph_check check;
    TRY(read_value(p, &check.value));
    TRY(need(p, "in"));
    TRY(need(p, "["));
    TRY(read_sym(p, &check.min));
    TRY(need(p, ","));
    TRY(read_sym(p, &check.limit));
    TRY(need(p, ")"));
    TRY(read_string(p, &check.what));
    if (!dtype_is_integer(check.value->dtype))
        return FAIL(PLI_ERROR_FORMAT, "only integers can be checked");
    graph_add_check(p->graph, check);
    return PLI_OK;
}

static pli_status read_operands(parser *p, pli_value *draft, const sym **attrs) {
    VEC(pli_value *) args = {0};
    for (bool more = op_table[draft->op]->arity != 0; more; more = take(p, ",")) {
        pli_value *arg = NULL;
        if (!take(p, "_")) TRY(read_value(p, &arg));
        if (!VEC_PUSH(&p->memory, &args, arg)) return PLI_ERROR_MEMORY;
    }
    const op_def *def = def_of(draft);
    if (def->omitted_count && args.count == def->arity - def->omitted_count)
        while (args.count < def->arity) {
            if (!VEC_PUSH(&p->memory, &args, NULL)) return PLI_ERROR_MEMORY;
            for (int i = args.count - 1; i > def->first_omitted; i--)
                args.items[i] = args.items[i - 1];
            args.items[def->first_omitted] = NULL;
        }
    draft->args = args.items;
    draft->arg_count = args.count;
    if (draft->op == OP_literal) return read_real(p, &draft->literal);
    if (def->kind == CLASS_STORED) return PLI_OK;
    for (bool more = args.count ? take(p, ";") : !sees(p, ")"); more; more = take(p, ",")) {
        if (draft->attr_count == NODE_MAX_ATTRS)
            return FAIL(PLI_ERROR_FORMAT, "too many attributes");
        TRY(read_sym(p, &attrs[draft->attr_count++]));
    }
    return PLI_OK;
}

static bool has_type(const pli_value *node, const pli_value *type) {
    if (node->dtype != type->dtype || node->rank != type->rank) return false;
    for (int axis = 0; axis < node->rank; axis++)
        if (sym_prove_eq(syms_of(node), node->shape[axis], type->shape[axis]) == PLI_NO)
            return false;
    return true;
}

static pli_status read_node(parser *p) {
    const char *label, *name = NULL;
    const sym *attrs[NODE_MAX_ATTRS];
    pli_value draft = {.graph = p->graph, .attrs = attrs}, type = {0};
    TRY(read_word(p, &label));
    TRY(need(p, "="));
    while (draft.op < OP_COUNT && !take(p, op_table[draft.op]->name)) draft.op++;
    if (draft.op == OP_COUNT) return expected(p, "an op");
    TRY(need(p, "("));
    TRY(read_operands(p, &draft, attrs));
    TRY(need(p, ")"));
    TRY(need(p, ":"));
    TRY(parse_type(&p->graph->syms, &p->at, false, &type));
    if (sees(p, "\"")) TRY(read_string(p, &name));

    draft.dtype = type.dtype;
    draft.body = p->body;
    p->body = NULL;
    if (draft.body && draft.op != OP_loop)
        return FAIL(PLI_ERROR_FORMAT, "a loop must follow a body");
    pli_value *node = def_of(&draft)->kind == CLASS_STORED
                          ? port_make(p->graph, draft.op, name, type.dtype, type.rank, type.shape)
                          : pli_name(node_make(draft), name);
    if (!node) return pli_graph_status(p->graph);
    if (!has_type(node, &type))
        return FAIL(PLI_ERROR_FORMAT, "%%%s does not have the stated type", label);
    if (map_get(&p->values, label, strlen(label)))
        return FAIL(PLI_ERROR_FORMAT, "%%%s is defined twice", label);
    return map_put(&p->values, &p->memory, label, strlen(label), node) ? PLI_OK : PLI_ERROR_MEMORY;
}

static pli_status read_assignment(parser *p) {
    pli_value *state, *next;
    TRY(read_value(p, &state));
    TRY(need(p, "="));
    TRY(read_value(p, &next));
    pli_assign(state, next);
    if (take(p, "early")) pli_allow_early_writes(state);
    return PLI_OK;
}

static pli_status read_output(parser *p) {
    pli_value *value;
    const char *name;
    TRY(read_value(p, &value));
    TRY(read_string(p, &name));
    pli_output(p->graph, name, value);
    return PLI_OK;
}

static pli_status read_body(parser *p) {
    if (p->depth == PLI_MAX_NESTING)
        return FAIL(PLI_ERROR_FORMAT, "bodies are nested deeper than the limit of %d",
                    PLI_MAX_NESTING);
    pli_graph *body = body_new(p->graph);
    if (!body) return PLI_ERROR_MEMORY;
    p->outer[p->depth].graph = p->graph;
    p->outer[p->depth++].values = p->values;
    p->graph = body;
    p->values = (map){0};
    return PLI_OK;
}

static pli_status read_end(parser *p) {
    p->ended = p->depth == 0;
    if (p->ended) return PLI_OK;
    p->body = p->graph;
    p->graph = p->outer[--p->depth].graph;
    p->values = p->outer[p->depth].values;
    return PLI_OK;
}

static pli_status read_statement(parser *p) {
    static const struct {
        const char *opening;
        pli_status (*read)(parser *);
    } statements[] = {{"%", read_node},
                      {"symbol", read_symbol},
                      {"$", read_definition},
                      {"argument", read_argument},
                      {"require", read_requirement},
                      {"check", read_check},
                      {"assign", read_assignment},
                      {"output", read_output},
                      {"body", read_body},
                      {"end", read_end}};
    if (p->body && !sees(p, "%")) return expected(p, "the loop of the body above");
    for (int i = 0; i < COUNT_OF(statements) && !p->ended; i++)
        if (take(p, statements[i].opening)) return statements[i].read(p);
    return expected(p, p->ended ? "nothing after the end" : "a statement");
}

static pli_status read_version(parser *p) {
    int64_t version;
    if (!take(p, "pliant") || !take(p, "graph")) return expected(p, "\"pliant graph\"");
    TRY(read_integer(p, &version));
    if (version >= 1 && version <= GRAPH_TEXT_VERSION) return PLI_OK;
    return FAIL(PLI_ERROR_UNSUPPORTED,
                "this is version %" PRId64 " of the format, and Pliant %s reads versions 1 to %d",
                version, PLI_VERSION, GRAPH_TEXT_VERSION);
}

static bool at_line_end(parser *p) { return sees(p, "#") || !*p->at; }

/* Terminates the next line in place, and moves *rest past its LF, CRLF or CR. */
static const char *next_line(char **rest) {
    char *line = *rest, *end = line + strcspn(line, "\r\n");
    *rest = end + (*end != '\0') + (strncmp(end, "\r\n", 2) == 0);
    *end = '\0';
    return line;
}

static pli_status read_lines(parser *p, char *rest) {
    bool begun = false;
    if (strncmp(rest, "\xef\xbb\xbf", 3) == 0) rest += 3;
    int line = 0;
    do {
        line++;
        p->at = next_line(&rest);
        if (at_line_end(p)) continue;
        pli_status status = begun ? read_statement(p) : read_version(p);
        begun = true;
        if (graph_failed(p->graph)) status = pli_graph_status(p->graph);
        if (status == PLI_OK && !at_line_end(p)) status = expected(p, "the end of the line");
        if (status != PLI_OK)
            return FAIL(status == PLI_ERROR_ARGUMENT ? PLI_ERROR_FORMAT : status,
                        "graph text, line %d: %s", line, pli_last_error());
    } while (*rest);
    if (p->ended) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT,
                "graph text, line %d: there is no \"end\" line; the text may be cut short", line);
}

static pli_status check_is_text(const char *text, size_t length) {
    if (!text) return FAIL(PLI_ERROR_ARGUMENT, "the graph text is NULL");
    const char *nul = memchr(text, '\0', length);
    if (!nul) return PLI_OK;
    int line = 1;
    for (; text < nul; text++) line += *text == '\n' || (*text == '\r' && text[1] != '\n');
    return FAIL(PLI_ERROR_FORMAT, "graph text, line %d: a NUL byte, so this is not UTF-8 text",
                line);
}

pli_graph *pli_graph_parse(const char *text, size_t length) {
    if (check_is_text(text, length) != PLI_OK) return NULL;
    pli_graph *graph = pli_graph_new();
    parser p = {.graph = graph};
    char *lines = graph ? ARENA_NEW(&p.memory, char, length + 1) : NULL;
    if (!lines || read_lines(&p, memcpy(lines, text, length)) != PLI_OK) {
        pli_graph_free(graph);
        graph = NULL;
    }
    arena_free(&p.memory);
    return graph;
}
