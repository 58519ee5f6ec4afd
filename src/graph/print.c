/* Prints a graph's text form. docs/reference/formats.md describes it, and parse.c reads it. */
#include "graph/graph.h"

#include "base/scalar.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

typedef struct {
    text_buffer out;
    int *numbers; /* by id: the position in topological order, which equal graphs share */
    bool has_names;
} printer;

static void print_string(text_buffer *out, const char *string) {
    text_add(out, "\"");
    for (const unsigned char *c = (const unsigned char *)string; *c; c++)
        text_printf(out, *c < ' ' || *c == '"' || *c == '\\' || *c == 0x7f ? "\\%02x" : "%c", *c);
    text_add(out, "\"");
}

/* Hexadecimal is exact, and formatting it here keeps it independent of the locale. */
void print_real(text_buffer *out, double value) {
    text_add(out, signbit(value) ? "-" : "");
    if (!isfinite(value) || value == 0) {
        text_add(out, isnan(value) ? "nan" : value == 0 ? "0x0p0" : "inf");
        return;
    }
    int exponent;
    uint64_t digits = (uint64_t)ldexp(frexp(fabs(value), &exponent), 53);
    int zeros = __builtin_ctzll(digits);
    text_printf(out, "0x%" PRIx64 "p%d", digits >> zeros, exponent - 53 + zeros);
}

static void print_value(printer *p, const char *before, const pli_value *node) {
    if (node)
        text_printf(&p->out, "%s%%%d", before, p->numbers[node->id]);
    else
        text_printf(&p->out, "%s_", before);
}

static void print_sym(printer *p, const char *before, const sym *x) {
    text_add(&p->out, before);
    sym_print_with_names(&p->out, x);
}

static void print_loop_body(printer *p, const pli_graph *body);

static void print_operands(printer *p, const pli_value *node) {
    const int first = def_of(node)->first_omitted, end = first + def_of(node)->omitted_count;
    bool omits = true;
    for (int i = first; i < end; i++) omits &= !node->args[i];
    for (int i = 0; i < node->arg_count; i++)
        if (!omits || i < first || i >= end) print_value(p, i ? ", " : "", node->args[i]);
}

static void print_node(printer *p, const pli_value *node) {
    if (node->body) print_loop_body(p, node->body);
    print_value(p, "", node);
    text_printf(&p->out, " = %s(", def_of(node)->name);
    print_operands(p, node);
    for (int i = 0; i < node->attr_count; i++)
        print_sym(p, i ? ", " : node->arg_count ? "; " : "", node->attrs[i]);
    if (node->op == OP_literal) print_real(&p->out, node->literal);
    text_add(&p->out, ") : ");
    print_type_with(&p->out, node, sym_print_with_names);
    if (node->name) text_add(&p->out, " ");
    if (node->name) print_string(&p->out, node->name);
    text_add(&p->out, "\n");
}

static void print_header(printer *p, const pli_graph *graph) {
    for (int i = 0; i < graph->syms.symbols.count; i++) {
        const sym *symbol = graph->syms.symbols.items[i];
        if (!symbol->declared) continue;
        text_printf(&p->out, "symbol %s", symbol->name);
        if (symbol->min != INT64_MIN) text_printf(&p->out, " min %" PRId64, symbol->min);
        if (symbol->max != INT64_MAX) text_printf(&p->out, " max %" PRId64, symbol->max);
        if (symbol->divisor != 1) text_printf(&p->out, " divisor %" PRId64, symbol->divisor);
        text_add(&p->out, "\n");
    }
    for (int i = 0; i < graph->syms.names.count; i++) {
        const sym *name = graph->syms.names.items[i];
        if (!sym_name_is_declared(name)) continue;
        p->has_names = true;
        print_sym(p, "", name);
        print_sym(p, " = ", name->a);
        text_add(&p->out, "\n");
    }
    for (int i = 0; i < graph->rules.requirements.count; i++) {
        const graph_requirement *rule = &graph->rules.requirements.items[i];
        print_sym(p, "require ", rule->left);
        text_printf(&p->out, " %s", relation_name(rule->kind));
        print_sym(p, " ", rule->right);
        if (!sym_is(rule->count, 1)) print_sym(p, " if ", rule->count);
        text_add(&p->out, " ");
        print_string(&p->out, rule->what);
        text_add(&p->out, "\n");
    }
    for (int i = 0; i < graph->inputs.count; i++) {
        const graph_port *input = graph->inputs.items[i];
        if (input->symbol)
            text_printf(&p->out, "argument %s\n", input->name);
        else
            print_node(p, input->value);
    }
}

static void print_check(printer *p, const graph_check *check) {
    print_value(p, "check ", check->value);
    print_sym(p, " in [", check->min);
    print_sym(p, ", ", check->limit);
    text_add(&p->out, ") ");
    print_string(&p->out, check->what);
    text_add(&p->out, "\n");
}

static void print_statements(printer *p, const pli_graph *graph, const graph_order *order) {
    for (int i = 0, checked = 0; i < order->nodes.count; i++) {
        if (order->nodes.items[i]->op != OP_input) print_node(p, order->nodes.items[i]);
        for (; checked < graph->rules.checks.count && order->check_ends[checked] == i + 1;
             checked++)
            print_check(p, &graph->rules.checks.items[checked]);
    }
    for (int i = 0; i < graph->states.count; i++) {
        if (!graph->states.items[i]->next) continue;
        print_value(p, "assign ", graph->states.items[i]->value);
        print_value(p, " = ", graph->states.items[i]->next);
        text_add(&p->out, graph->states.items[i]->early_writes ? " early\n" : "\n");
    }
    for (int i = 0; i < graph->outputs.count; i++) {
        print_value(p, "output ", graph->outputs.items[i]->value);
        text_add(&p->out, " ");
        print_string(&p->out, graph->outputs.items[i]->name);
        text_add(&p->out, "\n");
    }
    text_add(&p->out, "end\n");
}

static void print_graph(printer *p, const pli_graph *graph) {
    arena memory = {0};
    graph_order order;
    p->numbers = ARENA_NEW(&memory, int, graph->node_count);
    p->out.failed |= !p->numbers || !graph_walk(graph, &memory, &order);
    if (!p->out.failed) {
        for (int i = 0; i < order.nodes.count; i++) p->numbers[order.nodes.items[i]->id] = i;
        print_header(p, graph);
        print_statements(p, graph, &order);
    }
    arena_free(&memory);
}

static void print_loop_body(printer *p, const pli_graph *body) {
    printer inner = {0};
    print_graph(&inner, body);
    text_add(&p->out, "body\n");
    p->out.failed |= inner.out.failed;
    p->has_names |= inner.has_names;
    for (const char *line = text_string(&inner.out); *line && !p->out.failed;) {
        size_t length = strcspn(line, "\n") + 1;
        text_add(&p->out, line[length] ? "  " : "");
        text_append(&p->out, line, length);
        line += length;
    }
    text_free(&inner.out);
}

char *pli_graph_print(const pli_graph *graph) {
    if (graph_check_whole(graph) != PLI_OK) return NULL;
    printer p = {0};
    text_add(&p.out, "pliant graph 1\n");
    size_t version_at = p.out.length - 2;
    print_graph(&p, graph);
    /* Version 2 adds only names, so earlier releases can still read every other graph. */
    if (p.has_names && !p.out.failed) p.out.bytes[version_at] = '2';
    return text_take(&p.out);
}
